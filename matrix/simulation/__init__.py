"""Runs MATRIX in virtual time."""
