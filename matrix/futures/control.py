"""`running` and `cancel` for single tasks. Both block until the nodes have answered."""

import math
import time
from collections.abc import Callable

from matrix.client.session import Deadline, Session
from matrix.futures.future import Location
from matrix.model.node_requests import CancelQueued, GetStatus
from matrix.model.requests import CancelWaiting
from matrix.model.states import StateCode

FRESH_S = 0.02
"""For this long, the nodes' last answer serves every future. Launchers report no more often."""
_POLL_S = 0.002
_SEARCH_S = 2.0


class TaskControl:
    def __init__(self, session: Session, job: int) -> None:
        self._session = session
        self._job = job
        self._running: set[Location] = set()
        self._asked_at = -math.inf

    def is_running(self, location: Location) -> bool:
        if time.monotonic() - self._asked_at > FRESH_S:
            statuses = self._session.ask_nodes(GetStatus()).values()
            runs = (run for status in statuses for run in status.running)
            self._running = {(run.chunk, run.offset) for run in runs if run.job == self._job}
            self._asked_at = time.monotonic()
        return location in self._running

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
