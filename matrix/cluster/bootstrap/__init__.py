"""Starts a cluster: a new epoch, its stores, and a daemon on each node."""
