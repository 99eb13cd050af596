"""Corrects a job's estimates by how its tasks have really run on this node."""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from matrix.model.estimate import Estimate

RECENT = 32
TRUST = 3
"""History has the weight of so many of the job's own runs. It takes more to tighten a bound."""
SLACK_S = 0.2
"""What starting and ending a task may add to any run, however short."""
MARGIN = 1.02


class _Run(NamedTuple):
    predicted_s: float
    upper_s: float
    seconds: float


class Correction:
    """Its factors are multiples of a task's predicted time."""

    def __init__(self) -> None:
        self._runs: deque[_Run] = deque(maxlen=RECENT)
        self._unpredicted: deque[float] = deque(maxlen=RECENT)
        self._usual = 1.0
        self._worst = 0.0
        self._enough = math.inf
        """The bound that the job's own runs justify."""
        self._tested = 0.0
        """The loosest of history's bounds for those runs. They say nothing of vaguer estimates."""
        self.typical_s: float | None = None
        """The run time of the tasks that have no history, once one of them has ended."""

    def add(self, estimate: Estimate | None, seconds: float) -> None:
        if not (estimate and estimate.seconds and estimate.upper_s):
            self._unpredicted.append(seconds)
            self.typical_s = median(self._unpredicted)
            return
        runs = self._runs
        runs.append(_Run(estimate.seconds, estimate.upper_s, max(seconds, 1e-3)))
        ratio = sum(run.seconds for run in runs) / sum(run.predicted_s for run in runs)
        self._usual = (len(runs) * ratio + TRUST) / (len(runs) + TRUST)
        self._worst = max((run.seconds - SLACK_S) / run.predicted_s for run in runs)
        if len(runs) > TRUST:
            # The first to end are the quickest. So they count for less, the more that they differ.
            ratios = [run.seconds / run.predicted_s for run in runs]
            spread = max(ratios) / min(ratios)
            self._enough = MARGIN * max(ratios) * spread ** ((TRUST + 1) / len(runs))
            self._tested = MARGIN * max(run.upper_s / run.predicted_s for run in runs)

    def of(self, estimate: Estimate) -> Estimate:
        if not (predicted_s := estimate.seconds):
            return estimate
        bound = (estimate.upper_s or predicted_s) / predicted_s
        enough = self._enough if bound <= self._tested else math.inf
        bound = max(min(bound * max(1, self._usual), enough), self._worst)
        seconds = predicted_s * min(self._usual, bound)
        return replace(estimate, seconds=seconds, upper_s=predicted_s * bound + SLACK_S)
