"""Snakemake finds `--executor matrix` by the name of this package."""

from matrix.integrations.snakemake import Executor, common_settings

__all__ = ["Executor", "common_settings"]
