"""Tells whether failures are the fault of this node, or crashes the fault of a task."""
