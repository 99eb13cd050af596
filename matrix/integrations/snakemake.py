"""`snakemake --executor matrix`: a run of a workflow is one job, and Snakemake's jobs its tasks.

Snakemake imports this module at every start, so it touches `matrix.Executor` only to run a job.
"""

from __future__ import annotations

import os
import shlex
import signal
import threading
from collections.abc import AsyncIterator
from concurrent.futures import BrokenExecutor, CancelledError, Future
from functools import partial
from subprocess import CalledProcessError
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo  # type: ignore[import-untyped]
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor  # type: ignore[import-untyped]
from snakemake_interface_executor_plugins.settings import CommonSettings  # type: ignore[import-untyped]

import matrix
from matrix.integrations.snakemake_resources import (
    OVERHEAD_BYTES,
    ignored,
    options_for,
    priority_for,
)

__all__ = ["Executor", "common_settings"]

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    # They go to the task as variables, so that no secret is in a script or a command.
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)

_STARTED_IN = os.getcwd()
"""Where `matrix` would look for `.matrix`. Snakemake leaves it for `--directory` or `workdir:`."""

_TAIL_LINES = 30


class Executor(RemoteExecutor):  # type: ignore[misc]
    def __init__(self, workflow: Any, logger: Any) -> None:
        if workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError(
                "--executor matrix cancels its jobs when Snakemake exits. Leave out "
                "--immediate-submit, and keep Snakemake running with nohup or tmux."
            )
        # Before the base class starts the thread that calls `sleep`.
        self._is_over = threading.Event()
        self._pool: matrix.Executor | None = None
        self._dir = os.path.join(_STARTED_IN, os.environ.get("MATRIX_DIR") or ".matrix")
        self._tasks = 0
        self._notes: set[str] = set()
        self._on_sigterm: Any = None
        super().__init__(workflow, logger)

    def run_job(self, job: Any) -> None:
        pool = self._pool or self._open()
        try:
            future = self._sized(pool, job).shell(self._command(job))
        except ValueError as error:
            self.report_job_error(
                SubmittedJobInfo(job), f"MATRIX refused this job: {_cause(error)}"
            )
            return
        except BrokenExecutor as error:
            raise WorkflowError(f"MATRIX: {error}") from None
        self._tasks += 1
        info = SubmittedJobInfo(job, f"{pool.job} {self._tasks}", {"future": future})
        self.report_job_submission(info)
        future.add_done_callback(partial(self._report, info))

    def _open(self) -> matrix.Executor:
        try:
            self._pool = pool = matrix.Executor(self._dir, name="snakemake")
        except (BrokenExecutor, ValueError) as error:
            raise WorkflowError(f"MATRIX: {error}") from None
        if threading.current_thread() is threading.main_thread():
            # Snakemake's own handler would wait for all that is queued, which may be days of work.
            self._on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
        self.logger.info(f"Jobs run as the tasks of MATRIX job {pool.job}, in {self._dir}")
        return pool

    def _sized(self, pool: matrix.Executor, job: Any) -> matrix.Executor:
        resources = self._asked_for(job)
        for name in sorted(ignored(resources)):
            self._note(f"MATRIX ignores {name}: a job runs on any node that is large enough.")
        # Not `job.name`, which is new for each group that a pipe makes.
        kind = "+".join(sorted({one.name for one in _members(job)}))[:200]
        pool = pool.options(kind=kind, priority=priority_for(job.priority), env=self.envvars())
        try:
            return pool.options(**options_for(resources, job.threads, OVERHEAD_BYTES))
        except ValueError:
            # A rule may ask for all of a node's memory.
            return pool.options(**options_for(resources, job.threads, 0))

    def _asked_for(self, job: Any) -> dict[str, Any]:
        """Its resources, without the sizes that Snakemake has made up from those of its inputs."""
        resources = dict(job.resources.items())
        for name in {"mem_mb", "disk_mb"} & resources.keys():
            if not any(self._asks_for(one.rule, name) for one in _members(job)):
                del resources[name]
                if name == "mem_mb":
                    self._note("MATRIX does not limit memory by Snakemake's built-in mem_mb.")
        return resources

    def _asks_for(self, rule: Any, name: str) -> bool:
        own, defaults = rule.resources.get(name), self.workflow.resource_settings.default_resources
        # Of the defaults, only the built-in formulas have lost the text that they were made from.
        is_built_in = own.is_evaluable() and own.raw is None and own == defaults.get(name)
        return name in rule.resources.keys() and not is_built_in  # noqa: SIM118

    def _note(self, message: str) -> None:
        if message not in self._notes:
            self._notes.add(message)
            self.logger.warning(message)

    def _command(self, job: Any) -> list[str]:
        """The wildcards are there for `matrix tasks` and `top` to show. The script reads none."""
        self.write_jobscript(job, script := self.get_jobscript(job))
        wildcards = [] if job.is_group() else job.wildcards.items()
        return ["bash", os.path.relpath(script), *(f"{name}={value}" for name, value in wildcards)]

    def get_job_exec_prefix(self, job: Any) -> str:
        prefix = f"cd {shlex.quote(self.workflow.workdir_init)}"
        protected = (path for one in _members(job) for path in one.protected_output)
        if new := [os.path.abspath(path) for path in protected if not os.path.lexists(path)]:
            # If the task finds these, its own run on a lost node has made and protected them.
            prefix += f" && ({shlex.join(['chmod', '-Rf', 'u+w', *new])} || true)"
        return prefix

    def get_job_args(self, job: Any) -> str:
        args = str(super().get_job_args(job))
        if not job.is_group():  # The scheduler of a group would spin while its members wait.
            # The job's own Snakemake would otherwise wait out its rate limit, for 1 s, to exit.
            args += " --max-jobs-per-timespan 100/0s"
        # "all" would be the node's cores if the task is not pinned, and a group would use them.
        return f"{args} --cores {max(job.threads, 1)}" if self.cores == "all" else args

    def additional_general_args(self) -> str:
        """The main process has printed all this. A task's log is for what its rule says."""
        return "--quiet rules progress host"

    def _report(self, info: SubmittedJobInfo, future: Future[Any]) -> None:
        """Snakemake waits for each job's end, so it must hear also of an error in here."""
        try:
            self._report_outcome(info, future)
        except Exception as error:
            self.workflow.scheduler.executor_error_callback(error)

    def _report_outcome(self, info: SubmittedJobInfo, future: Future[Any]) -> None:
        info.aux = None
        if self._is_over.is_set():
            return
        try:
            future.result()
        except BrokenExecutor as error:
            self._is_over.set()
            raise WorkflowError(f"MATRIX: {error}") from None
        except (CalledProcessError, CancelledError, matrix.TaskError, OSError) as error:
            log = f"matrix --dir {shlex.quote(self._dir)} logs {info.external_jobid} --stderr"
            self.report_job_error(info, f"{_why(error)}\n    Its whole log: {log}")
        else:
            self.report_job_success(info)

    def print_job_error(self, job_info: SubmittedJobInfo, msg: str = "", **kwargs: Any) -> None:
        if job_info.job.is_group():  # Snakemake would drop the message.
            self.logger.error(f"Group {job_info.job.groupid}: {msg}")
        job_info.job.log_error(msg, **kwargs)

    async def check_active_jobs(
        self, active_jobs: list[SubmittedJobInfo]
    ) -> AsyncIterator[SubmittedJobInfo]:
        """Callbacks report the ends. This only lets go of the jobs that they have reported."""
        for info in active_jobs:
            if info.aux:
                yield info

    async def sleep(self) -> None:
        """`shutdown` waits for it. Its event loop has nothing else to run."""
        self._is_over.wait(10)

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        """All of them: `active_jobs` lacks those that are being checked or submitted."""
        self._is_over.set()
        if self._pool:
            self._pool.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)

    def shutdown(self) -> None:
        # Jobs are left only after an error, and then nobody would hear of their ends.
        self.cancel_jobs([])
        if self._on_sigterm is not None:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        super().shutdown()


def _members(job: Any) -> list[Any]:
    return list(job.jobs) if job.is_group() else [job]


def _cause(refusal: ValueError) -> str:
    """Its other lines name options of `matrix`, which a rule does not have."""
    cause = str(refusal).partition("\n")[0]
    return _indented([cause, "Change the rule, or give --max-threads or --set-resources."])


def _why(error: BaseException) -> str:
    if isinstance(error, CancelledError):
        return "It was cancelled in MATRIX."
    if not isinstance(error, CalledProcessError):
        return _indented(str(error).splitlines())
    tail = error.stderr.decode(errors="replace").splitlines()[-_TAIL_LINES:]
    return _indented([f"It exited with {error.returncode}, and said:", *tail])


def _indented(lines: list[str]) -> str:
    return "\n        ".join(lines)
