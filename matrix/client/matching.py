"""Pairs a new job's tasks with the successes of earlier jobs."""

import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.queries import JobReader, Table, all_jobs
from matrix.formats.scratch import scratch_database
from matrix.model.job import CHUNK_TASKS, Chunk, JobSpec
from matrix.model.records import SUCCEEDED, Result

_SCHEMA = """
CREATE TABLE unmatched (identity, position, line, PRIMARY KEY (identity, position)) WITHOUT ROWID;
CREATE TABLE matched (job, task, PRIMARY KEY (job, task)) WITHOUT ROWID;
"""


class Match(NamedTuple):
    chunk: int
    result: Result
    """As the new job is to record it."""
    found_in: int
    """The job that has its output."""


def identity(spec: JobSpec, index: int, values: list[bytes]) -> bytes:
    """What makes two tasks the same task. Their position is no part of it."""
    directory = spec.directory
    if spec.cwd is not None:
        directory = os.path.normpath(os.path.join(directory, spec.cwd.fill(index, values)))
    variables = sorted((name, pattern.fill(index, values)) for name, pattern in spec.env.items())
    described = msgpack.encode((directory, spec.command.line(index, values), values, variables))
    return hashlib.blake2b(described, digest_size=16).digest()


@contextmanager
def matching(spec: JobSpec) -> Iterator["Matcher"]:
    with scratch_database(_SCHEMA, "compare the tasks with earlier ones") as database:
        yield Matcher(spec, database)


class Matcher:
    """Each earlier success matches one task at most, so identical tasks are counted."""

    def __init__(self, spec: JobSpec, database: sqlite3.Connection) -> None:
        self._spec = spec
        self._database = database

    def note(self, chunks: Iterable[Chunk], *, keep_lines: bool = False) -> Iterator[Chunk]:
        """Passes the new job's chunks through."""
        spec = self._spec
        for number, chunk in enumerate(chunks):
            rows = (
                (identity(spec, *task), position, spec.command.line(*task) if keep_lines else None)
                for position, task in enumerate(chunk.tasks(), number * CHUNK_TASKS)
            )
            self._database.executemany("INSERT INTO unmatched VALUES (?, ?, ?)", rows)
            yield chunk

    def earlier_jobs(self, table: Table) -> list[JobReader]:
        """Those that have a task in common with the new job, oldest first."""
        return [reader for reader in all_jobs(table) if self._overlaps(reader)]

    def match(self, earlier: list[JobReader]) -> Iterator[Match]:
        for reader in reversed(earlier):
            for task in reader.tasks():
                if task.code != SUCCEEDED or task.result is None or task.values is None:
                    continue
                key = identity(reader.job.spec, task.index, task.values)
                origin = task.result.origin or (reader.id, task.index)
                if (position := self._first(key)) is not None and self._use(origin):
                    self._database.execute(
                        "DELETE FROM unmatched WHERE identity = ? AND position = ?", (key, position)
                    )
                    chunk, offset = divmod(position, CHUNK_TASKS)
                    result = replace(task.result, offset=offset, generation=0, origin=origin)
                    yield Match(chunk, result, reader.id)

    def unmatched_lines(self) -> Iterator[bytes]:
        found = self._database.execute("SELECT line FROM unmatched ORDER BY position")
        return (line for (line,) in found)

    def _overlaps(self, reader: JobReader) -> bool:
        spec = reader.job.spec
        if spec.directory != self._spec.directory and spec.cwd is None and self._spec.cwd is None:
            return False
        return any(self._first(identity(spec, *task)) is not None for task in reader.all_inputs())

    def _first(self, key: bytes) -> int | None:
        found = self._database.execute(
            "SELECT min(position) FROM unmatched WHERE identity = ?", (key,)
        )
        position: int | None = found.fetchone()[0]
        return position

    def _use(self, origin: tuple[int, int]) -> bool:
        """An inherited success is still one success, however many jobs show it."""
        added = self._database.execute("INSERT OR IGNORE INTO matched VALUES (?, ?)", origin)
        return added.rowcount == 1
