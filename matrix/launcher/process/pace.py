"""How often a task's memory is sampled."""

from collections.abc import Iterable
from typing import NamedTuple

_STEADY = (0.2, 50)
_RISING = (0.05, 10)
"""The least rest between two samples, in seconds and as a multiple of their cost."""


class Pace(NamedTuple):
    """What a task's last sample cost, and whether it found that the task had grown."""

    cost_s: float = 0.0
    is_rising: bool = False

    def rest_s(self, of_all: Iterable["Pace"]) -> float:
        """Steady tasks share one allowance of CPU time, and rising ones another.

        No task counts for more than this one, so large neighbours do not hide a small task's peak.
        """
        least_s, per_cost = _RISING if self.is_rising else _STEADY
        alike = (other.cost_s for other in of_all if other.is_rising == self.is_rising)
        return max(least_s, per_cost * sum(min(self.cost_s, cost_s) for cost_s in alike))
