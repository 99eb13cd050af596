"""Runs one of Hydra's jobs in a worker, or in each rank."""

import ast
import contextlib
import copy
import functools
import importlib
import inspect
import io
import os
import sys
from dataclasses import dataclass
from importlib.util import resolve_name
from typing import Any, Self, cast

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, configure_log, run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, flag_override


@dataclass
class App:
    """What a job would find in the process that launches it."""

    decorated: Any
    depth: int
    """The task function is this many decorators below `decorated`."""
    context: HydraContext
    singletons: Any
    """With OmegaConf's resolvers, and the `ConfigStore`."""
    imports: list[str]

    @classmethod
    def of(cls, function: TaskFunction, context: HydraContext) -> Self:
        return cls(*_as_named(function), context, Singleton.get_state(), _imports_of_script())

    @property
    def function(self) -> TaskFunction:
        function = self.decorated
        for _ in range(self.depth):
            function = function.__wrapped__
        return cast(TaskFunction, function)

    def restore(self) -> None:
        # Imports come first: a module fails to register a resolver that is there already.
        for name in self.imports:
            importlib.import_module(name)
        Singleton.set_state(self.singletons)
        setup_globals()


def hydra_job(app: App, config: DictConfig, has_ranks: bool) -> JobReturn | None:
    """Raises what the job raises, so that MATRIX retries it, and ends its other ranks."""
    app.restore()
    context = app.context
    is_first = not has_ranks or os.environ["MATRIX_RANK"] == "0"
    if not is_first:
        context = _without_callbacks(context)
        _write_no_files(config)
    if not (config.hydra.job_logging or {}).get("root"):
        configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    outcome = run_job(
        task_function=_catching_exit(app.function),
        config=config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
        hydra_context=context,
    )
    with contextlib.redirect_stderr(io.StringIO()):  # The launcher reports a failure.
        _ = outcome.return_value
    return outcome if is_first else None


def _as_named(function: TaskFunction) -> tuple[Any, int]:
    """What its module has under its name, and how many decorators that adds.

    `hydra.main` takes over the name. So the function itself would be pickled by value, and get
    other globals than the rest of its module. The executor prevents that only for the script.
    """
    module = inspect.getmodule(function)
    if module and module.__name__ != "__main__":
        named = inner = getattr(module, getattr(function, "__name__", ""), None)
        depth = 0
        while inner is not function and inspect.isfunction(inner):
            inner, depth = getattr(inner, "__wrapped__", None), depth + 1
        if inner is function:
            return named, depth
    return function, 0


def _imports_of_script() -> list[str]:
    """A worker imports only what its function uses, but a config may need the others' effects."""
    script = sys.modules["__main__"]
    try:
        tree = ast.parse(inspect.getsource(script))
    except (OSError, SyntaxError, TypeError):  # It has no file, or is being edited.
        return []
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += (one.name for one in node.names)
        elif isinstance(node, ast.ImportFrom) and (script.__package__ or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), script.__package__)
            names += base, *(f"{base}.{one.name}" for one in node.names)
    return [name for name in names if getattr(sys.modules.get(name), "__spec__", None)]


def _catching_exit(function: TaskFunction) -> TaskFunction:
    """A job's `sys.exit` ends that job. Passed on, it would end the sweep."""

    @functools.wraps(function, updated=())
    def call(config: DictConfig) -> Any:
        try:
            return function(config)
        except SystemExit as ending:
            if ending.code in (0, None):
                return None
            raise RuntimeError(f"the job called sys.exit({ending.code!r})") from ending

    return call


def _without_callbacks(context: HydraContext) -> HydraContext:
    context = copy.copy(context)
    context.callbacks = type(context.callbacks)()
    return context


def _write_no_files(config: DictConfig) -> None:
    with flag_override(config.hydra, ["readonly", "struct"], False):
        config.hydra.output_subdir = None
        handlers = (config.hydra.job_logging or {}).get("handlers") or {}
        # Not `in`, which resolves the file's name before the job has its directory.
        for name in [name for name in handlers if "filename" in list(handlers[name])]:
            handlers[name] = {"class": "logging.NullHandler"}
