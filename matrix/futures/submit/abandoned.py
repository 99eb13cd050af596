"""Stops the tasks whose results nobody is going to read, and says so."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from matrix.client.notices import log
from matrix.futures.future import Location, TaskFuture
from matrix.futures.job import OpenJob
from matrix.model.errors import ClusterError

LOOK_S = 0.5
"""A task that is found queued twice, this far apart, is taken to wait for the abandoned ones."""


def stop_now(
    kill: Callable[[list[Future[Any]]], None], futures: Iterable[Future[Any]], whose: str
) -> None:
    if unfinished := [future for future in list(futures) if not future.done()]:
        tasks = "task" if len(unfinished) == 1 else "tasks"
        log.warning("matrix: stopping %d unfinished %s of %s", len(unfinished), tasks, whose)
        kill(unfinished)


def stop_when_in_the_way(job: OpenJob, running: list[Future[Any]], slots: int) -> None:
    """Let them finish, as the standard pool does, unless another task has to wait meanwhile."""

    def watch() -> None:
        queued: set[Location | None] = set()
        while not all(future.done() for future in running):
            time.sleep(LOOK_S)
            before, queued = queued, _queued(job, running, slots)
            if before & queued:
                stop_now(job.kill, running, "an abandoned map, as other tasks are waiting")
                return

    threading.Thread(target=watch, name="matrix-abandoned", daemon=True).start()


def _queued(job: OpenJob, abandoned: list[Future[Any]], slots: int) -> set[Location | None]:
    """The locations of those among the oldest ready tasks that are not running."""
    try:
        oldest = itertools.islice(_ready(job, set(abandoned)), slots + 1)
        return {future.location for future in oldest if not future.running() and not future.done()}
    except ClusterError:
        return set()  # The link finds and reports a lost cluster.


def _ready(job: OpenJob, abandoned: set[Future[Any]]) -> Iterator[TaskFuture[Any]]:
    for future in list(job.callbacks.unfinished):
        if not isinstance(future, TaskFuture) or future.location is None or future in abandoned:
            continue
        if all(parent.done() for parent in future.parents):
            yield future
