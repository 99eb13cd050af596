"""Gives a job's tasks their turns."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from matrix.formats.graphs import graph_of
from matrix.formats.sizes import Scales
from matrix.model.errors import InputError
from matrix.model.job import MAX_ORDERED_TASKS, Chunk, JobSpec
from matrix.planning.ordering import largest_first, longest_paths, turns_of


def arrange(
    specs: Sequence[JobSpec], chunks: Iterator[Chunk], say: Callable[[str], None]
) -> Iterable[Chunk]:
    """`specs` are those of the job's kinds."""
    order = specs[0].order
    if order == "given" and specs[0].distribution not in ("block", "cyclic"):
        return chunks
    held, count = [], 0
    for chunk in chunks:
        held.append(chunk)
        if (count := count + len(chunk)) > MAX_ORDERED_TASKS:
            raise InputError(f"a job with an order holds at most {MAX_ORDERED_TASKS:,} tasks.")
    places = list(range(count))
    if order == "random":
        random.shuffle(places)
    elif order == "name" and held and held[0].rows:
        names = [name for chunk in held for name in chunk.names or chunk.rows or ()]
        places.sort(key=names.__getitem__)
    elif order in ("size", "longest"):
        scales = Scales()
        sizes = [scales.size(specs[c.kind], *task) for c in held for task in c.tasks()]
        if held and not any(sizes):
            say("no task names a file that has a size, so they start in the order given")
        amounts: list[float] = [1 + (size or 0) for size in sizes]
        places = largest_first(
            amounts if order == "size" else longest_paths(graph_of(held), amounts)
        )
    turns = iter(turns_of(places))
    return [replace(chunk, turns=[next(turns) for _ in range(len(chunk))]) for chunk in held]
