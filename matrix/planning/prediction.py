"""What earlier runs of a kind of task say about the next: its run time, memory and speedup."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from statistics import StatisticsError, fmean, linear_regression, median
from typing import NamedTuple

from msgspec import Struct

from matrix.planning.regression import Features
from matrix.planning.series import Prediction, Series

SIZE = "input size"
"""The feature that every task may have. No `--feature` can be called that."""
RUNS_PER_HOST = 8
"""With fewer runs, a host's speed cannot be told from chance."""
_SERIAL_SHARES = (0, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.7, 1)
_SIGMAS = 4
_TINY_S = 1e-3


class Sample(Struct, frozen=True, array_like=True, gc=False):
    """A successful run. These are stored: add fields at the end, with a default."""

    seconds: float
    features: dict[str, float] = {}
    task: int | None = None
    """The same for runs of the same command on the same input."""
    cpus: int = 1
    node: str = ""
    """A node's name means another machine in each epoch, so no prediction uses it."""
    memory_bytes: int | None = None
    host: str | None = None
    """None if the task ran on several hosts, or its host was not recorded."""


class Curve(NamedTuple):
    """Amdahl's law: a share of the work gains nothing from more cores."""

    serial: float = 0.1
    is_measured: bool = False

    def time(self, cpus: int) -> float:
        """Returns the run time on `cpus` cores, as a fraction of the time on one."""
        return self.serial + (1 - self.serial) / cpus


class Predictor:
    def __init__(
        self, samples: Sequence[Sample], names: Sequence[str], hosts: Collection[str] = ()
    ) -> None:
        """`samples` has at least one run, oldest first.

        `names` are the features that tasks will come with. `hosts` are where the tasks will run, if
        that is known.
        """
        self.curve = _fit_curve(samples, names)
        self._names = names
        self.speeds = self.fit_speeds(samples, lambda sample: sample.host)
        """The speed of each host that has enough runs. The typical host's is 1."""
        # A host that history does not know may be as slow as any that it does.
        worst = min([1, *self.speeds.values()])
        self._slowest = (
            min([1, *(self.speeds.get(one, worst) for one in hosts)]) if hosts else worst
        )
        self._widths = {sample.cpus for sample in samples}
        self._seconds, self._memory = Series(names), Series(names)
        for sample in samples:
            self.add(sample)

    def add(self, sample: Sample) -> None:
        """Learns from one more run, but keeps the curve and the speeds."""
        self._seconds.add(sample.features, self._work(sample), sample.task)
        if sample.memory_bytes is not None:
            self._memory.add(sample.features, sample.memory_bytes, sample.task)

    def seconds(self, features: Features, task: Hashable = None, cpus: int = 1) -> Prediction:
        """The value is for the typical host, and the bound for the slowest that may run it."""
        work = self._seconds.predict(features, task)
        share = worst = self.curve.time(cpus)
        if not self.curve.is_measured:
            # More cores may not help at all, and fewer may cost in full.
            worst = max(self.curve.time(seen) * max(1, seen / cpus) for seen in self._widths)
        return Prediction(work.value * share, work.upper * worst / self._slowest, work.method)

    def memory(self, features: Features, task: Hashable = None) -> Prediction | None:
        return self._memory.predict(features, task) if self._memory else None

    def _work(self, sample: Sample) -> float:
        """Returns the time that the run would have taken on one core of the typical host."""
        speed = self.speeds.get(sample.host, 1) if sample.host else 1
        return sample.seconds * speed / self.curve.time(sample.cpus)

    def fit_speeds(
        self, samples: Sequence[Sample], where: Callable[[Sample], str | None]
    ) -> dict[str, float]:
        """Returns each host's or node's speed, from how much sooner than predicted runs ended."""
        if len(set(map(where, samples)) - {None}) < 2:
            return {}
        series = Series(self._names)
        ratios: dict[str, list[float]] = {}
        for sample in samples:
            work = max(sample.seconds / self.curve.time(sample.cpus), _TINY_S)
            if series and (place := where(sample)) is not None:
                ratio = max(series.predict(sample.features, sample.task).value, _TINY_S) / work
                ratios.setdefault(place, []).append(ratio)
            series.add(sample.features, work, sample.task)
        speeds = {one: median(some) for one, some in ratios.items() if len(some) >= RUNS_PER_HOST}
        if len(speeds) < 2:
            return {}
        typical = median(speeds.values())
        return {place: speed / typical for place, speed in sorted(speeds.items())}


def _fit_curve(samples: Sequence[Sample], names: Sequence[str]) -> Curve:
    """The curve under which runs at different widths agree best about the time on one core.

    The same task at two widths says most. Failing that, tasks are compared through a feature.
    """
    if len({sample.cpus for sample in samples}) < 2:
        return Curve()
    repeats: dict[Hashable, list[Sample]] = {}
    for sample in samples:
        if sample.task is not None:
            repeats.setdefault(sample.task, []).append(sample)
    groups = [some for some in repeats.values() if len({sample.cpus for sample in some}) > 1]
    if groups:
        spare = sum(len(some) - 1 for some in groups)
        return _best_curve(lambda curve: sum(_scatter(some, curve) for some in groups), spare)
    usable = [name for name in names if all(one.features.get(name, 0) > 0 for one in samples)]
    return _best_curve(
        lambda curve: min(_scatter(samples, curve, by) for by in (None, *usable)), len(samples) - 2
    )


def _best_curve(scatter: Callable[[Curve], float], spare: int) -> Curve:
    """Returns the curve with the least scatter, or the default if its lead could be noise.

    That happens when width follows size. `spare` counts the runs beyond those that the fit uses up.
    """
    best = min((Curve(serial, True) for serial in _SERIAL_SHARES), key=scatter)
    noise = scatter(best) / max(1, spare - 1)
    gain = max(scatter(Curve(0)), scatter(Curve(1))) - scatter(best)
    return best if gain > _SIGMAS**2 * noise + _TINY_S else Curve()


def _scatter(samples: Sequence[Sample], curve: Curve, by: str | None = None) -> float:
    """Returns the scatter of the runs' log work, about its mean or a line in the feature `by`.

    Long runs count for more.
    """
    works = _logs(sample.seconds / curve.time(sample.cpus) for sample in samples)
    expected = [fmean(works)] * len(works)
    if by is not None:
        xs = _logs(sample.features[by] for sample in samples)
        try:
            slope, intercept = linear_regression(xs, works)
        except StatisticsError:
            return math.inf  # The feature never varies.
        expected = [intercept + slope * x for x in xs]
    weight = fmean(sample.seconds for sample in samples)
    return weight * sum((one - other) ** 2 for one, other in zip(works, expected, strict=True))


def _logs(numbers: Iterable[float]) -> list[float]:
    return [math.log(max(number, _TINY_S)) for number in numbers]
