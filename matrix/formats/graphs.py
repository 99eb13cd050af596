"""Tasks that wait for each other: an order in which they can run, and their chunks."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from matrix.formats.chunking import with_specs
from matrix.model.job import CHUNK_BYTES, CHUNK_TASKS, Chunk, Limits, Parent

MAX_GRAPH_TASKS = 1_000_000
"""A graph is kept in memory, and all the parents of one task travel in one request."""
UNMIXED_CHANGES = 64
"""Unless the spec changes more often than this, each chunk has one, as format 1 needs."""
_EDGE_BYTES = 11


class GraphTask(NamedTuple):
    parents: Sequence[int]
    """The parents' places in the list of tasks, from 0. A task's index is its place plus 1."""
    values: list[bytes]
    spec_id: int = 0
    name: str | None = None
    limits: Limits | None = None


class Cycle(Exception):
    def __init__(self, places: list[int]) -> None:
        self.places = places
        """Each of these tasks waits for the next, and the last for the first."""


def running_order(parents: Sequence[Sequence[int]]) -> list[int]:
    """Sorts the places so that parents come first, or raises Cycle. A valid order is kept."""
    order: dict[int, None] = {}
    for start in range(len(parents)):
        # The tasks being visited, each waiting for the next, with the parents yet to look at.
        path = {} if start in order else {start: iter(parents[start])}
        while path:
            place, remaining = path.popitem()
            parent = next((one for one in remaining if one not in order), None)
            if parent is None:
                order[place] = None
                continue
            path[place] = remaining
            if parent in path:
                places = list(path)
                raise Cycle(places[places.index(parent) :])
            path[parent] = iter(parents[parent])
    return list(order)


def chunk_graph(tasks: Sequence[GraphTask]) -> Iterator[Chunk]:
    """Packs the tasks into chunks of consecutive tasks."""
    spans = list(_spans(tasks))
    edges = [Parent(chunk, at) for chunk, span in enumerate(spans) for at in range(len(span))]
    for span in spans:
        some = tasks[span.start : span.stop]
        chunk = Chunk(
            [(span.start + 1, span.stop + 1, 1)],
            [task.values for task in some],
            some[0].spec_id,
            [task.name for task in some if task.name is not None] or None,
            {at: [edges[p] for p in task.parents] for at, task in enumerate(some) if task.parents},
        )
        yield with_specs(chunk, [(task.spec_id, task.limits) for task in some])


def graph_of(chunks: Sequence[Chunk]) -> list[Sequence[int]]:
    """Returns each task's parents within its job, by place."""
    firsts = list(accumulate(map(len, chunks), initial=0))
    graph: list[Sequence[int]] = [()] * firsts[-1]
    for first, chunk in zip(firsts, chunks, strict=False):
        for at, parents in chunk.parents.items():
            graph[first + at] = [firsts[p.chunk] + p.offset for p in parents if p.job is None]
    return graph


def _spans(tasks: Sequence[GraphTask]) -> Iterator[range]:
    start = size = 0
    may_mix = sum(one.spec_id != other.spec_id for one, other in pairwise(tasks)) > UNMIXED_CHANGES
    for place, task in enumerate(tasks):
        if (
            (task.spec_id != tasks[start].spec_id and not may_mix)
            or place - start == CHUNK_TASKS
            or size >= CHUNK_BYTES
        ):
            yield range(start, place)
            start, size = place, 0
        size += sum(map(len, task.values)) + len(task.name or "") + _EDGE_BYTES * len(task.parents)
    if tasks:
        yield range(start, len(tasks))
