"""Reads what a stopped cluster left, so that the next epoch can continue from it."""
