"""Sends an executor's requests without blocking, and notices a cluster that stops answering."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from matrix.client.query.walltime import PilotCheck
from matrix.client.session import Session
from matrix.model.errors import ClusterError
from matrix.model.requests import Request
from zht.client.connection import ConnectionClosed

A = TypeVar("A")

TICK_S = 0.25


class SessionLink:
    """The collector's `JobLink` over a session. It runs on the connection's thread.

    The exceptions are `post`, and the checks of the cluster, which may wait for the file system.
    """

    def __init__(
        self,
        session: Session,
        job: int,
        on_broken: Callable[[str], None],
        on_tick: Callable[[], None],
        *,
        may_idle: bool = False,
    ) -> None:
        """With `may_idle`, it checks the cluster only while a request is unanswered."""
        self._may_idle = may_idle
        self._session = session
        self.job = job
        self.on_broken = on_broken
        self._checks = 0
        """Waits are counted in checks, and not timed: we may be suspended."""
        self._restarts = self._restarted_at = 0
        """The session's `deadline_restarts`, and the count at which that last changed."""
        self._asked_at: dict[object, int] = {}
        """The count at which each unanswered request was sent, oldest first."""
        self._is_overdue = False
        self._on_tick = on_tick
        self.timer = session.timer
        self._ticker = session.timer(self._tick)

    def start(self) -> None:
        self._ticker.set(TICK_S)
        threading.Thread(target=self._keep_checking, name="matrix-checks", daemon=True).start()

    def post(self, action: Callable[[], object]) -> None:
        try:
            self._session.post(action)
        except ConnectionClosed as error:
            self.on_broken(str(error))

    def ask(self, chunk: int, request: Request[A], then: Callable[[A], None]) -> None:
        token = object()
        self._asked_at[token] = self._checks

        def on_answer(answer: A | Exception) -> None:
            del self._asked_at[token]
            if isinstance(answer, Exception):
                self.on_broken(str(answer))
            else:
                then(answer)

        self._session.ask(self._session.home_of(self.job, chunk), request, on_answer)

    def _tick(self) -> None:
        self._ticker.set(TICK_S)
        if (restarts := self._session.deadline_restarts) != self._restarts:
            self._restarts, self._restarted_at = restarts, self._checks
        oldest = next(iter(self._asked_at.values()), self._checks)
        waited_s = (self._checks - max(oldest, self._restarted_at)) * TICK_S
        self._is_overdue = waited_s > self._session.patience_s
        self._on_tick()

    def _keep_checking(self) -> None:
        session, pilot = self._session, PilotCheck(self._session, self.job)
        try:
            while not self._is_overdue:
                time.sleep(TICK_S)
                if self._asked_at or not self._may_idle:
                    session.check()
                    pilot.check()
                self._checks += 1
            session.give_up()
        except ConnectionClosed:
            pass
        except (ClusterError, OSError) as error:
            self.post(partial(self._break, str(error)))

    def _break(self, reason: str) -> None:
        self._ticker.cancel()
        self.on_broken(reason)
