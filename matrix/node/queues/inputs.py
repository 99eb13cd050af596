"""The inputs of the chunks from which a run queue is about to start tasks."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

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


class InputCache:
    def __init__(self) -> None:
        self._inputs: dict[int, Inputs] = {}
        self._requested: set[int] = set()
        self.get = self._inputs.get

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
        dependants = Counter(itertools.chain.from_iterable(chunk.pipelined.values()))
        self._inputs[number] = Inputs(chunk, chunk.all_indexes(), dependants)
