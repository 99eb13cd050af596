"""Fits of a value to features. The classes learn one value at a time."""

import math
from bisect import insort
from collections.abc import Iterable, Mapping, Sequence
from operator import mul, sub

Features = Mapping[str, float]

STIFFNESS = 0.1
"""The variation in a feature's logarithm at which the runs count as much as the assumed power."""
_SWEEPS = 20
_TINY = 1e-3
_MAX_LOG = 50
_ROUNDING, _UNDERFLOW = 1e-18, 1e-200


def fitted(
    columns: Sequence[Sequence[float]], values: Sequence[float], weights: Sequence[float]
) -> list[float]:
    """The values by the best linear fit to the columns. A column that adds nothing is left out."""
    fit = [0.0] * len(values)
    basis: list[tuple[Sequence[float], list[float]]] = []
    for column in ([1.0] * len(values), *columns):
        rest = column
        for axis, dual in basis:
            along = sum(map(mul, rest, dual))
            rest = [x - along * y for x, y in zip(rest, axis, strict=True)]
        weighted = list(map(mul, rest, weights))
        norm = sum(map(mul, rest, weighted))
        if norm > _ROUNDING * sum(map(mul, column, map(mul, column, weights))) + _UNDERFLOW:
            basis.append((rest, dual := [one / norm for one in weighted]))
            along = sum(map(mul, values, dual))
            fit = [x + along * y for x, y in zip(fit, rest, strict=True)]
    return fit


def middle(ascending: Sequence[float]) -> float:
    return (ascending[len(ascending) // 2] + ascending[(len(ascending) - 1) // 2]) / 2


class Proportion:
    """The median cost of a unit of one feature."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._rates: list[float] = []

    def add(self, features: Features, value: float) -> None:
        if (x := features.get(self._name, 0)) > 0:
            insort(self._rates, value / x)

    def at(self, features: Features) -> float | None:
        x = features.get(self._name, 0)
        return x * middle(self._rates) if self._rates and x > 0 else None


class Linear:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._plane = _Plane(len(names))
        self._least = math.inf

    def add(self, features: Features, value: float) -> None:
        if point := self._point(features):
            self._plane.add(point, value)
            self._least = min(self._least, value)

    def at(self, features: Features) -> float | None:
        if (point := self._point(features)) and self._plane.reaches(point):
            return max(self._plane.at(point), self._least / 2)
        return None

    def _point(self, features: Features) -> list[float] | None:
        point = [features[name] for name in self._names if name in features]
        return point if len(point) == len(self._names) else None


class PowerLaw:
    """A product of powers of the features. It assumes proportion until the runs say otherwise."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._plane = _Plane(len(names), STIFFNESS)

    def add(self, features: Features, value: float) -> None:
        if point := self._point(features):
            self._plane.add(point, math.log(max(value, _TINY)))

    def at(self, features: Features) -> float | None:
        if (point := self._point(features)) and self._plane.count:
            return math.exp(min(self._plane.at(point), _MAX_LOG))
        return None

    def _point(self, features: Features) -> list[float] | None:
        point = [math.log(features[name]) for name in self._names if features.get(name, 0) > 0]
        return point if len(point) == len(self._names) else None


class _Plane:
    """Keeps the sums of products about the means. The value is the last coordinate."""

    def __init__(self, dimensions: int, stiffness: float = 0) -> None:
        """Stiffness pulls the slopes towards equal shares of 1."""
        self.count = 0
        self._means = [0.0] * (dimensions + 1)
        self._moments = [[0.0] * (dimensions + 1) for _ in self._means]
        self._slopes = [0.0] * dimensions
        self._inverses, self._unexplained = [0.0] * dimensions, 0.0
        for at, row in enumerate(self._moments[:-1]):
            row[at], row[-1] = stiffness, stiffness / dimensions

    def add(self, point: Sequence[float], value: float) -> None:
        offsets = self._offsets([*point, value])
        self.count += 1
        weight = 1 - 1 / self.count
        self._means = [mean + d / self.count for mean, d in zip(self._means, offsets, strict=True)]
        for row, offset in zip(self._moments, offsets, strict=True):
            row[:] = [m + weight * offset * d for m, d in zip(row, offsets, strict=True)]
        # Solve for one slope at a time, which unlike elimination copes with correlated features.
        for _ in range(_SWEEPS if len(point) > 1 else 1):
            for at, row in enumerate(self._moments[:-1]):
                if row[at]:
                    self._slopes[at] += (row[-1] - self._rise(row)) / row[at]
        *rows, last = self._moments
        self._inverses = [1 / row[at] if row[at] else 0 for at, row in enumerate(rows)]
        self._unexplained = last[-1] - self._rise(last)

    def at(self, point: Sequence[float]) -> float:
        return self._means[-1] + self._rise(map(sub, point, self._means))

    def reaches(self, point: Sequence[float]) -> bool:
        """Whether the fit is more certain there than the values' whole spread."""
        last = self._moments[-1]
        offsets = self._offsets(point)
        leverage = sum(map(mul, offsets, map(mul, offsets, self._inverses)))
        return self.count > len(last) and leverage * self._unexplained <= last[-1]

    def _offsets(self, point: Sequence[float]) -> list[float]:
        return list(map(sub, point, self._means))

    def _rise(self, offsets: Iterable[float]) -> float:
        return float(sum(map(mul, self._slopes, offsets)))
