"""Finds the tasks that a user names: by index, by ranges, by name or by a glob of names."""

import bisect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from matrix.client.query.reader import JobReader, TaskRecord
from matrix.formats.arrays import parse_array
from matrix.model.errors import InputError
from matrix.model.job import Chunk

_INDEXES = re.compile(r" *\+?([0-9][-0-9,: ]*)")

Selection = dict[int, list[int]]
"""Offsets by chunk, both ascending."""


def select(
    typed: str,
    chunks: Sequence[int],
    inputs: Callable[[int], Chunk],
    first_index: Callable[[int], int] | None = None,
) -> Selection:
    """A range may have gaps. `first_index`, of a chunk, spares reading all of them.

    An index wins over a name that is a number, and a name over those that it matches as a glob.
    """
    spans = _spans(typed)
    candidates = _chunks_with(spans, chunks, first_index) if first_index else chunks
    by_index = spans and _by_index(spans, candidates, inputs)
    found = by_index or _by_name(typed, chunks, inputs)
    if not (found or spans) and _INDEXES.fullmatch(typed):
        raise InputError(f"{typed} is not a list of indexes, such as 1,5-9.")
    return found


def select_in(reader: JobReader, typed: str, most: int | None = None) -> Selection:
    """It has at least one task, and at most `most`."""
    too_many = InputError(f"{typed!r} is more than {most or 0:,} tasks. Give fewer at a time.")
    if most is not None and sum(map(len, _spans(typed))) > most:
        raise too_many
    named = _named_in(reader, typed)
    found = _not_withdrawn(reader, named) if reader.job.run else named
    if not found:
        shown = typed if typed.isdecimal() else repr(typed)
        why = " any more: a later run has replaced that call, or has not made it" if named else ""
        raise InputError(
            f"job {reader.id} has no task {shown}{why}. `matrix tasks {reader.id}` lists them."
        )
    if most is not None and sum(map(len, found.values())) > most:
        raise too_many
    return found


def selected(reader: JobReader, selection: Selection) -> Iterator[TaskRecord]:
    """In index order, as they are now."""
    for chunk, state, results in reader.read_chunks(list(selection)):
        yield from reader.tasks_at(chunk, state, results, selection[chunk])


def locate(reader: JobReader, index: int) -> tuple[int, int] | None:
    """A task's chunk and offset, even if it is withdrawn."""
    found = _named_in(reader, str(index))
    return next(((chunk, offsets[0]) for chunk, offsets in found.items()), None)


def _named_in(reader: JobReader, typed: str) -> Selection:
    def inputs(chunk: int) -> Chunk:
        """The tasks of an open job are known by their indexes alone."""
        is_open = reader.job.open_in_epoch is not None
        return reader.appended_indexes(chunk) if is_open else reader.inputs(chunk).chunk

    return select(typed, reader.chunks(), inputs, reader.first_index)


def _not_withdrawn(reader: JobReader, selection: Selection) -> Selection:
    found = {
        chunk: [offset for offset in offsets if not state.is_withdrawn(offset)]
        for (chunk, offsets), state in zip(selection.items(), reader.states(selection), strict=True)
    }
    return {chunk: offsets for chunk, offsets in found.items() if offsets}


def _spans(typed: str) -> list[range]:
    """Empty unless it is a list of indexes."""
    with suppress(InputError):
        if indexes := _INDEXES.fullmatch(typed):
            return list(parse_array(indexes[1]).spans)
    return []


def _chunks_with(
    spans: list[range], chunks: Sequence[int], first_index: Callable[[int], int]
) -> list[int]:
    found: set[int] = set()
    for span in spans:
        first, last = (bisect.bisect(chunks, one, key=first_index) for one in (span[0], span[-1]))
        found.update(chunks[max(0, first - 1) : last])
    return sorted(found)


def _by_index(
    spans: list[range], chunks: Sequence[int], inputs: Callable[[int], Chunk]
) -> Selection:
    firsts, found = [span.start for span in spans], {}
    for chunk in chunks:
        indexes = enumerate(inputs(chunk).all_indexes())
        if offsets := [at for at, n in indexes if n in spans[bisect.bisect(firsts, n) - 1]]:
            found[chunk] = offsets
    return found


def _by_name(typed: str, chunks: Sequence[int], inputs: Callable[[int], Chunk]) -> Selection:
    found = {}
    for chunk in chunks:
        if (names := inputs(chunk).names) is None:  # A job's tasks all have names, or none has.
            break
        if typed in names:
            return {chunk: [names.index(typed)]}
        if offsets := [at for at, name in enumerate(names) if fnmatchcase(name, typed)]:
            found[chunk] = offsets
    return found
