"""Turns tasks into a stored job."""
