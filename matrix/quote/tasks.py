"""A job's tasks as a list, from which a part can be made into a job of its own."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from matrix.formats.graphs import GraphTask, chunk_graph, graph_of
from matrix.model.errors import InputError
from matrix.model.job import MAX_ORDERED_TASKS, Chunk


class ListedTasks:
    """A task's *place* is its position here, from 0."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self.chunks: list[Chunk] = []
        self._count = 0
        for chunk in chunks:
            self.chunks.append(chunk)
            self._count += len(chunk)
            if self._count > MAX_ORDERED_TASKS:
                raise InputError(
                    f"a quote is for at most {MAX_ORDERED_TASKS:,} tasks. "
                    "Quote a part of them, and multiply its times."
                )
        self.firsts = list(accumulate(map(len, self.chunks), initial=0))
        """The place of each chunk's first task."""
        self.parents = graph_of(self.chunks)

    def __len__(self) -> int:
        return self._count

    def only(self, places: Iterable[int]) -> "ListedTasks":
        """These tasks, with their own indexes. None waits for a task that is left out."""
        kept = {old: new for new, old in enumerate(sorted(places))}
        if len(kept) == len(self):
            return self
        found = []
        for first, chunk in zip(self.firsts, self.chunks, strict=False):
            for at, index in enumerate(chunk.all_indexes()):
                if first + at in kept:
                    parents = [kept[one] for one in self.parents[first + at] if one in kept]
                    found.append(_IndexedTask(index, _task(chunk, at, index, parents)))
        return ListedTasks(_packed(found, is_array=self.chunks[0].rows is None))


class _IndexedTask(NamedTuple):
    task_index: int
    task: GraphTask


def _task(chunk: Chunk, at: int, index: int, parents: list[int]) -> GraphTask:
    name = chunk.names[at] if chunk.names else None
    values = chunk.values(at, index)
    return GraphTask(parents, values, chunk.spec_id_at(at), name, chunk.limits.get(at))


def _packed(found: Sequence[_IndexedTask], *, is_array: bool) -> Iterable[Chunk]:
    for chunk in chunk_graph([one.task for one in found]):
        indexes = (found[number - 1].task_index for number in chunk.all_indexes())
        spans = [(index, index + 1, 1) for index in indexes]
        yield replace(chunk, indexes=spans, rows=None if is_array else chunk.rows)
