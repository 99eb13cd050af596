"""Parsl's apps on MATRIX: `parsl.Config(executors=[MatrixExecutor()])`."""

from matrix.integrations.parsl.executor import MatrixExecutor

__all__ = ["MatrixExecutor"]
