"""The cluster directory, and starting nodes on it."""
