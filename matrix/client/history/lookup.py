"""Measures the tasks of a new job, and finds what history says of each."""

import os
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from matrix.client.history.features import KindNamer
from matrix.client.history.samples import KINDS_PER_JOB, History, KindHistory
from matrix.formats.sizes import InputSizes
from matrix.model.errors import InputError
from matrix.model.estimate import Estimate
from matrix.model.job import Chunk, JobSpec
from matrix.model.pattern import Pattern
from matrix.planning.sample import SIZE, Sample

if TYPE_CHECKING:
    from matrix.planning.memory import Footprint
    from matrix.planning.prediction import Predictor

SLOW_S = 1.0
"""If no run of a kind took this long, estimates would cost more than they could save."""
MAX_FEATURE = 1e18
_MAX_SIZELESS = 16
"""A lookup that is not thorough stops looking for files after so many tasks in a row name none."""


class MeasuredTask(NamedTuple):
    """One task's features, with the predictor of its kind if history has one."""

    predictor: "Predictor | None"
    features: dict[str, float]
    likeness: int | None = None

    def estimate(self, cpus: int, ranks: int = 1) -> Estimate:
        if self.predictor is None:
            return Estimate(cpus)
        return self.predictor.estimate(self.features, self.likeness, cpus, ranks)

    def work_s(self) -> float:
        """Its run time on one core, or 0 if that is unknown."""
        return self.predictor.seconds(self.features, self.likeness).value if self.predictor else 0

    def footprint(self) -> "Footprint | None":
        return self.predictor.footprint(self.features, self.likeness) if self.predictor else None


class HistoryLookup:
    def __init__(
        self,
        specs: Sequence[JobSpec],
        features: Mapping[str, Pattern],
        history: History | None,
        *,
        is_thorough: bool,
        entries: float,
    ) -> None:
        """A thorough lookup measures every task's files, and predicts for quick kinds too.

        To measure directories, a lookup reads at most `entries` directory entries in all.
        """
        self._namers = [KindNamer(spec) for spec in specs]
        self._features = features
        self._history = history
        self._is_thorough = is_thorough
        self._sizes = InputSizes(entries)
        self._sizeless = 0
        self.predictors: dict[bytes, Predictor | None] = {}
        """By kind, for the kinds met so far. None: its history is empty, or not worth using."""

    @property
    def can_predict(self) -> bool:
        return any(self.predictors.values())

    def measure(self, chunk: Chunk, count: int) -> list[MeasuredTask]:
        """Measure the chunk's first `count` tasks."""
        tasks = []
        for offset, task in enumerate(islice(chunk.tasks(), count)):
            namer = self._namers[chunk.spec_id_at(offset)]
            features = self._given(*task)
            if self._is_thorough or chunk.names or self._sizeless < _MAX_SIZELESS:
                size = self._sizes.size(namer.spec, *task)
                self._sizeless = self._sizeless + 1 if size is None else 0
                if size is not None:
                    features[SIZE] = float(size)
            predictor = self._predictor(namer.of(*task))
            likeness = namer.likeness(*task, features) if predictor else None
            tasks.append(MeasuredTask(predictor, features, likeness))
        return tasks

    def typical(self, chunk: Chunk) -> MeasuredTask:
        """What can be said of all the chunk's tasks without measuring any."""
        kinds = {self._namers[one].common for one in chunk.spec_ids or [chunk.spec_id]}
        kind = kinds.pop() if len(kinds) == 1 else None
        return MeasuredTask(self._predictor(kind) if kind else None, {})

    def _given(self, index: int, values: list[bytes]) -> dict[str, float]:
        features = {}
        for name, pattern in self._features.items():
            if text := os.fsdecode(pattern.fill(index, values)).strip():
                features[name] = _number(text, f"task {index}: --feature {name}")
        return features

    def _predictor(self, kind: bytes) -> "Predictor | None":
        if kind not in self.predictors and self._history and len(self.predictors) < KINDS_PER_JOB:
            earlier = self._history.recall(kind)
            is_wanted = is_slow(earlier.samples) or (earlier.samples and self._is_thorough)
            self.predictors[kind] = predictor_of(earlier, [*self._features]) if is_wanted else None
        return self.predictors.get(kind)


def is_slow(samples: Sequence[Sample]) -> bool:
    return any(sample.seconds >= SLOW_S for sample in samples)


def predictor_of(earlier: KindHistory, names: Sequence[str]) -> "Predictor":
    """A predictor that tries the size and the features in `names`, where the samples have them."""
    from matrix.planning.prediction import Predictor

    known = {name for sample in earlier.samples for name in sample.features}
    usable = sorted(known & {SIZE, *names})
    # A job's samples are in no order, so no fewer than all of the last job's are recent.
    recent = earlier.counts[-1] if earlier.counts else 0
    return Predictor(earlier.samples, usable, earlier.hosts, earlier.cpu_models, recent)


def _number(text: str, what: str) -> float:
    try:
        if abs(number := float(text)) <= MAX_FEATURE:
            return number
    except ValueError:
        pass
    raise InputError(f"{what} is {text[:60]!r}, not a number such as 1500 or 2.5. It may be blank.")
