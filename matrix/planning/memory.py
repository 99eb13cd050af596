"""A task's memory, as a base that depends on its features, and a part for each further core."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from matrix.planning.regression import Features
from matrix.planning.scaling import Growth, Observation, fit_growth
from matrix.planning.series import Prediction, Series


class Footprint(NamedTuple):
    """One task's memory at any width."""

    base: Prediction
    """On `narrowest` cores. Fewer may save none."""
    narrowest: int
    core_bytes: float
    upper_core_bytes: int
    is_measured: bool
    """Until runs at several widths have shown the growth, the bound grows as the cores do."""

    def value(self, cpus: int) -> float:
        return self.base.value + self.core_bytes * max(0, cpus - self.narrowest)

    def upper(self, cpus: int) -> int:
        return math.ceil(self.base.upper) + self.upper_core_bytes * max(0, cpus - self.narrowest)

    def planned(self, cpus: int) -> int:
        """What a width is chosen by. A growth that is only feared would rule out every width."""
        return self.upper(cpus if self.is_measured else self.narrowest)


class MemoryModel:
    def __init__(self, runs: Sequence[Observation], names: Sequence[str], bases: Series) -> None:
        """`runs` has at least one run, oldest first. `bases` is a new series, for it to fill."""
        self._narrowest = min(run.cpus for run in runs)
        found = fit_growth(runs, names)
        self._is_measured = found is not None
        self._likely, self._most = found or (Growth(), Growth(share=1 / self._narrowest))
        self._bases = bases
        for run in runs:
            self.add(run)

    def add(self, run: Observation) -> None:
        """Learns from one more run, but keeps the growth."""
        more_cores = max(0, run.cpus - self._narrowest)
        base, rest = self._likely.base(run.value, more_cores), self._likely.core_bytes * more_cores
        self._bases.add(run.features, base, run.task, run.weight, rest)

    def predict(self, features: Features, task: Hashable = None, scale: float = 1) -> Footprint:
        base = self._bases.predict(features, task).times(scale, scale)
        # The margin is that of whole runs, so the part for each core gets it too.
        margin = base.upper / max(base.value, 1)
        return Footprint(
            base,
            self._narrowest,
            self._likely.per_core(base.value / scale) * scale,
            math.ceil(self._most.per_core(base.value / scale) * scale * margin),
            self._is_measured,
        )
