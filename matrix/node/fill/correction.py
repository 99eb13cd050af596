"""Corrects a job's estimates by how its tasks have really run on this node."""

from collections import deque
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from matrix.model.estimate import Estimate

RECENT = 32
TRUST = 3
"""History has the weight of so many of the job's own runs."""
SLACK_S = 0.25
"""What starting and ending a task may add to any run, however short."""


class _Run(NamedTuple):
    predicted_s: float
    seconds: float


class Correction:
    def __init__(self) -> None:
        self._runs: deque[_Run] = deque(maxlen=RECENT)
        self._unpredicted: deque[float] = deque(maxlen=RECENT)
        self._factor = 1.0
        self._worst = 0.0
        self.typical_s: float | None = None
        """The run time of the tasks that have no history, once one of them has ended."""

    def add(self, predicted_s: float | None, seconds: float) -> None:
        if not predicted_s:
            self._unpredicted.append(seconds)
            self.typical_s = median(self._unpredicted)
            return
        runs = self._runs
        runs.append(_Run(predicted_s, seconds))
        ratio = sum(run.seconds for run in runs) / sum(run.predicted_s for run in runs)
        self._factor = (len(runs) * ratio + TRUST) / (len(runs) + TRUST)
        self._worst = max((run.seconds - SLACK_S) / run.predicted_s for run in runs)

    def of(self, estimate: Estimate) -> Estimate:
        """The bound keeps history's margin, and covers the worst of the recent runs."""
        if estimate.seconds is None:
            return estimate
        upper_s = max((estimate.upper_s or 0) * self._factor, estimate.seconds * self._worst)
        seconds = estimate.seconds * self._factor
        return replace(estimate, seconds=seconds, upper_s=max(upper_s, seconds) + SLACK_S)
