"""MATRIX: a many-task executor for HPC with no central server."""
