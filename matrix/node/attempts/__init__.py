"""A task from when it leaves its run queue until it has a result or returns there."""
