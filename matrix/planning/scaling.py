"""How run time and memory depend on a task's width, from runs at different widths.

Tasks differ for other reasons too, and large ones tend to run wide. So runs are compared only with
those of the same task or, failing that, through their features.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from operator import mul, sub
from statistics import geometric_mean, median
from typing import NamedTuple

from matrix.model.estimate import amdahl, worst_time
from matrix.planning.regression import Features, fitted

_SERIAL_SHARES = (*(at / 100 for at in range(30)), *(at / 40 for at in range(12, 41)))
_STEPS = 1000
_SIGMAS_TO_BELIEVE, _SIGMAS_OF_ERROR = 4, 2
_ASSUMED_NOISE = 0.02
"""It counts as one more run, so that a perfect fit to a few runs is not taken for certainty."""
_DELAYED, _MOST_FITS = 6, 3
"""A run was delayed if its error is so many times the median error. Each fit may show up more."""
_TINY = 1e-3

_Weighted = tuple[float, float]


class Observation(NamedTuple):
    """One run's time or memory."""

    value: float
    cpus: int
    features: Features
    task: Hashable
    group: str = ""
    """Runs of different groups, such as CPU models, are not compared."""
    weight: float = 1


_Levelling = Callable[[Observation, int], _Weighted]


class Curve(NamedTuple):
    """Amdahl's law: a share of the work gains nothing from more cores."""

    serial: float = 0.1
    is_measured: bool = False

    def time(self, cpus: float) -> float:
        """Returns the run time on `cpus` cores, as a fraction of the time on one."""
        return amdahl(self.serial, cpus)


class Speedup(NamedTuple):
    """A curve, and how far it can be trusted."""

    curve: Curve
    error: float
    """How far the serial share may be out."""
    seen_cpus: float
    """The width at which that matters least."""
    seen_time: float
    """The most time there, as a fraction of the time on one core."""

    def worst(self, cpus: int) -> float:
        """As `Curve.time`, by the worst curve that the runs allow."""
        serial, error = self.curve.serial, self.error
        return self.seen_time * worst_time(serial - error, serial + error, self.seen_cpus, cpus)


class Growth(NamedTuple):
    """What each core adds to a task's memory: so many bytes, and a share of its base.

    The base is its memory at the narrowest width that was seen.
    """

    core_bytes: float = 0
    share: float = 0

    def per_core(self, base: float) -> float:
        return self.core_bytes + self.share * base

    def base(self, memory: float, more_cores: int) -> float:
        return max((memory - self.core_bytes * more_cores) / (1 + self.share * more_cores), _TINY)


def fit_speedup(runs: Sequence[Observation], names: Sequence[str]) -> Speedup:
    """The curve under which the runs agree best about the time on one core.

    It is the default curve if the best one's lead could be noise, as when width follows size.
    """
    widths = [run.cpus for run in runs]
    if min(widths) < max(widths):
        shares = _SERIAL_SHARES
        fit = _fit_serial_share(runs, names)
        if fit.is_telling:
            # A gain that could be none is not worth any cores.
            serial = 1 if shares[fit.most] == 1 else shares[fit.best]
            curve, seen = Curve(serial, True), round(geometric_mean(widths), 2)
            error = max(shares[fit.most] - curve.serial, curve.serial - shares[fit.least])
            return Speedup(curve, round(error, 3), seen, curve.time(seen))
    # More cores may not help at all, and fewer may cost in full.
    longest, dearest = Curve().time(min(widths)), max(widths) * Curve().time(max(widths))
    return Speedup(Curve(), 1, dearest / longest, longest)


def _fit_serial_share(runs: Sequence[Observation], names: Sequence[str]) -> "_Fit":
    """Leaves out short runs that took far too long, as one such run can outweigh all the rest."""

    def levelled(run: Observation, step: int) -> _Weighted:
        return run.value / amdahl(_SERIAL_SHARES[step], run.cpus), run.weight

    short_s = median(run.value for run in runs)
    for _ in range(_MOST_FITS):
        comparison = _Comparison(runs, names)
        fit = comparison.search(len(_SERIAL_SHARES), levelled)
        errors = comparison.errors(fit.best, levelled)
        usual = median(abs(error) for _, error in errors) if errors else 0
        limit = _DELAYED * max(usual, _ASSUMED_NOISE)
        kept = [run for run, error in errors if error <= limit or run.value >= short_s]
        if len(kept) == len(errors):
            break
        runs = kept
    return fit


def fit_growth(runs: Sequence[Observation], names: Sequence[str]) -> tuple[Growth, Growth] | None:
    """The likeliest growth of memory, and the most that the runs allow. None if they do not say."""
    narrowest = min(run.cpus for run in runs)
    if narrowest == max(run.cpus for run in runs):
        return None
    comparison, most_bytes = _Comparison(runs, names), min(run.value / run.cpus for run in runs)

    def search(growth: Callable[[int], Growth]) -> "_Fit":
        def levelled(run: Observation, step: int) -> _Weighted:
            law, more_cores = growth(step), run.cpus - narrowest
            # An error counts as a share of the whole, of which the base may be a small part.
            weight = (1 - law.core_bytes * more_cores / run.value) ** 2
            return law.base(run.value, more_cores), weight

        return comparison.search(_STEPS + 1, levelled)

    def by_share(step: int) -> Growth:
        return Growth(share=step / _STEPS / narrowest)

    def by_bytes(step: int) -> Growth:
        return Growth(core_bytes=step / _STEPS * most_bytes)

    shared, fixed = search(by_share), search(by_bytes)
    # If the smallest task is all that limits the bytes, they say nothing of large tasks.
    if fixed.scatter < shared.scatter and fixed.most < _STEPS:
        return by_bytes(fixed.best), by_bytes(fixed.most)
    return (by_share(shared.best), by_share(shared.most)) if shared.is_telling else None


class _Fit(NamedTuple):
    """The result of a search among numbered laws."""

    best: int
    least: int
    most: int
    """Laws from `least` to `most` fit the runs about as well as the best."""
    scatter: float
    is_telling: bool
    """The runs rule out the first law or the last."""


class _Comparison:
    """Sets of runs that should agree, once width is accounted for."""

    def __init__(self, runs: Sequence[Observation], names: Sequence[str]) -> None:
        repeated = [run for run in runs if run.task is not None]
        self._sets = _sets_by(repeated, lambda run: (run.task, run.group))
        self._names: list[str] = []
        if are_repeats := bool(self._sets):
            self._spare = sum(len(some) - 1 for some in self._sets) - 1
        else:
            self._sets = _sets_by(runs, lambda run: run.group)
            usable = [one for one in names if all(run.features.get(one, 0) > 0 for run in runs)]
            self._names = usable[: max(0, min(map(len, self._sets), default=0) - 3)]
            self._spare = sum(len(some) - 1 - len(self._names) for some in self._sets) - 1
        self._can_tell = are_repeats or self._spare > 0

    def search(self, laws: int, levelled: _Levelling) -> _Fit:
        """`levelled` gives a run's value at a common width and its weight, by that number's law."""

        @cache
        def scatter(law: int) -> float:
            return sum(self._errors(some, law, levelled)[0] for some in self._sets)

        last = laws - 1
        best = bisect_left(range(last), True, key=lambda law: scatter(law + 1) >= scatter(law))
        noise = (scatter(best) + _ASSUMED_NOISE**2) / (max(0, self._spare) + 1)
        # Few runs say little about the noise itself, as in Student's t.
        limit = scatter(best) + _SIGMAS_OF_ERROR**2 * noise * (1 + 4 / max(1, self._spare))
        least = bisect_left(range(best), True, key=lambda law: scatter(law) <= limit)
        most = bisect_left(range(laws), True, best, key=lambda law: scatter(law) > limit) - 1
        lead = max(scatter(0), scatter(last)) - scatter(best)
        is_telling = self._can_tell and lead > _SIGMAS_TO_BELIEVE**2 * noise
        return _Fit(best, least, most if self._can_tell else last, scatter(best), is_telling)

    def errors(self, law: int, levelled: _Levelling) -> list[tuple[Observation, float]]:
        """How far each run that is compared lies above the others."""
        return [
            pair
            for some in self._sets
            for pair in zip(some, self._errors(some, law, levelled)[1], strict=True)
        ]

    def _errors(
        self, runs: list[Observation], law: int, levelled: _Levelling
    ) -> tuple[float, list[float]]:
        """The scatter and errors of the values' logarithms, about a power law or a linear fit."""
        weighted = [levelled(run, law) for run in runs]
        values = [max(value, _TINY) for value, _ in weighted]
        logs, weights = list(map(math.log, values)), [weight for _, weight in weighted]
        columns = [[run.features[name] for run in runs] for name in self._names]
        fits = [fitted([list(map(math.log, column)) for column in columns], logs, weights)]
        if columns:
            relative = [weight / value**2 for weight, value in zip(weights, values, strict=True)]
            fits.append([math.log(max(one, _TINY)) for one in fitted(columns, values, relative)])
        errors = (list(map(sub, logs, fit)) for fit in fits)
        return min((sum(map(mul, weights, map(mul, some, some))), some) for some in errors)


def _sets_by(
    runs: Sequence[Observation], key: Callable[[Observation], Hashable]
) -> list[list[Observation]]:
    """Only a set with several widths says anything."""
    sets: dict[Hashable, list[Observation]] = {}
    for run in runs:
        sets.setdefault(key(run), []).append(run)
    return [some for some in sets.values() if len({run.cpus for run in some}) > 1]
