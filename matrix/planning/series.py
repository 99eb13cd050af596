"""Predicts one quantity, such as the run time of a kind of task, from its earlier values.

Several simple methods predict each value before they are told it. The one with the least error so
far answers, so a feature that says nothing is never used, and nothing has to be tuned for a kind.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

from matrix.planning.regression import Features, Linear, PowerLaw

RECENT = 5
NEIGHBOURS = 3
REPEATS = 3
FADING = 0.95
"""What is left of a method's error after each further value."""
CONFIDENCE = 0.95
"""The share of values that should stay within their upper bound."""
MARGIN = 1.1
_TINY, _HUGE = 1e-3, 1e18


class Prediction(NamedTuple):
    value: float
    upper: float
    method: str
    mean: float
    """Unlike `value`, it can be summed over tasks whose values are skewed."""

    def times(self, factor: float, upper_factor: float) -> "Prediction":
        value, upper, method, mean = self
        return Prediction(value * factor, upper * upper_factor, method, mean * factor)


class Series:
    """Adding a value and predicting one each take a few searches of sorted lists."""

    def __init__(self, names: Sequence[str]) -> None:
        """`names` are the features to try. Any of them may be missing from a task."""
        self._values: list[float] = []
        self._sorted: list[float] = []
        self._total = self._weight = 0.0
        self._axes = {name: _Axis() for name in names}
        self._fits = Linear(names), PowerLaw(names)
        self._methods: dict[str, Callable[[Features], float | None]] = {
            "the median": lambda _: _middle(self._sorted),
            f"the median of the last {RECENT}": lambda _: median(self._values[-RECENT:]),
        }
        for name, axis in self._axes.items():
            self._methods[f"proportion to {name}"] = partial(_along, name, axis.proportional)
            self._methods[f"the runs nearest in {name}"] = partial(_along, name, axis.nearest)
        if names:
            self._methods[f"a linear fit to {' and '.join(names)}"] = self._fits[0].at
            self._methods[f"a power of {' and '.join(names)}"] = self._fits[1].at
        self._errors = dict.fromkeys(self._methods, 0.0)
        self._best_first = list(self._methods)
        self._misses = _Misses()
        self._repeats: dict[Hashable, list[float]] = {}
        self._repeat_misses = _Misses()
        self._repeat_lead = 0.0
        """How much less error a task's own earlier values have had than the best method."""

    def __len__(self) -> int:
        return len(self._values)

    def predict(self, features: Features, task: Hashable = None) -> Prediction:
        """Needs one earlier value or more. Equal `task`s are one command on the same input."""
        if task in self._repeats and self._repeat_lead >= 0:
            value = median(self._repeats[task])
            return self._repeat_misses.around(value, "this task's own runs")
        value, method = next(
            (guess, name)
            for name in self._best_first
            if (guess := self._ask(name, features)) is not None
        )
        found = self._misses.around(value, method)
        if method == self._best_first[0]:
            return found
        # The misses are mostly those of a better method.
        upper = max(found.upper, MARGIN * _high(self._sorted))
        return Prediction(value, upper, method, self._total / self._weight)

    def add(
        self,
        features: Features,
        value: float,
        task: Hashable = None,
        weight: float = 1,
        rest: float = 0,
    ) -> None:
        """`weight` is how many values this one stands for.

        `rest` is a known part that was taken out of the value. A miss counts against the whole.
        """
        if self._values:
            self._score(features, value, task, weight, rest)
        self._total += weight * value
        self._weight += weight
        self._values.append(value)
        insort(self._sorted, value)
        for name, axis in self._axes.items():
            if name in features:
                axis.add(features[name], value)
        for fit in self._fits:
            fit.add(features, value)
        if task is not None:
            self._repeats[task] = [*self._repeats.get(task, ()), value][-REPEATS:]

    def _ask(self, method: str, features: Features) -> float | None:
        found = self._methods[method](features)
        return None if found is None else min(found, _HUGE)

    def _score(
        self, features: Features, value: float, task: Hashable, weight: float, rest: float
    ) -> None:
        guesses = {name: self._ask(name, features) for name in self._best_first}
        best = next(guess for guess in guesses.values() if guess is not None)
        for name, guess in guesses.items():
            error = abs((_middle(self._sorted) if guess is None else guess) - value)
            self._errors[name] = FADING * self._errors[name] + error
        self._misses.add(best + rest, value + rest, weight)
        if task in self._repeats:
            own = median(self._repeats[task])
            self._repeat_misses.add(own + rest, value + rest, weight)
            self._repeat_lead += abs(best - value) - abs(own - value)
        self._best_first = sorted(self._errors, key=self._errors.__getitem__)


class _Misses:
    """The errors so far: each value as a multiple of what was predicted for it."""

    def __init__(self) -> None:
        self._ratios: list[float] = []
        self._predicted = self._actual = _TINY

    def add(self, predicted: float, value: float, weight: float) -> None:
        self._predicted += weight * predicted
        self._actual += weight * value
        insort(self._ratios, max(value, _TINY) / max(predicted, _TINY))

    def around(self, predicted: float, method: str) -> Prediction:
        """The bound's margin is wider while there are few ratios."""
        ratio = max(1.0, _high(self._ratios)) if self._ratios else 1.0
        margin = max(MARGIN, 1 + 1 / (len(self._ratios) + 1))
        upper = min(max(predicted, _TINY) * ratio * margin, _HUGE)
        return Prediction(predicted, upper, method, predicted * self._actual / self._predicted)


class _Axis:
    """The values, sorted by one feature, x."""

    def __init__(self) -> None:
        self._xs: list[float] = []
        self._values: list[float] = []
        self._rates: list[float] = []

    def add(self, x: float, value: float) -> None:
        at = bisect_right(self._xs, x)
        self._xs.insert(at, x)
        self._values.insert(at, value)
        if x > 0:
            insort(self._rates, value / x)

    def proportional(self, x: float) -> float | None:
        return x * _middle(self._rates) if self._rates and x > 0 else None

    def nearest(self, x: float) -> float | None:
        """Returns the median of the values nearest to x. Of those at x itself, the latest count.

        Beyond the largest x so far, the result grows in proportion.
        """
        xs = self._xs
        if not xs:
            return None
        at = bisect_right(xs, x)
        around = range(max(0, at - NEIGHBOURS), min(len(xs), at + NEIGHBOURS))
        near = sorted(around, key=lambda one: abs(xs[one] - x))[:NEIGHBOURS]
        if (first := bisect_left(xs, x)) < at:
            near = [one for one in near if one >= first]
        growth = x / xs[-1] if 0 < xs[-1] < x else 1.0
        return growth * median(self._values[one] for one in near)


def _along(name: str, method: Callable[[float], float | None], features: Features) -> float | None:
    return method(features[name]) if name in features else None


def _middle(ascending: Sequence[float]) -> float:
    return (ascending[len(ascending) // 2] + ascending[(len(ascending) - 1) // 2]) / 2


def _high(ascending: Sequence[float]) -> float:
    return ascending[min(len(ascending), math.ceil(CONFIDENCE * (len(ascending) + 1))) - 1]
