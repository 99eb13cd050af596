"""Measurements behind docs/performance.md. Run them on a quiet machine: `make bench`."""
