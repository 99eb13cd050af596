"""One command that stands for all the tasks of a job."""

import os
from collections.abc import Sequence
from contextlib import suppress

from matrix.client.query.reader import JobReader
from matrix.home import keys
from matrix.model.errors import InputError
from matrix.model.job import JobSpec
from matrix.model.pattern import INDEX, Pattern, Placeholder
from matrix.model.quoting import quote
from matrix.model.records import Job


def job_command(reader: JobReader) -> str | None:
    """The command with its placeholders. Where tasks share none, it is the first task's."""
    job = reader.job
    if job.run is not None:  # Its first task may be of a version of the script that is long gone.
        return job.run.program
    if shared := _shared(job):
        return shared
    with suppress(InputError):  # It has no task yet, or is being forgotten.
        first = reader.task(0, 0, reader.state(0), None)
        if first.values is not None:
            return os.fsdecode(first.spec.command.line(first.index, first.values))
    return None


def keys_of_command(job: Job) -> list[bytes]:
    """What `job_command` reads at the job's home."""
    return [] if job.run or _shared(job) else [keys.state(job.id, 0), keys.inputs(job.id, 0)]


def _shared(job: Job) -> str | None:
    return template(job.spec) if job.lineage.workflow is None else None


def template(spec: JobSpec) -> str | None:
    """None if there is nothing but placeholders, as when each line of a file is a command."""
    command = spec.command
    words = [script] if (script := command.shown or command.script) else command.words
    parts = [word.fragments if isinstance(word, Pattern) else (word,) for word in words]
    fragments = [fragment for word in parts for fragment in word]
    if not any(isinstance(one, bytes) and one.strip() for one in fragments):
        return None
    has_several = any(isinstance(one, Placeholder) and one.column > 1 for one in fragments)

    def spelled(fragment: bytes | Placeholder) -> bytes:
        if isinstance(fragment, bytes):
            return fragment
        if (column := fragment.column) == INDEX:
            return b"{#}"
        name = "".join(spec.columns[column - 1 : column]) or str(column) * has_several
        return os.fsencode(f"{{{name}{fragment.part}}}")

    def typed(word: Sequence[bytes | Placeholder]) -> bytes:
        text = b"".join(map(spelled, word))
        is_bare = script or all(quote(one) == one for one in word if isinstance(one, bytes))
        return text if is_bare else quote(text)

    return os.fsdecode(b" ".join(map(typed, parts)))
