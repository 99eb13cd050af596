"""Finds the tasks that a user names: by index, by ranges, by name or by a glob of names."""

import re
from fnmatch import fnmatchcase
from itertools import chain, islice

from matrix.client.query.jobs import JobReader, TaskRecord
from matrix.formats.arrays import parse_array
from matrix.model.errors import InputError

_INDEXES = re.compile(r"[0-9][-0-9,: ]*")


def select_tasks(reader: JobReader, typed: str, most: int) -> list[TaskRecord]:
    """In index order. A range may have gaps, but must have a task."""
    find = _by_index if _INDEXES.fullmatch(typed) else _by_name
    chunk_of = find(reader, typed, most)
    if not chunk_of:
        raise InputError(
            f"job {reader.id} has no task {typed!r}. `matrix tasks {reader.id}` lists them."
        )
    tasks = reader.tasks(sorted(set(chunk_of.values())))
    return [task for task in tasks if task.index in chunk_of]


def _by_index(reader: JobReader, typed: str, most: int) -> dict[int, int]:
    refusal = InputError(f"{typed} is not a list of up to {most:,} indexes, such as 1,5-9.")
    try:
        indexes = list(islice(chain.from_iterable(parse_array(typed).spans), most + 1))
    except InputError:
        raise refusal from None
    if len(indexes) > most:
        raise refusal
    return {index: chunk for index in indexes if (chunk := reader.chunk_of(index)) is not None}


def _by_name(reader: JobReader, typed: str, most: int) -> dict[int, int]:
    """A task with this very name wins over those that match it as a glob."""
    matches: dict[int, int] = {}
    for chunk in reader.chunks():
        inputs = reader.inputs(chunk)
        if inputs.chunk.names is None:  # A job's tasks all have names, or none has.
            break
        for name, index in zip(inputs.chunk.names, inputs.indexes, strict=True):
            if name == typed:
                return {index: chunk}
            if fnmatchcase(name, typed):
                matches[index] = chunk
    if len(matches) > most:
        raise InputError(f"{typed!r} matches more than {most:,} tasks. Give fewer at a time.")
    return matches
