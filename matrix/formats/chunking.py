"""Packing tasks into chunks."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from matrix.model.errors import InputError
from matrix.model.job import CHUNK_BYTES, CHUNK_TASKS, MAX_TASKS, Chunk, Limits


def check_task_count(count: int) -> None:
    if count > MAX_TASKS:
        raise InputError(
            f"a job holds at most {MAX_TASKS:,} tasks, and this one has {count:,} or more.\n"
            "Split it into several jobs, or give each task more to do."
        )


def read_ahead(chunks: Iterator[Chunk]) -> Iterator[Chunk] | None:
    """Returns the same chunks, or None if there are none. A mistake in the first is raised now."""
    first = next(chunks, None)
    return None if first is None else chain([first], chunks)


def with_specs(chunk: Chunk, specs: Sequence[tuple[int, Limits | None]]) -> Chunk:
    """`specs` has each task's spec id, and its own limits if it has any."""
    ids = [spec_id for spec_id, _ in specs]
    limits = {offset: own for offset, (_, own) in enumerate(specs) if own}
    return replace(
        chunk, spec_id=ids[0], spec_ids=ids if len(set(ids)) > 1 else None, limits=limits
    )


def chunk_rows(rows: Iterable[list[bytes]]) -> Iterator[Chunk]:
    """Packs rows of values into chunks, with indexes from 1."""
    remaining = iter(rows)
    start = 1
    while batch := _next_batch(remaining):
        stop = start + len(batch)
        check_task_count(stop - 1)
        yield Chunk([(start, stop, 1)], batch)
        start = stop


def _next_batch(rows: Iterator[list[bytes]]) -> list[list[bytes]]:
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        for value in row:
            size += len(value)
        if size >= CHUNK_BYTES or len(batch) == CHUNK_TASKS:
            break
    return batch


def chunk_indexes(spans: Iterable[range]) -> Iterator[Chunk]:
    """Packs ascending spans without expanding them."""
    packed: list[tuple[int, int, int]] = []
    room = CHUNK_TASKS
    for span in spans:
        while span:
            taken, span = span[:room], span[room:]
            packed.append((taken.start, taken[-1] + 1, taken.step))
            room -= len(taken)
            if not room:
                yield Chunk(packed)
                packed, room = [], CHUNK_TASKS
    if packed:
        yield Chunk(packed)
