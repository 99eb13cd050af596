"""Stops the tasks whose results nobody is going to read, and says so."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from matrix.client.log import log
from matrix.futures.job import OpenJob
from matrix.model.errors import ClusterError
from matrix.model.node_requests import GetStatus
from zht.client.connection import ConnectionClosed

LOOK_S = 0.5
"""Tasks that are found queued twice, this far apart, are taken to wait for the abandoned ones."""


def stop_now(
    kill: Callable[[list[Future[Any]]], None], futures: Iterable[Future[Any]], whose: str
) -> None:
    if unfinished := [future for future in list(futures) if not future.done()]:
        tasks = "task" if len(unfinished) == 1 else "tasks"
        log.warning("matrix: stopping %d unfinished %s of %s", len(unfinished), tasks, whose)
        kill(unfinished)


def stop_when_in_the_way(job: OpenJob, running: list[Future[Any]]) -> None:
    """Let them finish, as the standard pool does, unless another task has to wait meanwhile."""

    def watch() -> None:
        looks = 0
        while not all(future.done() for future in running):
            time.sleep(LOOK_S)
            looks = looks + 1 if _has_queued(job) else 0
            if looks == 2:
                stop_now(job.kill, running, "an abandoned map, as other tasks are waiting")
                return

    threading.Thread(target=watch, name="matrix-abandoned", daemon=True).start()


def _has_queued(job: OpenJob) -> bool:
    try:
        statuses = job.session.ask_nodes(GetStatus(queue_of=job.id))
    except (ClusterError, ConnectionClosed):
        return False  # The link finds and reports a lost cluster.
    return any(status.queued for status in statuses.values())
