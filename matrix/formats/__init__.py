"""Readers of what users type and save: task lists, ranges, durations."""
