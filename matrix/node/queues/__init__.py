"""The tasks that this node holds and is not running: those to start, and those to record."""
