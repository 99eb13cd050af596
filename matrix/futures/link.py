"""Sends an executor's requests without blocking, and notices a cluster that stops answering."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from matrix.client.session import Session
from matrix.model.errors import ClusterError
from matrix.model.requests import Request
from zht.client.connection import ConnectionClosed

A = TypeVar("A")

TICK_S = 0.25


class SessionLink:
    """The collector's `JobLink` over a session. All but `post` runs on the connection's thread."""

    def __init__(
        self,
        session: Session,
        job: int,
        on_broken: Callable[[str], None],
        on_tick: Callable[[], None],
    ) -> None:
        self._session = session
        self.job = job
        self.on_broken = on_broken
        self._ticks = 0
        """Waits are counted in ticks, so the cluster is not blamed if this client is suspended."""
        self._asked_at: dict[object, int] = {}
        """The tick at which each unanswered request was sent, oldest first."""
        self._on_tick = on_tick
        self._ticker = session.timer(self._tick)

    def start(self) -> None:
        self._ticker.set(TICK_S)

    def post(self, action: Callable[[], object]) -> None:
        try:
            self._session.post(action)
        except ConnectionClosed as error:
            self.on_broken(str(error))

    def ask(self, chunk: int, request: Request[A], then: Callable[[A], None]) -> None:
        token = object()
        self._asked_at[token] = self._ticks

        def on_answer(answer: A | Exception) -> None:
            del self._asked_at[token]
            if isinstance(answer, Exception):
                self.on_broken(str(answer))
            else:
                then(answer)

        self._session.ask(self._session.home_of(self.job, chunk), request, on_answer)

    def _tick(self) -> None:
        session = self._session
        self._ticks += 1
        waited_s = (self._ticks - next(iter(self._asked_at.values()), self._ticks)) * TICK_S
        try:
            with contextlib.suppress(ConnectionClosed):
                session.check_directory()
            if waited_s > session.patience_s:
                raise session.diagnosis.unreachable(session.view)
        except (ClusterError, OSError) as error:
            self.on_broken(str(error))
        else:
            self._ticker.set(TICK_S)
            self._on_tick()
