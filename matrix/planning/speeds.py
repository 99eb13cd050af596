"""How fast hosts and CPU models are, from how much sooner than predicted their runs ended."""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from matrix.planning.regression import Features
from matrix.planning.series import Series

RUNS_PER_SPEED = 8
"""With fewer runs, a speed cannot be told from chance."""
_TINY_S = 1e-3


class LocatedRun(NamedTuple):
    work_s: float
    """Its time on one core."""
    features: Features
    task: Hashable
    ran_on: str | None
    """The host, node or CPU model that it ran on, if that is known."""


def fit_speeds(
    runs: Sequence[LocatedRun], names: Sequence[str], rough: Mapping[str, float] = {}
) -> dict[str, float]:
    """The speed of each host, node or model that has enough runs, if there are two such.

    The typical one's is 1. `rough` speeds even the runs out before they are compared.
    """
    counts = Counter(run.ran_on for run in runs if run.ran_on is not None)
    if sum(count >= RUNS_PER_SPEED for count in counts.values()) < 2:
        return {}
    if len(speeds := _ratios(runs, names, rough, median)) < 2:
        return {}
    typical = median(speeds.values())
    return {ran_on: speed / typical for ran_on, speed in sorted(speeds.items())}


def fit_model_speeds(runs: Sequence[LocatedRun], names: Sequence[str]) -> dict[str, float]:
    # Jobs often have one model each, and in order the change would pass for one of the program.
    runs = random.Random(0).sample(runs, len(runs))
    # A median swings between the models, so a rough first round evens the runs out.
    return fit_speeds(runs, names, _ratios(runs, names, {}, geometric_mean))


def _ratios(
    runs: Sequence[LocatedRun],
    names: Sequence[str],
    speeds: Mapping[str, float],
    middle: Callable[[list[float]], float],
) -> dict[str, float]:
    """By what they ran on, the `middle` of the runs' predicted times over their real ones."""
    series = Series(names)
    ratios: dict[str, list[float]] = {}
    for run in runs:
        work_s = max(run.work_s, _TINY_S)
        if series and run.ran_on is not None:
            predicted_s = max(series.likely(run.features, run.task), _TINY_S)
            ratios.setdefault(run.ran_on, []).append(predicted_s / work_s)
        series.add(run.features, work_s * speeds.get(run.ran_on or "", 1), run.task)
    return {ran_on: middle(some) for ran_on, some in ratios.items() if len(some) >= RUNS_PER_SPEED}
