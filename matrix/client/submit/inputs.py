"""Refuses a job, before any of it runs, if an input is missing that none of its tasks makes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from matrix.client.files import CHUNKS_AT_ONCE, Queries, StampCollector
from matrix.client.submit.description import Requirements
from matrix.model.errors import InputError
from matrix.model.job import Chunk, JobSpec
from matrix.model.outcome import MISSING
from matrix.model.paths import FileQuery, input_query, literal, paths_of, shown

_Readers = dict[FileQuery, tuple[int, bytes]]
"""The index of the first task that reads each input, and what it calls that."""


def with_inputs_checked(
    chunks: Iterable[Chunk],
    specs: Sequence[JobSpec],
    requirements: Requirements,
    files: StampCollector,
) -> Iterator[Chunk]:
    if not any(spec.inputs for spec in specs) or specs[0].earlier_jobs:
        yield from chunks  # An earlier job may make them. Each task looks as it starts.
        return
    for (some, readers), stamps in files.stamp_each(_rounds(iter(chunks), specs, requirements)):
        if missing := [reader for query, reader in readers.items() if stamps[query] == MISSING]:
            raise _refusal(missing, requirements)
        yield from some


def _rounds(
    chunks: Iterator[Chunk], specs: Sequence[JobSpec], requirements: Requirements
) -> Iterator[tuple[tuple[list[Chunk], _Readers], Queries]]:
    while some := list(islice(chunks, CHUNKS_AT_ONCE)):
        readers: _Readers = {}
        for chunk in some:
            for offset, (index, values) in enumerate(chunk.tasks()):
                if (paths := requirements.sources_of(index)) == []:
                    continue
                spec = specs[chunk.spec_id_at(offset)]
                outputs = paths_of(spec.outputs, index, values)
                for path in paths or paths_of(spec.inputs, index, values):
                    readers.setdefault(input_query(spec.directory, path, outputs), (index, path))
        yield (some, readers), dict.fromkeys(readers)


def _refusal(missing: list[tuple[int, bytes]], requirements: Requirements) -> InputError:
    lines = [
        f"{requirements.name_of(index)}: its input {os.fsdecode(shown(path))!r} "
        f"{'is missing' if literal(path) else 'matches nothing'}, and no task makes it."
        for index, path in missing[:5]
    ]
    if more := len(missing) - len(lines):
        lines.append(f"At least {more:,} more are missing.")
    return InputError("\n".join(lines))
