"""MATRIX: a many-task executor for HPC with no central server."""

# Every launcher and worker imports this package, so it imports nothing until it is asked.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from matrix.futures.durable.load import load
    from matrix.futures.errors import DependencyError, TaskError
    from matrix.futures.executor import Executor, current_executor
    from matrix.futures.local import LocalCluster
    from matrix.jobs.client import Client
    from matrix.jobs.job import Job
    from matrix.jobs.records import JobStatus, TaskLogs, TaskStatus

__all__ = [
    "Client",
    "DependencyError",
    "Executor",
    "Job",
    "JobStatus",
    "LocalCluster",
    "TaskError",
    "TaskLogs",
    "TaskStatus",
    "current_executor",
    "load",
]

_MODULES = {
    "Client": "jobs.client",
    "DependencyError": "futures.errors",
    "Executor": "futures.executor",
    "Job": "jobs.job",
    "JobStatus": "jobs.records",
    "LocalCluster": "futures.local",
    "TaskError": "futures.errors",
    "TaskLogs": "jobs.records",
    "TaskStatus": "jobs.records",
    "current_executor": "futures.executor",
    "load": "futures.durable.load",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in __all__:
            raise AttributeError(f"module 'matrix' has no attribute {name!r}")
        return getattr(import_module(f"matrix.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
