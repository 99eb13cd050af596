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
    typed: str, chunks: Sequence[int], inputs: Callable[[int], Chunk], starts: Sequence[int] = ()
) -> Selection:
    """A range may have gaps. `starts`, each chunk's first index, spares reading all of them.

    An index wins over a name that is a number, and a name over those that it matches as a glob.
    """
    spans = _spans(typed)
    by_index = spans and _by_index(spans, _holding(spans, starts) if starts else chunks, inputs)
    found = by_index or _by_name(typed, chunks, inputs)
    if not (found or spans) and _INDEXES.fullmatch(typed):
        raise InputError(f"{typed} is not a list of indexes, such as 1,5-9.")
    return found


def select_in(reader: JobReader, typed: str, most: int | None = None) -> Selection:
    """It has at least one task, and at most `most`."""
    too_many = InputError(f"{typed!r} is more than {most or 0:,} tasks. Give fewer at a time.")
    if most is not None and sum(map(len, _spans(typed))) > most:
        raise too_many
    chunks = reader.chunks()
    if reader.job.open_in_epoch is None:
        starts = reader.layout().starts
        found = named = select(typed, chunks, lambda chunk: reader.inputs(chunk).chunk, starts)
    else:  # Its tasks are known by their indexes alone.
        named = select(typed, chunks, reader.appended_indexes)
        found = _not_withdrawn(reader, named)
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


def _not_withdrawn(reader: JobReader, selection: Selection) -> Selection:
    found = {}
    for chunk, state, _ in reader.read_chunks(list(selection)):
        found[chunk] = [offset for offset in selection[chunk] if not state.is_withdrawn(offset)]
    return {chunk: offsets for chunk, offsets in found.items() if offsets}


def _spans(typed: str) -> list[range]:
    """Empty unless it is a list of indexes."""
    with suppress(InputError):
        if indexes := _INDEXES.fullmatch(typed):
            return list(parse_array(indexes[1]).spans)
    return []


def _holding(spans: list[range], starts: Sequence[int]) -> list[int]:
    found: set[int] = set()
    for span in spans:
        found.update(
            range(max(0, bisect.bisect(starts, span[0]) - 1), bisect.bisect(starts, span[-1]))
        )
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
