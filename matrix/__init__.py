"""MATRIX: a many-task executor for HPC with no central server."""

# Every launcher and worker imports this package, so it imports nothing until it is asked.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from matrix.futures.durable.load import load
    from matrix.futures.errors import DependencyError, TaskError
    from matrix.futures.executor import Executor, current_executor
    from matrix.futures.local import LocalCluster

__all__ = ["DependencyError", "Executor", "LocalCluster", "TaskError", "current_executor", "load"]

_MODULES = {
    "Executor": "executor",
    "LocalCluster": "local",
    "current_executor": "executor",
    "load": "durable.load",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in __all__:
            raise AttributeError(f"module 'matrix' has no attribute {name!r}")
        module = _MODULES.get(name, "errors")
        return getattr(import_module(f"matrix.futures.{module}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
