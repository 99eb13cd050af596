"""submitit's plugin: `submitit.AutoExecutor(folder, cluster="matrix")`."""

from matrix.integrations.submitit.environment import MatrixJobEnvironment
from matrix.integrations.submitit.executor import MatrixExecutor
from matrix.integrations.submitit.job import MatrixJob

__all__ = ["MatrixExecutor", "MatrixJob", "MatrixJobEnvironment"]
