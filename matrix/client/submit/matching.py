"""Pairs a new job's tasks with the successes of earlier jobs."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.query.jobs import JobReader, Table, all_jobs
from matrix.client.submit.submission import NamedSpec
from matrix.formats.scratch import scratch_database
from matrix.model.job import CHUNK_TASKS, Chunk, JobSpec
from matrix.model.records import Result
from matrix.model.states import StateCode

if TYPE_CHECKING:
    from sqlite3 import Connection

_SCHEMA = """
CREATE TABLE unmatched (identity, position, line, PRIMARY KEY (identity, position)) WITHOUT ROWID;
CREATE TABLE names (name PRIMARY KEY, identity, position) WITHOUT ROWID;
CREATE TABLE candidates (position INTEGER PRIMARY KEY, match);
CREATE TABLE matched (job, task, PRIMARY KEY (job, task)) WITHOUT ROWID;
"""


class Match(NamedTuple):
    chunk: int
    result: Result
    """The earlier success, as the new job is to record it."""
    found_in: int
    """The job that has its output."""

    @property
    def position(self) -> int:
        return self.chunk * CHUNK_TASKS + self.result.offset


def identity(spec: JobSpec, index: int, values: list[bytes], *, is_named: bool) -> bytes:
    """A hash that is equal for two tasks that count as the same, whatever their positions."""
    directory = spec.directory
    if spec.cwd is not None:
        directory = os.path.normpath(os.path.join(directory, spec.cwd.fill(index, values)))
    variables = sorted((name, pattern.fill(index, values)) for name, pattern in spec.env.items())
    # A workflow's task has one input, its command. Its other values fill in its options.
    inputs = values[:1] if is_named else values
    described = msgpack.encode((directory, spec.command.line(index, values), inputs, variables))
    return hashlib.blake2b(described, digest_size=16).digest()


@contextmanager
def matching(spec: JobSpec, specs: Sequence[NamedSpec] = ()) -> Iterator["Matcher"]:
    with scratch_database(_SCHEMA, "compare the tasks with earlier ones") as database:
        yield Matcher([named.spec for named in specs] or [spec], database)


class Matcher:
    """Each earlier success matches one task at most, so identical tasks are counted."""

    def __init__(self, specs: list[JobSpec], database: "Connection") -> None:
        self._specs = specs
        self._database = database
        self._has_names = False
        self._children: dict[int, list[int]] = {}
        """Each task's children within the new job, all by position."""

    def register(self, chunks: Iterable[Chunk], *, keep_lines: bool = False) -> Iterator[Chunk]:
        """Yields the new job's chunks unchanged, and remembers their tasks as unmatched."""
        for number, chunk in enumerate(chunks):
            spec, first = self._specs[chunk.spec_id], number * CHUNK_TASKS
            identities = [identity(spec, *t, is_named=bool(chunk.names)) for t in chunk.tasks()]
            rows = (
                (key, position, spec.command.line(*task) if keep_lines else None)
                for position, key, task in zip(count(first), identities, chunk.tasks())
            )
            self._database.executemany("INSERT INTO unmatched VALUES (?, ?, ?)", rows)
            if chunk.names:
                self._has_names = True
                names = zip(chunk.names, identities, count(first))
                self._database.executemany("INSERT INTO names VALUES (?, ?, ?)", names)
            for offset, parents in chunk.parents.items():
                for parent in parents:
                    if parent.job is None:
                        position = parent.chunk * CHUNK_TASKS + parent.offset
                        self._children.setdefault(position, []).append(first + offset)
            yield chunk

    def earlier_jobs(self, table: Table) -> list[JobReader]:
        """The jobs that have a task in common with the new job, oldest first."""
        return [reader for reader in all_jobs(table) if self._overlaps(reader)]

    def match(self, earlier: list[JobReader]) -> Iterator[Match]:
        # Of identical tasks, a success goes to the one with its name, if there is one.
        passes = (True, False) if self._has_names else (False,)
        matches = (match for by_name in passes for match in self._pair(earlier, by_name=by_name))
        return self._without_stale(matches) if self._children else matches

    def unmatched_lines(self) -> Iterator[bytes]:
        found = self._database.execute("SELECT line FROM unmatched ORDER BY position")
        return (line for (line,) in found)

    def _pair(self, earlier: list[JobReader], *, by_name: bool) -> Iterator[Match]:
        for reader in reversed(earlier):
            if not self._database.execute("SELECT 1 FROM unmatched LIMIT 1").fetchone():
                return
            for task in reader.tasks():
                if task.code != StateCode.SUCCEEDED or task.result is None or task.values is None:
                    continue
                key = identity(task.spec, task.index, task.values, is_named=bool(task.name))
                origin = task.result.origin or (reader.id, task.index)
                position = (self._with_name if by_name else self._with_any_name)(key, task.name)
                if position is not None and self._use(origin):
                    self._database.execute(
                        "DELETE FROM unmatched WHERE identity = ? AND position = ?", (key, position)
                    )
                    chunk, offset = divmod(position, CHUNK_TASKS)
                    result = replace(task.result, offset=offset, generation=0, origin=origin)
                    yield Match(chunk, result, reader.id)

    def _without_stale(self, matches: Iterable[Match]) -> Iterator[Match]:
        """A success is void if a parent is to run again, or has run in a later job than it did."""
        ran_in: dict[int, int] = {}
        for match in matches:
            assert match.result.origin is not None
            ran_in[match.position] = match.result.origin[0]
            row = (match.position, msgpack.encode(match))
            self._database.execute("INSERT INTO candidates VALUES (?, ?)", row)
        stale = [
            child
            for parent, children in self._children.items()
            for child in children
            if parent not in ran_in or ran_in.get(child, 0) < ran_in[parent]
        ]
        while stale:
            if ran_in.pop(position := stale.pop(), None) is not None:
                stale += self._children.get(position, ())
        for position, stored in self._database.execute("SELECT position, match FROM candidates"):
            if position in ran_in:
                yield msgpack.decode(stored, type=Match)

    def _overlaps(self, reader: JobReader) -> bool:
        if reader.job.open_in_epoch is not None:
            return False
        is_elsewhere = reader.job.spec.directory != self._specs[0].directory
        if is_elsewhere and all(spec.cwd is None for spec in (*self._specs, *reader.specs())):
            return False
        return any(
            self._first(identity(spec, *task, is_named=bool(chunk.names))) is not None
            for spec, chunk in reader.all_inputs()
            for task in chunk.tasks()
        )

    def _with_name(self, key: bytes, name: str | None) -> int | None:
        found = self._database.execute(
            "SELECT min(position) FROM names JOIN unmatched USING (identity, position) "
            "WHERE name = ? AND identity = ?",
            (name, key),
        )
        position: int | None = found.fetchone()[0]
        return position

    def _with_any_name(self, key: bytes, name: str | None) -> int | None:
        """None if the new job still has the named task: its success is no identical task's."""
        query = "SELECT 1 FROM names WHERE name = ? AND identity = ?"
        is_there = name is not None and self._database.execute(query, (name, key)).fetchone()
        return None if is_there else self._first(key)

    def _first(self, key: bytes) -> int | None:
        found = self._database.execute(
            "SELECT min(position) FROM unmatched WHERE identity = ?", (key,)
        )
        position: int | None = found.fetchone()[0]
        return position

    def _use(self, origin: tuple[int, int]) -> bool:
        """False if the success is used already. It counts once, however many jobs inherited it."""
        added = self._database.execute("INSERT OR IGNORE INTO matched VALUES (?, ?)", origin)
        return added.rowcount == 1
