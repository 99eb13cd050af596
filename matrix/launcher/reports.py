"""Batching what happened to attempts and slots into Reports for the daemon."""

from collections.abc import Callable, Iterable

from matrix.launcher.framing import frame
from matrix.launcher.loop import Loop, Timer, clock
from matrix.launcher.threads import longest_wait
from matrix.model.launcher_messages import REPORT_S, Ended, Gauged, ReadExcerpts, Report, Stamp
from matrix.model.live_output import Excerpt
from matrix.model.outcome import Stamps


class Reporter:
    """Builds the next Report, and decides when to send it.

    What the daemon must act on is *urgent*, and is sent at the end of the loop's turn. The rest is
    sent with it, or after REPORT_S.
    """

    def __init__(self, loop: Loop, send: Callable[[bytes], None], boot_time: float) -> None:
        self.boot_time = boot_time
        """Every reported time is this plus the boot clock, as the wall clock may step."""
        self._urgent = False
        self._send = send
        self._timer = Timer(loop, self._publish)
        self._report = Report()
        self._started: dict[int, float] = {}
        self._has_unsent = False

    def now(self) -> float:
        return self.boot_time + clock()

    def started(self, attempt: int, at: float, inputs: Stamps | None = None) -> None:
        """`at` is a reading of the boot clock."""
        self._started[attempt] = self.boot_time + at
        if inputs:
            self._report.inputs[attempt] = inputs
        self._has_unsent = True

    def ended(self, ended: Ended) -> None:
        self._started.pop(ended.attempt, None)
        self._report.inputs.pop(ended.attempt, None)
        self._report.ended.append(ended)
        self._has_unsent = True

    def returned(self, attempts: Iterable[int]) -> None:
        self._report.returned += attempts
        self._urgent |= bool(self._report.returned)

    def freed(self, slot: int) -> None:
        self._report.freed.append(slot)
        self._urgent = True

    def lent(self, slot: int, attempt: int) -> None:
        self._report.lent.append((slot, attempt))
        self._urgent = True

    def reclaimed(self, slot: int) -> None:
        self._report.reclaimed.append(slot)
        self._urgent = True

    def retired(self, job: int) -> None:
        self._report.retired.append(job)
        self._urgent = True

    def forward(self, attempt: int, piece: int, data: bytes) -> None:
        self._report.to_forward.append((attempt, piece, data))
        self._urgent = True

    def stamped(self, order: Stamp, stamps: list[int]) -> None:
        self._report.stamped.append((order.check, order.batch, stamps))
        self._urgent = True

    def excerpts(self, order: ReadExcerpts, excerpts: list[Excerpt]) -> None:
        self._report.excerpts.append((order.client, order.number, excerpts))
        self._urgent = True

    def gauged(self, gauged: Gauged) -> None:
        self._report.gauged = gauged
        self._urgent = True

    def starved(self) -> None:
        self._report.starved = self._urgent = True

    def mark_urgent(self) -> None:
        self._urgent = True

    def end_turn(self) -> None:
        """The launcher calls this after each turn of the loop."""
        if self._urgent:
            self._publish()
        elif self._has_unsent:
            self._timer.fire_by(clock() + REPORT_S)

    def _publish(self) -> None:
        if self._urgent or self._has_unsent:
            report, self._report = self._report, Report()
            report.started, self._started = list(self._started.items()), {}
            report.waiting = longest_wait()
            self._urgent = self._has_unsent = False
            self._send(frame(report))
