"""What is kept of an earlier run of a task, while it is being decided whether that counts."""

from msgspec import Struct

from matrix.client.query.reader import JobReader, TaskRecord
from matrix.model.job import Adopted, Destination, JobSpec
from matrix.model.outcome import FileStamps
from matrix.model.pattern import Pattern

Origin = tuple[int, int]
"""The job and the index under which a task really ran."""


class Run(Struct, frozen=True, array_like=True, gc=False):
    """An earlier success of a task, or an attempt that is still running."""

    found_in: int
    spec_id: int
    origin: Origin
    host: str | None
    files: FileStamps | None
    parents: list[Origin]
    """Those within its job."""
    streams: tuple[bytes | None, bytes | None]
    """The files of its stdout and stderr."""
    doubt: str | None = None
    running: Adopted | None = None


def streams_of(spec: JobSpec, index: int, values: list[bytes]) -> tuple[bytes | None, bytes | None]:
    def file(to: Destination) -> bytes | None:
        path = to.fill(index, values) if isinstance(to, Pattern) else None
        return spec.script.without_ids(path, index) if path and spec.script else path

    return file(spec.stdout), file(spec.stderr)


def origin_of(job: int, task: TaskRecord) -> Origin:
    """A task that has yet to run will do so under its own job and index."""
    if task.last is not None and task.last.origin is not None:
        return task.last.origin
    return job, task.index


def origins_in(reader: JobReader, chunk: int) -> list[Origin]:
    """By offset."""
    return [origin_of(reader.id, task) for task in reader.tasks([chunk])]
