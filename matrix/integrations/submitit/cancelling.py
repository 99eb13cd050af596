"""Cancels jobs. Ctrl-C cancels those that this process has submitted, not those it picked up."""

import os
import sys
from collections.abc import Iterable
from functools import cache
from types import TracebackType

from matrix.integrations.submitit.files import task_index
from matrix.integrations.submitit.watcher import say, watcher_of

_submitted: dict[tuple[int, str], str] = {}
"""The cluster directory, by the submitter's pid and submitit's id of the array."""


def cancel(dir: str, job_id: str, *, check: bool) -> None:
    watcher = watcher_of(dir)
    try:
        if job := watcher.unfinished_job(job_id):
            job.cancel(task_index(job_id))
        watcher.expire()
    except ConnectionError as error:
        if check:
            raise
        say(f"job {job_id} is not cancelled: {error}")


def on_interrupt(dir: str, array: str) -> None:
    _hook_program_end()
    _submitted[os.getpid(), array] = dir


def interrupt(arrays: Iterable[str]) -> None:
    own = [(dir, one) for one in arrays if (dir := _submitted.get((os.getpid(), one)))]
    try:
        found = [(dir, job) for dir, array in own if (job := watcher_of(dir).unfinished_job(array))]
        if found:
            ids = ",".join(str(job.id) for _, job in found)
            say(f"Ctrl-C cancels job {ids}. With matrix_detach=True, jobs go on.")
        for dir in {dir for dir, _ in found}:
            watcher_of(dir).client.cancel(job.id for its_dir, job in found if its_dir == dir)
            watcher_of(dir).expire()
    except ConnectionError as error:
        say(f"not every job is cancelled: {error}")


@cache
def _hook_program_end() -> None:
    """Programs also wait where we cannot see it, as in `as_completed`."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        earlier(kind, error, trace)
        is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if isinstance(error, KeyboardInterrupt) and not is_interactive:
            interrupt([array for _, array in _submitted])

    sys.excepthook = hook
