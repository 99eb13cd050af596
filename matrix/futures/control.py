"""`running` and `cancel` for single tasks. Both block until the nodes have answered."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from matrix.client.session import Deadline, Session
from matrix.futures.future import Location, TaskFuture
from matrix.model.errors import ClusterError
from matrix.model.node_requests import CancelQueued, GetStatus, Running
from matrix.model.requests import CancelWaiting
from matrix.model.states import StateCode
from zht.client.connection import ConnectionClosed

FRESH_S = 0.02
"""For this long, the nodes' last answer serves every future. Launchers report no more often."""
_POLL_S = 0.002
_SEARCH_S = 2.0
_START_S = 2.0


class TaskControl:
    def __init__(self, session: Session, job: int) -> None:
        self._session = session
        self._job = job
        self._running: dict[Location, Running] = {}
        self._asked_at = -math.inf

    def is_running(self, location: Location) -> bool:
        return location in self.running()

    def running(self) -> dict[Location, Running]:
        if time.monotonic() - self._asked_at > FRESH_S:
            statuses = self._session.ask_nodes(GetStatus()).values()
            runs = (run for status in statuses for run in status.running)
            self._running = {(run.chunk, run.offset): run for run in runs if run.job == self._job}
            self._asked_at = time.monotonic()
        return self._running

    def withdraw(self, location: Location, is_done: Callable[[], bool]) -> bool:
        """Cancel a task that has not started. Returns whether its home has it as cancelled.

        Only that record survives the loss of a node. A task that no node reports is between two
        queues, or in a launcher's backlog, and is soon found. One that is not may be running.
        """
        session, job = self._session, self._job
        deadline = Deadline(session, _SEARCH_S)
        is_withdrawn = False
        chunk, offset = location
        home, request = session.home_of(job, chunk), CancelWaiting(job, chunk, offset)
        while (code := session.call(home, request)) in (StateCode.PROCESSING, None):
            if code is None:  # Its chunk is still on its way.
                deadline = Deadline(session, _SEARCH_S)
            elif not is_withdrawn:
                answers = session.ask_nodes(CancelQueued(job, chunk, offset)).values()
                if "running" in answers:
                    return False
                if is_withdrawn := "withdrawn" in answers:
                    deadline = Deadline(session)
                    continue
            if deadline.has_passed() or is_done():
                return False
            time.sleep(_POLL_S)
        return code == StateCode.CANCELLED

    def wait_for_start(self, futures: Iterable[Future[Any]]) -> None:
        """Before queued tasks are cancelled: let the oldest start, if it has a free core.

        The standard pool would have started it, whereas ours may still be on its way.
        """
        oldest, deadline = next(iter(list(futures)), None), time.monotonic() + _START_S
        if not isinstance(oldest, TaskFuture) or oldest.location is None:
            return
        if not all(parent.done() for parent in oldest.parents):
            return
        with contextlib.suppress(ClusterError, ConnectionClosed):
            while not oldest.done() and time.monotonic() < deadline:
                nodes = self._session.ask_nodes(GetStatus()).values()
                has_begun = any(run.job == self._job for node in nodes for run in node.running)
                if has_begun or not any(node.free_cores for node in nodes):
                    return
                time.sleep(FRESH_S)
