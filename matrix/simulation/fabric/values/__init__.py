"""Executors' graphs of calls, and the files that hold their large values."""
