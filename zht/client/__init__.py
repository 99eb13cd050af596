"""Calling the table from a process that is not one of its members."""
