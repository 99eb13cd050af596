"""Corrects a job's estimates by how its tasks have really run on this node."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from matrix.model.estimate import Estimate
from matrix.planning.misses import least_comparable

RECENT = 32
TRUST = 3
"""History has the weight of so many of the job's own runs. It takes more to tighten a bound."""
SLACK_S = 0.2
"""What starting and ending a task may add to any run, however short."""
MARGIN = 1.02


class _TimedRun(NamedTuple):
    predicted_s: float
    upper_s: float
    seconds: float


class _Factors(NamedTuple):
    """Multiples of a task's predicted time."""

    usual: float = 1.0
    worst: float = 0.0
    enough: float = math.inf
    """The bound that the job's own runs justify."""
    tested: float = 0.0
    """The loosest of history's bounds for those runs. They say nothing of vaguer estimates."""


class Correction:
    def __init__(self) -> None:
        self._runs: deque[_TimedRun] = deque(maxlen=RECENT)
        self._unpredicted: deque[float] = deque(maxlen=RECENT)
        self._factors: dict[float, _Factors] = {}
        """By the shortest comparable time."""
        self.typical_s: float | None = None
        """The run time of the tasks that have no history, once one of them has ended."""

    def add(self, estimate: Estimate | None, seconds: float) -> None:
        if estimate and estimate.seconds and estimate.upper_s:
            self._runs.append(_TimedRun(estimate.seconds, estimate.upper_s, max(seconds, 1e-3)))
            self._factors.clear()
        else:
            self._unpredicted.append(seconds)
            self.typical_s = median(self._unpredicted)

    def of(self, estimate: Estimate) -> Estimate:
        if not (predicted_s := estimate.seconds):
            return estimate
        if (comparable_s := least_comparable(predicted_s)) not in self._factors:
            self._factors[comparable_s] = _factors(self._runs, comparable_s)
        usual, worst, enough, tested = self._factors[comparable_s]
        bound = (estimate.upper_s or predicted_s) / predicted_s
        bound = max(min(bound * max(1, usual), enough if bound <= tested else math.inf), worst)
        seconds = predicted_s * min(usual, bound)
        return replace(estimate, seconds=seconds, upper_s=predicted_s * bound + SLACK_S)


def _factors(runs: Sequence[_TimedRun], comparable_s: float) -> _Factors:
    if not runs:
        return _Factors()
    predicted_s = sum(run.predicted_s for run in runs)
    late_s = sum(run.seconds for run in runs) - predicted_s
    usual = 1 + late_s / (predicted_s + max(TRUST * predicted_s / len(runs), comparable_s))
    worst = 1 + max(
        (run.seconds - SLACK_S - run.predicted_s) / max(run.predicted_s, comparable_s)
        for run in runs
    )
    if len(alike := [run for run in runs if run.predicted_s >= comparable_s]) <= TRUST:
        return _Factors(usual, worst)
    # The first to end are the quickest. So they count for less, the more that they differ.
    ratios = [run.seconds / run.predicted_s for run in alike]
    enough = MARGIN * max(ratios) * (max(ratios) / min(ratios)) ** ((TRUST + 1) / len(alike))
    tested = MARGIN * max(run.upper_s / run.predicted_s for run in alike)
    return _Factors(usual, worst, enough, tested)
