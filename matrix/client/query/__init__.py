"""Reads jobs, from a running cluster or a stopped one."""
