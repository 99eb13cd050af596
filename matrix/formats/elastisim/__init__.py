"""Readers of ElastiSim's files: configurations, jobs, application models and platforms."""
