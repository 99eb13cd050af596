"""`MatrixExecutor`."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from functools import lru_cache, partial
from typing import Any

from parsl.app.errors import AppException, AppTimeout
from parsl.data_provider.staging import Staging
from parsl.executors.base import ParslExecutor
from parsl.executors.errors import ExecutorError, InvalidResourceSpecification
from parsl.monitoring.radios.base import RadioConfig
from parsl.monitoring.radios.filesystem import FilesystemRadio
from parsl.utils import RepresentationMixin

import matrix
from matrix.integrations.parsl import apps, resources
from matrix.integrations.parsl.mpi import MpiCall

# Parsl's own logger is silent unless it is configured.
_log = logging.getLogger("matrix.parsl")

_MAX_OPTION_SETS = 1024
_NOT_FOR_APPS = {"after", "inputs", "outputs", "launch"}
_SHAPE = {"nodes", "ranks", "ranks_per_node"}
"""An app that gives its own nodes or ranks takes none of these from its executor."""


class MatrixExecutor(ParslExecutor, RepresentationMixin):
    """Runs apps as the tasks of one job.

    `dir` and `max_workers` are those of `matrix.Executor`. `options` are those of its method
    `options`, for every app; a resource specification overrides them. `mpi_launcher` is the
    command with which `$PARSL_MPI_PREFIX` begins. The rest are as for Parsl's own executors.
    """

    def __init__(
        self,
        label: str = "matrix",
        *,
        dir: str | os.PathLike[str] | None = None,
        max_workers: int | None = None,
        options: Mapping[str, Any] | None = None,
        mpi_launcher: str = "mpiexec",
        storage_access: Sequence[Staging] | None = None,
        working_dir: str | None = None,
        remote_monitoring_radio: RadioConfig | None = None,
    ) -> None:
        super().__init__()
        self.label = label
        self.dir = dir
        self.max_workers = max_workers
        self.options = dict(options or {})
        self.mpi_launcher = mpi_launcher
        self.storage_access = storage_access
        self.working_dir = working_dir
        self.remote_monitoring_radio = remote_monitoring_radio or FilesystemRadio()
        if refused := self.options.keys() & _NOT_FOR_APPS:
            raise ValueError(f"the option {min(refused)!r} does not apply to apps. Leave it out.")
        self._shape = {name: one for name, one in self.options.items() if name in _SHAPE}
        self._pool: matrix.Executor | None = None
        self._submitting = threading.Lock()
        """Orders each submission with the shutdown: what is submitted is killed."""
        self._unfinished: set[Future[Any]] = set()
        self._is_stopped = False
        """No future is settled from now on. Parsl, which is about to stop launching, would print a
        traceback for each retry or dependant."""
        self._mentioned: set[str] = set()

    def start(self) -> None:
        name = f"parsl-{self.label}" if self.label.isdigit() else self.label  # Not like an id.
        pool = matrix.Executor(self.dir, max_workers=self.max_workers, name=name)
        try:
            pool.options(**self.options)  # It refuses bad ones now, and not at each app.
            shared = {name: one for name, one in self.options.items() if name not in _SHAPE}
            self._with_options = lru_cache(_MAX_OPTION_SETS)(pool.options(**shared).options)
        except BaseException:
            pool.shutdown()
            raise
        self._pool, self._pid, self._is_stopped = pool, os.getpid(), False
        # After the pool's own handler, so that it runs before that, which would wait for the apps.
        atexit.register(self._at_exit)

    def submit(  # type: ignore[override]
        self,
        func: Callable[..., Any],
        resource_specification: dict[str, Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Future[Any]:
        specification, walltime = resource_specification or {}, kwargs.get("walltime")
        app = apps.for_worker(func, has_walltime=walltime is not None)
        options = self._options_for(app.__name__, specification, walltime)
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        with self._submitting:
            if self._is_stopped:
                return future
            pool = self._pool_for(specification, options)
            call = None
            if resources.has_ranks(options):
                call = MpiCall(self.run_dir, app, args, kwargs)
                extra = str(specification.get("launcher_options") or "")
                task = call.submit(pool, self.mpi_launcher, extra)
            else:
                task = pool.submit(app, *args, **kwargs)
            self._unfinished.add(task)
        task.add_done_callback(partial(self._settle, future, call))
        return future

    def shutdown(self) -> None:
        """Kills the apps that have not finished, as Parsl's high-throughput executor does."""
        self._stop()
        super().shutdown()

    def _options_for(
        self, name: str, specification: Mapping[str, Any], walltime: float | None
    ) -> dict[str, Any]:
        """Those beyond the ones that all apps share."""
        options = resources.options_for(specification) if specification else {}
        if walltime is not None:
            options["timeout"] = resources.timeout_for(walltime)
        if not resources.has_ranks(options):
            options = self._shape | options
        if resources.has_ranks(options):
            kind = self.options.get("kind", name)
            return {"kind": kind, "launch": "once", "stream": True} | options
        if specification.get("launcher_options"):
            message = "It needs num_nodes or num_ranks."
            raise InvalidResourceSpecification({"launcher_options"}, message)
        return options

    def _pool_for(
        self, specification: Mapping[str, Any], options: Mapping[str, Any]
    ) -> matrix.Executor:
        if self._pool is None:
            raise ExecutorError(self, "it has not been started")
        for key in specification:
            if key in resources.IGNORED and key not in self._mentioned:
                self._mentioned.add(key)
                _log.warning("matrix: %r is ignored: %s.", key, resources.IGNORED[key])
        try:
            return self._with_options(**options)
        except ValueError as error:
            if not specification:
                raise
            raise InvalidResourceSpecification(set(specification), str(error)) from None

    def _settle(self, future: Future[Any], call: MpiCall | None, task: Future[Any]) -> None:
        self._unfinished.discard(task)
        try:
            outcome = partial(future.set_result, call.result(task) if call else task.result())
        except BaseException as error:
            outcome = partial(future.set_exception, _for_parsl(error))
        if call:
            call.remove()
        if not self._is_stopped:
            outcome()

    def _stop(self) -> None:
        with self._submitting:
            pool, self._pool, self._is_stopped = self._pool, None, True
        if pool is None:
            return
        with pool:
            if unfinished := [task for task in self._unfinished.copy() if not task.done()]:
                _log.warning(
                    "matrix: cancelling the unfinished apps of %r (%d). To let apps finish, first "
                    "call parsl.wait_for_current_tasks().",
                    self.label,
                    len(unfinished),
                )
                pool.kill(*unfinished)
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._stop()


def _for_parsl(error: BaseException) -> BaseException:
    """Parsl handles only an `Exception`: an app that raised another would never end."""
    translated: Exception
    if isinstance(error, CancelledError):
        return CancelledError("the app's task was cancelled")
    if isinstance(error, matrix.TaskError) and error.reason == "timeout":
        translated = AppTimeout(str(error))
    elif not isinstance(error, Exception):
        translated = AppException(f"the app raised {error!r}")
    else:
        return error
    translated.__cause__ = error
    return translated
