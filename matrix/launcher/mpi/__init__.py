"""Attempts with ranks: each launcher runs one piece, and the daemons forward their messages."""
