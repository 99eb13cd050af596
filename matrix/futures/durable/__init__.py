"""Calls that a rerun finds again: those of a durable job's script, and those that tasks submit."""
