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


class PlacedRun(NamedTuple):
    work_s: float
    """Its time on one core."""
    features: Features
    task: Hashable
    place: str | None


def fit_speeds(
    runs: Sequence[PlacedRun], names: Sequence[str], rough: Mapping[str, float] = {}
) -> dict[str, float]:
    """The speed of each place with enough runs, if there are two such. The typical one's is 1."""
    counts = Counter(run.place for run in runs if run.place is not None)
    if sum(count >= RUNS_PER_SPEED for count in counts.values()) < 2:
        return {}
    if len(speeds := _ratios(runs, names, rough, median)) < 2:
        return {}
    typical = median(speeds.values())
    return {place: speed / typical for place, speed in sorted(speeds.items())}


def fit_model_speeds(runs: Sequence[PlacedRun], names: Sequence[str]) -> dict[str, float]:
    # Jobs often have one model each, and in order the change would pass for one of the program.
    runs = random.Random(0).sample(runs, len(runs))
    # A median swings between the models, so a rough first round evens the runs out.
    return fit_speeds(runs, names, _ratios(runs, names, {}, geometric_mean))


def _ratios(
    runs: Sequence[PlacedRun],
    names: Sequence[str],
    speeds: Mapping[str, float],
    middle: Callable[[list[float]], float],
) -> dict[str, float]:
    series = Series(names)
    ratios: dict[str, list[float]] = {}
    for run in runs:
        work_s = max(run.work_s, _TINY_S)
        if series and run.place is not None:
            predicted_s = max(series.predict(run.features, run.task).value, _TINY_S)
            ratios.setdefault(run.place, []).append(predicted_s / work_s)
        series.add(run.features, work_s * speeds.get(run.place or "", 1), run.task)
    return {place: middle(some) for place, some in ratios.items() if len(some) >= RUNS_PER_SPEED}
