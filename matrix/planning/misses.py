"""How far predictions have fallen short, and so what bound the next one needs."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from heapq import nlargest
from statistics import NormalDist

CONFIDENCE = 0.95
"""The share of values that should be within their bound, even without its margin."""
MARGIN = 1.05
TINY, HUGE = 1e-3, 1e18
COMPARABLE = 0.25
"""A run that is shorter than this share of a task tells of a delay, and not of that task's pace."""
_FEWEST_COMPARED = 12
"""So many of the largest runs count, comparable or not."""
_WARM_UP = 0.25
"""The first predictions were made from too little to say how good the next will be."""
_MAX_STRETCH = 2.0
_ENOUGH_FOR_MEAN = 30
_sigmas = NormalDist().inv_cdf


def least_comparable(predicted: float) -> float:
    """It is rounded down to a power of two, so that tasks can share what follows from it."""
    return COMPARABLE * 2.0 ** math.floor(math.log2(max(predicted, TINY)))


class Misses:
    """Each value as a multiple of what was predicted for it."""

    def __init__(self) -> None:
        self._count = 0
        self._kept: deque[tuple[float, float, float]] = deque()
        self._ratios: list[tuple[float, float, float]] = []
        """Ascending, with their weights and predictions."""
        self._predicted = self._actual = 0.0
        self._highs: dict[float, float] = {}
        """By the least comparable prediction."""

    def add(self, predicted: float, value: float, weight: float) -> None:
        predicted, value = max(predicted, TINY), max(value, TINY)
        self._kept.append((predicted, value, weight))
        insort(self._ratios, (value / predicted, weight, predicted))
        self._sum(predicted, value, weight)
        self._count += 1
        if self._count - len(self._kept) + 1 <= _WARM_UP * self._count:
            predicted, value, weight = self._kept.popleft()
            del self._ratios[bisect_left(self._ratios, (value / predicted, weight, predicted))]
            self._sum(predicted, value, -weight)
        self._highs.clear()

    def high(self, predicted: float) -> float:
        """The ratio to this prediction that the next value should not pass."""
        if not self._ratios:
            return 1.0
        if (least := least_comparable(predicted)) not in self._highs:
            largest = nlargest(_FEWEST_COMPARED, (one for _, _, one in self._ratios))
            floor = min(least, largest[-1])
            compared = [(ratio, weight) for ratio, weight, one in self._ratios if one >= floor]
            self._highs[least] = _quantile(compared)
        return self._highs[least]

    @property
    def margin(self) -> float:
        """It is wider while there are few ratios."""
        return max(MARGIN, 1 + 1 / (self._count + 1))

    def mean_factor(self, recent: Sequence[tuple[float, float, float]]) -> float:
        """`recent` has each of the latest values' present prediction, the value, and its weight.

        Misses from a change of speed must not count again once the prediction has caught up. So
        the latest values decide if they are enough, and otherwise bound what the misses say.
        """
        if len(recent) >= _ENOUGH_FOR_MEAN:
            actual = sum(weight * value for _, value, weight in recent)
            return max(actual, TINY) / max(sum(weight * now for now, _, weight in recent), TINY)
        factor = max(self._actual, TINY) / max(self._predicted, TINY)
        ratios = [max(value, TINY) / max(now, TINY) for now, value, _ in recent] or [factor]
        return min(max(factor, min(1, *ratios)), max(1, *ratios))

    def _sum(self, predicted: float, value: float, weight: float) -> None:
        self._predicted += weight * predicted
        self._actual += weight * value


def _quantile(ratios: Sequence[tuple[float, float]]) -> float:
    """`ratios` are ascending, with their weights."""
    count = len(ratios)
    # The next value counts as one more, which may be the highest.
    above = ((1 - CONFIDENCE) * (count + 1) - 1) * sum(weight for _, weight in ratios) / count
    if above < 0:
        # The highest of so few is a lower quantile. It is stretched as a log-normal's would be.
        reached = max(_sigmas(count / (count + 1)), TINY)
        return float(max(1, ratios[-1][0]) ** min(_sigmas(CONFIDENCE) / reached, _MAX_STRETCH))
    for ratio, weight in reversed(ratios):
        if (above := above - weight) < 0:
            return max(1, ratio)
    raise AssertionError
