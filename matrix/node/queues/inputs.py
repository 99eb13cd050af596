"""The inputs of the chunks from which a run queue is about to start tasks."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from matrix.model.estimate import Estimate
from matrix.model.job import Chunk
from matrix.model.records import TaskRange

CHUNKS_KEPT = 8
CHUNKS_KEPT_IN_ORDER = 128
"""Tasks that have a start order come from all of the job's chunks at once."""


class Inputs(NamedTuple):
    chunk: Chunk
    indexes: list[int]
    dependants: dict[int, int]
    """By offset: how many pipelined dependants a call has, if it has any."""
    crossings: list[int]
    """By offset: about how many values must move if a thief takes the chunk from here on.

    It is empty if nothing is pipelined.
    """


class InputCache:
    def __init__(self) -> None:
        self._inputs: dict[int, Inputs] = {}
        self._requested: set[int] = set()
        self._estimates: dict[int, Sequence[Estimate | None] | None] = {}
        self.get = self._inputs.get
        self.has_graph = False
        """Some chunk has had pipelined calls."""

    def __len__(self) -> int:
        return len(self._inputs)

    def begin_request(self, number: int) -> bool:
        """False if this chunk has already been requested."""
        is_new = number not in self._requested
        self._requested.add(number)
        return is_new

    def end_request(self, number: int) -> None:
        self._requested.remove(number)

    def put(self, number: int, chunk: Chunk, upcoming: Iterable[TaskRange]) -> None:
        """When full, it drops the oldest chunk that the next two ranges do not need."""
        if len(self._inputs) >= CHUNKS_KEPT:
            soon = {tasks.chunk: tasks.start_order for tasks in itertools.islice(upcoming, 2)}
            if len(self._inputs) >= CHUNKS_KEPT_IN_ORDER or not any(soon.values()):
                del self._inputs[next(kept for kept in self._inputs if kept not in soon)]
        if number in self._estimates:
            self._estimates[number] = chunk.estimates or [None]
        self.has_graph |= bool(chunk.pipelined)
        dependants = Counter(itertools.chain.from_iterable(chunk.pipelined.values()))
        self._inputs[number] = Inputs(
            chunk, chunk.all_indexes(), dependants, _crossings(chunk) if chunk.pipelined else []
        )

    def keep_estimates(self, numbers: Iterable[int]) -> None:
        """The estimates of these chunks, and no others, stay when the inputs are dropped."""
        self._estimates = {number: self._estimates.get(number) for number in sorted(numbers)}
        for number in self._estimates.keys() & self._inputs.keys():
            self._estimates[number] = self._inputs[number].chunk.estimates or [None]

    def missing_estimates(self) -> list[int]:
        return [number for number, estimates in self._estimates.items() if estimates is None]

    def estimates(self, number: int) -> Sequence[Estimate | None]:
        """One for each task of a chunk whose estimates are kept, or one for all."""
        return self._estimates[number] or [None]


def _crossings(chunk: Chunk) -> list[int]:
    """The lesser of two counts, each of which is too high for some order of the calls.

    One is of the earlier values that are used later. The other is of the calls that descend from
    first tasks on both sides, as a dependant runs where its inputs are, wherever its offset is.
    """
    last_uses: dict[int, int] = {}
    firsts: dict[int, tuple[int, int]] = {}
    for child, parents in sorted(chunk.pipelined.items()):
        last_uses |= dict.fromkeys(parents, child)
        spans = [firsts.get(parent, (parent, parent)) for parent in parents]
        firsts[child] = min(low for low, _ in spans), max(high for _, high in spans)
    size = len(chunk)
    return list(map(min, _overlaps(last_uses.items(), size), _overlaps(firsts.values(), size)))


def _overlaps(spans: Iterable[tuple[int, int]], size: int) -> Iterator[int]:
    """For each offset, how many spans begin before it and reach it."""
    changes = [0] * (size + 1)
    for low, high in spans:
        changes[low + 1] += 1
        changes[high + 1] -= 1
    return itertools.accumulate(changes)
