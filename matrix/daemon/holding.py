"""Delays the news of attempts that a signal to the whole job may have ended.

A batch system signals tasks and daemons together, in no order. A task that dies of it, or saves its
state and exits with 0, must not be reported before the daemon has had its own signal: from then on
no attempt counts.
"""

import asyncio
import signal
from collections import deque
from collections.abc import Callable

from matrix.model.launcher_messages import Ended, Report

SIGNALLED_S = 0.5
LONGEST_S = 0.1
SHARE = 0.02
"""In an allocation, any other end is held for this much of the attempt's length, to LONGEST_S."""

_SHORTEST_S = 0.001
_SIGNALLED = (128 + signal.SIGTERM, 128 + signal.SIGKILL)


class Holding:
    """Passes one launcher's reports on, in order. The node feeds no more than it hears back of."""

    def __init__(self, deliver: Callable[[Report], None], *, in_allocation: bool) -> None:
        self._deliver = deliver
        self._share = SHARE if in_allocation else 0.0
        self._loop = asyncio.get_running_loop()
        self._held: deque[tuple[float, Report]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, report: Report) -> None:
        hold_s = max(map(self._hold_s, report.ended), default=0.0)
        if hold_s < _SHORTEST_S and not self._held:
            self._deliver(report)
        else:
            self._held.append((self._loop.time() + hold_s, report))
            self._timer = self._timer or self._loop.call_later(hold_s, self._release)

    def flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        while self._held:
            self._deliver(self._held.popleft()[1])

    def _release(self) -> None:
        self._timer = None
        while self._held and self._held[0][0] <= self._loop.time():
            self._deliver(self._held.popleft()[1])
        if self._held:
            self._timer = self._loop.call_at(self._held[0][0], self._release)

    def _hold_s(self, ended: Ended) -> float:
        outcome = ended.outcome
        if ended.interrupted:
            return 0.0
        if outcome.exit_code in _SIGNALLED and outcome.reason in ("signal", "exit"):
            return SIGNALLED_S
        return min(LONGEST_S, self._share * (outcome.ended - outcome.started))
