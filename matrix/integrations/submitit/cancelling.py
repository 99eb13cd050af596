"""Cancels jobs. Ctrl-C cancels those that this process has submitted, not those it picked up."""

import os
import sys
from collections.abc import Iterable
from functools import cache
from types import TracebackType

from submitit.core.logger import get_logger

from matrix.integrations.submitit.files import task_index
from matrix.integrations.submitit.watcher import watcher_of

_submitted: dict[str, tuple[int, str]] = {}
"""The submitter's pid and the cluster directory, by submitit's id of the array."""


def cancel(dir: str, job_id: str, *, check: bool) -> None:
    watcher = watcher_of(dir)
    try:
        if job := watcher.unfinished_job(job_id):
            job.cancel(task_index(job_id))
        watcher.get_state(job_id, "force")
    except ConnectionError as error:
        if check:
            raise
        get_logger().warning("matrix: job %s is not cancelled: %s", job_id, error)


def on_interrupt(dir: str, array: str) -> None:
    _hook_program_end()
    _submitted[array] = (os.getpid(), dir)


def interrupt(arrays: Iterable[str]) -> None:
    cancelled = []
    for array in arrays:
        pid, dir = _submitted.get(array, (None, ""))
        try:
            if pid == os.getpid() and (job := watcher_of(dir).unfinished_job(array)):
                job.cancel()
                cancelled.append(str(job.id))
                watcher_of(dir).expire()
        except ConnectionError as error:
            get_logger().warning("matrix: job %s is not cancelled: %s", array, error)
    if cancelled:
        get_logger().warning(
            "matrix: Ctrl-C has cancelled job %s. With matrix_detach=True, jobs go on.",
            ",".join(cancelled),
        )


@cache
def _hook_program_end() -> None:
    """Programs also wait where we cannot see it, as in `as_completed`."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        earlier(kind, error, trace)
        is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if isinstance(error, KeyboardInterrupt) and not is_interactive:
            # The latest first, or they would start on the cores that the others give up.
            interrupt(list(reversed(_submitted)))

    sys.excepthook = hook
