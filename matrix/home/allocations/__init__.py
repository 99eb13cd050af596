"""The catalogue's part in allocations that come and go: which to ask for, and which may leave."""
