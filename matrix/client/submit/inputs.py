"""Refuses a job, before any of it runs, if an input is missing that none of its tasks makes."""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from matrix.client.files import FileChecker
from matrix.model.errors import InputError
from matrix.model.job import Chunk, JobSpec
from matrix.model.outcome import MISSING
from matrix.model.paths import FileQuery, absolute, input_query, literal, paths_of, shown

CHUNKS_AT_ONCE = 16


class Requirements(NamedTuple):
    name_of: Callable[[int], str] = "task {}".format
    """A task by its index, for a message."""
    made: Container[tuple[int, bytes]] = ()
    """Each is a task's index, and an absolute input that another task may make for it."""


def with_inputs_checked(
    chunks: Iterable[Chunk],
    specs: Sequence[JobSpec],
    requirements: Requirements,
    files: FileChecker,
) -> Iterator[Chunk]:
    remaining = iter(chunks)
    if not any(spec.inputs for spec in specs) or specs[0].earlier_jobs:
        yield from remaining  # An earlier job may make them. Each task looks as it starts.
    while some := list(islice(remaining, CHUNKS_AT_ONCE)):
        readers: dict[FileQuery, tuple[int, bytes]] = {}
        for chunk in some:
            for offset, (index, values) in enumerate(chunk.tasks()):
                spec = specs[chunk.spec_id_at(offset)]
                for path in paths_of(spec.inputs, index, values):
                    if (index, absolute(spec.directory, path)) not in requirements.made:
                        outputs = paths_of(spec.outputs, index, values)
                        readers.setdefault(
                            input_query(spec.directory, path, outputs), (index, path)
                        )
        stamps = files.stamps(dict.fromkeys(readers))
        if missing := [reader for query, reader in readers.items() if stamps[query] == MISSING]:
            raise _refusal(missing, requirements)
        yield from some


def _refusal(missing: list[tuple[int, bytes]], requirements: Requirements) -> InputError:
    lines = [
        f"{requirements.name_of(index)}: its input {os.fsdecode(shown(path))!r} "
        f"{'is missing' if literal(path) else 'matches nothing'}, and no task makes it."
        for index, path in missing[:5]
    ]
    if more := len(missing) - len(lines):
        lines.append(f"At least {more:,} more are missing.")
    return InputError("\n".join(lines))
