"""Predicts one quantity, such as the run time of a kind of task, from its earlier values.

Several simple methods predict each value before they are told it. Those with the least error so
far answer, so a feature that says nothing is not used, and nothing has to be tuned for a kind.
"""

import math
from bisect import insort
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from statistics import median
from typing import NamedTuple

from matrix.planning.misses import HUGE, TINY, Misses
from matrix.planning.regression import Features, Linear, PowerLaw, Proportion, middle

RECENT = 5
REPEATS = 3
_NEGLIGIBLE, _CLOSE = 0.01, 0.5
"""Weights, beside the best method's 1."""
_NO_ERROR = 1e-12
_BEYOND_LARGEST = 2
_RENEWALS = 8
"""A mean is worked out anew so many times while the recent values are replaced."""


class Tuning(NamedTuple):
    """`python -m bench.prediction` cross-validates the choice of these."""

    fading: float = 0.95
    """What is left of a method's error after each further value."""
    sharpness: float = 16
    """A method's weight is its error to the power of minus this."""
    has_power: bool = True
    has_alike: bool = True


TUNING = Tuning()


class Prediction(NamedTuple):
    value: float
    upper: float
    method: str
    mean: float
    """Unlike `value`, it can be summed over tasks whose values are skewed."""

    def times(self, factor: float, upper_factor: float) -> "Prediction":
        value, upper, method, mean = self
        return Prediction(value * factor, upper * upper_factor, method, mean * factor)


class _Blend(NamedTuple):
    value: float
    method: str
    """The one that counts most."""
    highest: float
    """Of the methods that count nearly as much."""


class _Value(NamedTuple):
    features: Features
    task: Hashable
    value: float
    weight: float
    rest: float


class Series:
    """Learns one value at a time. A bound costs a pass over the misses, once for each value."""

    def __init__(self, names: Sequence[str], recent: int = RECENT, tuning: Tuning = TUNING) -> None:
        """`names` are the features to try. Any of them may be missing from a task.

        The last `recent` values stand for the present. Errors fade more slowly if they are many.
        """
        self._names, self._recent, self._tuning = names, recent, tuning
        self._fading = tuning.fading ** (RECENT / recent)
        self._values: list[float] = []
        self._sorted: list[float] = []
        self._lately = 0.0
        fits: dict[str, Proportion | Linear | PowerLaw] = {
            f"proportion to {name}": Proportion(name) for name in names
        }
        if names:
            fits[f"a linear fit to {' and '.join(names)}"] = Linear(names)
            if tuning.has_power:
                fits[f"a power of {' and '.join(names)}"] = PowerLaw(names)
        self._fits = list(fits.values())
        self._medians: dict[str, Callable[[Features], float | None]] = {
            "the median": lambda _: middle(self._sorted),
            f"the median of the last {recent}": lambda _: self._lately,
        }
        self._methods = self._medians | {name: fit.at for name, fit in fits.items()}
        self._errors = dict.fromkeys(self._methods, _NO_ERROR)
        self._best_first = list(self._methods)
        self._misses, self._blind_misses = Misses(), Misses()
        """Those of the blend, and those of the median, which needs no feature."""
        self._own = _Repeats("this task's own runs", 1, REPEATS)
        self._alike = _Repeats("the runs with the same features", 2, recent)
        self._latest: deque[_Value] = deque(maxlen=recent)
        self._mean_factors: dict[Misses, float] = {}

    def __len__(self) -> int:
        return len(self._values)

    def predict(self, features: Features, task: Hashable = None) -> Prediction:
        """Needs one earlier value or more. Equal `task`s are one command on the same input."""
        if (value := self._by_own_runs(task)) is not None:
            factor = self._mean_factor(self._own.misses, lambda one: self._own.at(one.task))
            return self._own.around(value, self._misses, factor)
        if (value := self._by_alike_runs(features)) is not None:
            alike = self._alike
            factor = self._mean_factor(alike.misses, lambda one: alike.at(self._key(one.features)))
            return alike.around(value, self._misses, factor)
        value, method, highest = self._blend_at(features)
        misses = self._misses
        upper = max(value * misses.high(value), highest) * misses.margin
        mean = value * self._mean_factor(misses, lambda one: self._blend_at(one.features).value)
        if method != self._best_first[0]:
            # Those misses are mostly of a better method, which cannot answer for this task.
            blind, usual = self._blind_misses, middle(self._sorted)
            upper = max(upper, usual * blind.high(usual) * blind.margin)
            if not any(name in features for name in self._names):
                mean = usual * self._mean_factor(blind, lambda _: usual)
        if method in self._medians:
            # The ratios of a few unlike values would put the bound far beyond them all.
            upper = min(upper, _BEYOND_LARGEST * max(self._sorted[-1], highest))
        return Prediction(value, max(value, _bounded(upper)), method, mean)

    def likely(self, features: Features, task: Hashable = None) -> float:
        """The `value` that `predict` gives, without the cost of its bound and its mean."""
        if (value := self._by_own_runs(task)) is None:
            value = self._by_alike_runs(features)
        return self._blend_at(features).value if value is None else value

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
        key = self._key(features)
        if self._values:
            guess = self._score(features, value)
            self._misses.add(guess + rest, value + rest, weight)
            self._blind_misses.add(middle(self._sorted) + rest, value + rest, weight)
            self._own.score(task, guess, value, weight, rest)
            # A repeat would show only that tasks are like themselves.
            if self._own.at(task) is None:
                self._alike.score(key, guess, value, weight, rest)
        self._own.add(task, value)
        self._alike.add(key, value)
        self._values.append(value)
        self._latest.append(_Value(features, task, value, weight, rest))
        if len(self._values) % math.ceil(self._recent / _RENEWALS) == 0:
            self._mean_factors.clear()
        insort(self._sorted, value)
        self._lately = median(self._values[-self._recent :])
        for fit in self._fits:
            fit.add(features, value)

    def _by_own_runs(self, task: Hashable) -> float | None:
        return self._own.at(task) if self._own.lead >= 0 else None

    def _by_alike_runs(self, features: Features) -> float | None:
        return self._alike.at(self._key(features)) if self._alike.lead > 0 else None

    def _mean_factor(self, misses: Misses, predict: Callable[[_Value], float | None]) -> float:
        if misses not in self._mean_factors:
            recent = [
                (now + one.rest, one.value + one.rest, one.weight)
                for one in self._latest
                if (now := predict(one)) is not None
            ]
            self._mean_factors[misses] = misses.mean_factor(recent)
        return self._mean_factors[misses]

    def _blend_at(self, features: Features) -> _Blend:
        return self._blend(lambda name: self._methods[name](features))

    def _key(self, features: Features) -> Hashable:
        key = tuple(map(features.get, self._names))
        return key if self._tuning.has_alike and key.count(None) < len(key) else None

    def _blend(self, ask: Callable[[str], float | None]) -> _Blend:
        """A weighted geometric mean. It does not leap when one method passes another by chance."""
        methods = iter(self._best_first)
        best, method = next((one, name) for name in methods if (one := ask(name)) is not None)
        best = highest = _bounded(best)
        logs, weights = 0.0, 1.0
        for name in methods:
            weight = (self._errors[method] / self._errors[name]) ** self._tuning.sharpness
            if weight < _NEGLIGIBLE:
                break
            if (guess := ask(name)) is not None:
                logs += weight * math.log(_bounded(guess) / best)
                weights += weight
                highest = max(highest, guess) if weight > _CLOSE else highest
        return _Blend(best * math.exp(logs / weights), method, highest)

    def _score(self, features: Features, value: float) -> float:
        """Returns what was predicted. A method that cannot answer is charged the error of that."""
        guesses = {name: method(features) for name, method in self._methods.items()}
        blended = self._blend(guesses.get).value
        for name, guess in guesses.items():
            error = abs(min(blended if guess is None else guess, HUGE) - value)
            self._errors[name] = self._fading * self._errors[name] + error + _NO_ERROR
        self._best_first = sorted(self._errors, key=self._errors.__getitem__)
        return blended


class _Repeats:
    """The latest values of the tasks that share a key."""

    def __init__(self, method: str, fewest: int, most: int) -> None:
        self._method, self._fewest, self._most = method, fewest, most
        self._values: dict[Hashable, list[float]] = {}
        self._medians: dict[Hashable, float] = {}
        self.at = self._medians.get
        self.misses = Misses()
        self.lead = 0.0
        """How much less error they have had than the blend."""

    def add(self, key: Hashable, value: float) -> None:
        if key is not None:
            values = self._values[key] = [*self._values.get(key, ()), value][-self._most :]
            if len(values) >= self._fewest:
                self._medians[key] = median(values)

    def score(self, key: Hashable, blend: float, value: float, weight: float, rest: float) -> None:
        if (guess := self.at(key)) is not None:
            self.misses.add(guess + rest, value + rest, weight)
            self.lead += abs(blend - value) - abs(guess - value)

    def around(self, value: float, others: Misses, mean_factor: float) -> Prediction:
        """Few repeats need no wide margin if the blend has shown how little noise there is."""
        own, high = self.misses, self.misses.high(value)
        # The noise is in the earlier value as well as in the next.
        shown = max(high, others.high(value) ** math.sqrt(2)) * others.margin
        upper = value * min(high * own.margin, shown)
        return Prediction(value, _bounded(upper), self._method, value * mean_factor)


def _bounded(value: float) -> float:
    return min(max(value, TINY), HUGE)
