"""`map` with a call for each item, so that a rerun finds the items however they are grouped."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from matrix.futures.job import OpenJob
from matrix.futures.submit.abandoned import stop_now


def read_in_order(
    job: OpenJob, unread: deque[Future[Any]], deadline: float | None
) -> Iterator[Any]:
    """If the reader gives up, the unread calls are stopped, unless the job is durable."""
    try:
        while unread:
            yield unread[0].result(None if deadline is None else deadline - time.monotonic())
            unread.popleft()
    finally:
        if not job.is_durable:
            stop_now(job.kill, unread, "an abandoned map")
