"""Questions and orders about single tasks, which block until the nodes have answered."""

import math
import time
from collections.abc import Callable

from matrix.client.session import Session
from matrix.model.requests import CancelQueued, CancelWaiting, GetStatus
from matrix.model.states import StateCode

FRESH_S = 0.02
"""One look at the nodes answers for every future for this long. Launchers report no sooner."""
_POLL_S = 0.002
_SEARCH_S = 2.0


class Control:
    def __init__(self, session: Session, job: int) -> None:
        self._session = session
        self._job = job
        self._running: set[tuple[int, int]] = set()
        self._looked_at = -math.inf

    def is_running(self, place: tuple[int, int]) -> bool:
        if time.monotonic() - self._looked_at > FRESH_S:
            statuses = self._session.ask_nodes(GetStatus()).values()
            runs = (run for status in statuses for run in status.running)
            self._running = {(run.chunk, run.offset) for run in runs if run.job == self._job}
            self._looked_at = time.monotonic()
        return place in self._running

    def withdraw(self, place: tuple[int, int], is_done: Callable[[], bool]) -> bool:
        """True only once its home has it as cancelled, which no loss of a node undoes.

        A task that no node admits to is between two queues, or in a launcher's backlog, and soon
        turns up. One that stays unfound may be running.
        """
        session, job = self._session, self._job
        deadline = time.monotonic() + _SEARCH_S
        is_withdrawn = False
        home, dismiss = session.home_of(job, place[0]), CancelWaiting(job, *place)
        while (code := session.call(home, dismiss)) in (StateCode.PENDING, None):
            if code is None:  # Its chunk is still on its way.
                deadline = time.monotonic() + _SEARCH_S
            elif not is_withdrawn:
                answers = session.ask_nodes(CancelQueued(job, *place)).values()
                if "running" in answers:
                    return False
                if is_withdrawn := "withdrawn" in answers:
                    deadline = time.monotonic() + session.patience_s
                    continue
            if time.monotonic() > deadline or is_done():
                return False
            time.sleep(_POLL_S)
        return code == StateCode.CANCELLED
