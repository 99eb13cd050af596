"""When the scheduler may be called."""

import math

from matrix.formats.elastisim.scenario import Policy

_SLACK_S = 0.001
"""A call may come this much before min_scheduling_interval is over."""
_ROUNDING = 1e-9


class Calls:
    """A periodic call that follows no change does nothing but delay the next. Those are counted
    here instead of simulated, so a short interval costs no time."""

    def __init__(self, policy: Policy) -> None:
        self._period_s = policy.interval_s
        self._gap_s = max(0.0, policy.min_interval_s - _SLACK_S)
        self._last = 0.0

    def admit(self, now: float) -> bool:
        """Counts a call, unless it comes too soon after the last and is dropped."""
        if self._period_s:
            self.next_periodic(now)
        if now - self._last < self._gap_s * (1 - _ROUNDING):
            return False
        self._last = now
        return True

    def next_periodic(self, now: float) -> float:
        """The first from now on that is not dropped, unless another call comes before it."""
        first = self._periods(self._last + self._gap_s)
        stride = self._periods(self._gap_s)
        if (passed := math.ceil((now - first) / stride - _ROUNDING)) <= 0:
            return first
        self._last = first + (passed - 1) * stride
        return first + passed * stride

    def _periods(self, seconds: float) -> float:
        return max(1, math.ceil(seconds / self._period_s - _ROUNDING)) * self._period_s
