"""Composes one node's state machines."""
