"""Gathering what happened into reports."""

from collections.abc import Callable, Iterable

from matrix.launcher.channel import frame
from matrix.launcher.loop import Loop, Timer, clock
from matrix.model.launcher_messages import REPORT_S, Ended, Report


class News:
    """What the daemon must act on is *urgent*. The rest goes with it, or after REPORT_S."""

    def __init__(self, loop: Loop, send: Callable[[bytes], None]) -> None:
        self.urgent = False
        self._send = send
        self._timer = Timer(loop, self._publish)
        self._report = Report()
        self._started: dict[int, float] = {}
        self._has_news = False

    def started(self, attempt: int, at: float) -> None:
        self._started[attempt] = at
        self._has_news = True

    def ended(self, ended: Ended) -> None:
        self._started.pop(ended.attempt, None)
        self._report.ended.append(ended)
        self._has_news = True

    def returned(self, attempts: Iterable[int]) -> None:
        self._report.returned += attempts
        self.urgent |= bool(self._report.returned)

    def freed(self, slot: int) -> None:
        self._report.freed.append(slot)
        self.urgent = True

    def relay(self, attempt: int, piece: int, data: bytes) -> None:
        self._report.relays.append((attempt, piece, data))
        self.urgent = True

    def starved(self) -> None:
        self._report.starved = self.urgent = True

    def settle(self) -> None:
        """Call it after each turn of the loop."""
        if self.urgent:
            self._publish()
        elif self._has_news:
            self._timer.ring_by(clock() + REPORT_S)

    def _publish(self) -> None:
        if self.urgent or self._has_news:
            report, self._report = self._report, Report()
            report.started, self._started = list(self._started.items()), {}
            self.urgent = self._has_news = False
            self._send(frame(report))
