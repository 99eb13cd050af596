"""Gives a new job's tasks their features and estimates, a chunk at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.history.features import is_sized_by_history
from matrix.client.history.lookup import HistoryLookup, MeasuredTask
from matrix.client.history.samples import History
from matrix.model.job import Chunk, JobSpec
from matrix.model.pattern import Pattern
from matrix.model.resources import CORES, Amount

SAMPLED_TASKS = 512
"""This many of a job's first tasks are measured, so that history can learn from them."""
SAMPLED_ENTRIES = 16_384
"""The most directory entries read for that: a value may be `/`, and nobody asked for its size."""
ESTIMATED_TASKS = 16_384
"""Unless an option needs more, tasks beyond this many share one estimate and are not buffered."""
_FILL_WITHOUT_HISTORY = "have no history yet, so it goes by the first that end"
_AUTO_WITHOUT_HISTORY = (
    "have no history yet, so it guesses: "
    "first their cores' share of a node, then by the tasks that have ended"
)


class Estimator:
    def __init__(
        self,
        specs: Sequence[JobSpec],
        features: Mapping[str, Pattern],
        history: History | None,
        capacities: Sequence[Amount],
        say: Callable[[str], None],
        *,
        measures_all: bool,
    ) -> None:
        """With `measures_all`, the order rests on the measures, so none of them is cut short."""
        self._specs = specs
        self._has_features = bool(features)
        self._largest = sorted(capacities, key=lambda capacity: -capacity[CORES])[:1]
        self._say = say
        self._is_moldable = any(spec.demand.max_cpus for spec in specs)
        self._is_sized = any(map(is_sized_by_history, specs))
        self.lookup = HistoryLookup(
            specs,
            features,
            history,
            is_thorough=measures_all or self._is_sized,
            entries=math.inf if measures_all else SAMPLED_ENTRIES,
        )
        self._said: set[str] = set()

    def stream(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Adds features and estimates. Tasks are many or rigid, so each gets its fewest cores."""
        lookup, seen = self.lookup, 0
        sampled = ESTIMATED_TASKS if self._is_sized else SAMPLED_TASKS
        for chunk in chunks:
            size = len(chunk)
            count = size if self._has_features else max(0, sampled - seen)
            measured = lookup.measure(chunk, count)
            if lookup.can_predict and seen < ESTIMATED_TASKS and len(measured) < size:
                measured = lookup.measure(chunk, size)
            seen += size
            chunk = with_features(chunk, measured)
            self.say_if_unknown(chunk, measured)
            if len(measured) < size:
                measured = [lookup.typical(chunk)]
            if any(task.predictor for task in measured) or self._is_moldable:
                if chunk.spec_ids and len(measured) < size:
                    measured *= size  # Their widths may differ.
                widths = (self.widths(*pair)[0] for pair in self.with_specs(chunk, measured))
                chunk = self.with_estimates(chunk, measured, widths)
            yield chunk

    def widths(self, spec: JobSpec, task: MeasuredTask) -> tuple[int, int]:
        """The fewest cores and the most, of all its ranks. A rigid task has one possible width."""
        demand, ranks = spec.demand, spec.demand.ranks or 1
        if not demand.max_cpus:
            return demand.cpus * ranks, demand.cpus * ranks
        from matrix.planning.widths import width_range

        memory = task.footprint()
        least, most = width_range(demand, memory.planned if memory else None, self._largest)
        return least * ranks, most * ranks

    def with_specs(
        self, chunk: Chunk, measured: list[MeasuredTask]
    ) -> Iterator[tuple[JobSpec, MeasuredTask]]:
        specs = self._specs
        return ((specs[chunk.spec_id_at(at)], one) for at, one in enumerate(measured))

    def with_estimates(
        self, chunk: Chunk, measured: list[MeasuredTask], widths: Iterable[int]
    ) -> Chunk:
        estimates = []
        for offset, (task, cpus) in enumerate(zip(measured, widths, strict=True)):
            ranks = self._specs[chunk.spec_id_at(offset)].demand.ranks or 1
            estimates.append(task.estimate(cpus // ranks, ranks))
        return replace(chunk, estimates=estimates)

    def say_if_unknown(self, chunk: Chunk, measured: list[MeasuredTask]) -> None:
        """Says once for each option that it has to do without history."""
        if not self._is_sized:
            return
        which = "some of these tasks" if self.lookup.can_predict else "these tasks"
        for spec, task in self.with_specs(chunk, measured):
            if task.predictor is None:
                if spec.fill_until is not None:
                    self._say_once("--fill", f"{which} {_FILL_WITHOUT_HISTORY}")
                if spec.demand.is_memory_auto:
                    self._say_once("--mem auto", f"{which} {_AUTO_WITHOUT_HISTORY}")

    def _say_once(self, option: str, text: str) -> None:
        if option not in self._said:
            self._said.add(option)
            self._say(f"{option}: {text}")


def with_features(chunk: Chunk, measured: list[MeasuredTask]) -> Chunk:
    features = {offset: one.features for offset, one in enumerate(measured) if one.features}
    return replace(chunk, features=msgpack.encode(features)) if features else chunk
