"""Performs a node's orders about value files, and moves the files between hosts."""
