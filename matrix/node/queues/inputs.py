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
    live_values: list[int]
    """By offset: how many earlier calls have a pipelined dependant here or later.

    So many values must move if a thief takes the chunk from here on. Empty if nothing is pipelined.
    """


class InputCache:
    def __init__(self) -> None:
        self._inputs: dict[int, Inputs] = {}
        self._requested: set[int] = set()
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
        self.has_graph |= bool(chunk.pipelined)
        dependants = Counter(itertools.chain.from_iterable(chunk.pipelined.values()))
        self._inputs[number] = Inputs(chunk, chunk.all_indexes(), dependants, _live_values(chunk))


def _live_values(chunk: Chunk) -> list[int]:
    last_uses = {at: child for child in sorted(chunk.pipelined) for at in chunk.pipelined[child]}
    changes = [0] * (len(chunk) + 1 if last_uses else 0)
    for parent, child in last_uses.items():
        changes[parent + 1] += 1
        changes[child + 1] -= 1
    return list(itertools.accumulate(changes))
