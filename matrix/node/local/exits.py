"""Decides which exits count, by delaying those that a signal to the batch job may have caused.

A batch system signals tasks and daemons together, in no order. A task that dies of the signal, or
saves its state and exits with 0, must not be recorded before the daemon has had its own signal.
From then on the node is stopping, and no attempt counts.
"""

import signal
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from matrix.model.launcher_messages import Ended, Report
from zht.clock import Clock

SIGNALLED_S = 0.5
"""The delay of an exit by SIGTERM or SIGKILL that was not our doing."""
FRACTION, LONGEST_S = 0.02, 0.1
"""In an allocation, any other exit is delayed by FRACTION of its run time, up to LONGEST_S."""

_SHORTEST_S = 0.001
_SIGNALLED = (128 + signal.SIGTERM, 128 + signal.SIGKILL)


class _Delayed(NamedTuple):
    due: float
    report: Report


class DelayedReports:
    """Passes each launcher's reports on, in order.

    Few can wait here, as the node feeds a launcher only when it hears from that launcher.
    """

    def __init__(
        self, clock: Clock, deliver: Callable[[Report], None], *, in_allocation: bool
    ) -> None:
        self._clock = clock
        self._deliver = deliver
        self._fraction = FRACTION if in_allocation else 0.0
        self._delayed: dict[int, deque[_Delayed]] = {}
        # It only wakes the node. Reports leave in `settle`, after any signal of the same turn.
        self._waker = clock.timer(lambda: None)

    def __bool__(self) -> bool:
        return bool(self._delayed)

    def add(self, launcher: int, report: Report) -> None:
        delay_s = max(map(self._delay_s, report.ended), default=0.0)
        if delay_s < _SHORTEST_S and launcher not in self._delayed:
            self._deliver(report)
        else:
            delayed = _Delayed(self._clock.now + delay_s, report)
            self._delayed.setdefault(launcher, deque()).append(delayed)

    def release_due(self) -> None:
        now = self._clock.now
        for launcher, delayed in list(self._delayed.items()):
            while delayed and delayed[0].due <= now:
                self._deliver(delayed.popleft().report)
            if delayed:
                self._waker.set_within(delayed[0].due - now)
            else:
                del self._delayed[launcher]

    def release_all(self, launcher: int) -> None:
        for delayed in self._delayed.pop(launcher, ()):
            self._deliver(delayed.report)

    def _delay_s(self, ended: Ended) -> float:
        outcome = ended.outcome
        if ended.interrupted:
            return 0.0
        if outcome.exit_code in _SIGNALLED and outcome.reason in ("signal", "exit"):
            return SIGNALLED_S
        return min(LONGEST_S, self._fraction * (outcome.ended - outcome.started))
