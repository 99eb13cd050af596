"""Pairs a new job's tasks with the successes of earlier jobs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.query.jobs import JobReader
from matrix.client.query.output import JobOutput
from matrix.client.submit.outline import (
    identities,
    identities_with,
    identity,
    mark_of,
    template_in_common,
)
from matrix.client.submit.submission import NamedSpec
from matrix.cluster.directory import Directory
from matrix.formats.scratch import scratch_database
from matrix.model.job import CHUNK_TASKS, Chunk, JobSpec
from matrix.model.records import Outline, Result, Template
from matrix.model.states import StateCode

if TYPE_CHECKING:
    from sqlite3 import Connection

_SCHEMA = """
CREATE TABLE unmatched (identity, position, line, PRIMARY KEY (identity, position)) WITHOUT ROWID;
CREATE TABLE names (name PRIMARY KEY, identity, position) WITHOUT ROWID;
CREATE TABLE candidates (position INTEGER PRIMARY KEY, match);
CREATE TABLE matched (job, task, PRIMARY KEY (job, task)) WITHOUT ROWID;
CREATE TABLE lost (job, task, identity, PRIMARY KEY (job, task)) WITHOUT ROWID;
"""
MARKS_IN_MEMORY = 100_000


class Match(NamedTuple):
    chunk: int
    result: Result
    """The earlier success, as the new job is to record it."""
    found_in: int
    """The job that has its output."""

    @property
    def position(self) -> int:
        return self.chunk * CHUNK_TASKS + self.result.offset


@contextmanager
def matching(spec: JobSpec, specs: Sequence[NamedSpec] = ()) -> Iterator["Matcher"]:
    with scratch_database(_SCHEMA, "compare the tasks with earlier ones") as database:
        yield Matcher([named.spec for named in specs] or [spec], database)


class Matcher:
    """Each earlier success matches one task at most, so identical tasks are counted."""

    def __init__(self, specs: list[JobSpec], database: "Connection") -> None:
        self._specs = specs
        self._database = database
        self.template = template_in_common(specs)
        self.unmatched = 0
        self._marks: Counter[int] | None = Counter()
        """Of the unmatched tasks. None for a job so large that the database is asked instead."""
        self._has_names = False
        self._children: dict[int, list[int]] = {}
        """Each task's children within the new job, all by position."""

    def register(self, chunks: Iterable[Chunk], *, keep_lines: bool = False) -> Iterator[Chunk]:
        """Yields the new job's chunks unchanged, and remembers their tasks as unmatched."""
        for number, chunk in enumerate(chunks):
            spec, first = self._specs[chunk.spec_id], number * CHUNK_TASKS
            keys = list(identities(spec, chunk))
            self.unmatched += len(keys)
            if self._marks is not None and self.unmatched <= MARKS_IN_MEMORY:
                self._marks.update(map(mark_of, keys))
            else:
                self._marks = None
            rows = (
                (key, position, spec.command.line(*task) if keep_lines else None)
                for position, key, task in zip(count(first), keys, chunk.tasks())
            )
            self._database.executemany("INSERT INTO unmatched VALUES (?, ?, ?)", rows)
            if chunk.names:
                self._has_names = True
                names = zip(chunk.names, keys, count(first))
                self._database.executemany("INSERT INTO names VALUES (?, ?, ?)", names)
            for offset, parents in chunk.parents.items():
                for parent in parents:
                    if parent.job is None:
                        position = parent.chunk * CHUNK_TASKS + parent.offset
                        self._children.setdefault(position, []).append(first + offset)
            yield chunk

    def wants(self, task: bytes) -> bool:
        """Whether a task with this identity is unmatched."""
        return self._first(task) is not None

    def may_want(self, outline: Outline | None) -> bool:
        """False only if no task that the outline covers is unmatched."""
        if outline is None:
            return True
        if isinstance(outline.sketch, Template):
            return self.template.may_meet(outline.sketch)
        if self._marks is not None:
            return not self._marks.keys().isdisjoint(outline.sketch)
        query = "SELECT 1 FROM unmatched WHERE identity BETWEEN ? AND ?"
        spans = map(identities_with, outline.sketch)
        return any(self._database.execute(query, span).fetchone() for span in spans)

    def match(
        self, earlier: Callable[[], Iterable[JobReader]], directory: Directory
    ) -> Iterator[Match]:
        """`earlier` gives the jobs to take successes from, newest first."""
        # Of identical tasks, a success goes to the one with its name, if there is one.
        passes = (True, False) if self._has_names else (False,)
        matches = (
            match
            for by_name in passes
            for reader in earlier()
            for match in self._pair(reader, directory, by_name=by_name)
        )
        return self._without_stale(matches) if self._children else matches

    def unmatched_lines(self) -> Iterator[bytes]:
        found = self._database.execute("SELECT line FROM unmatched ORDER BY position")
        return (line for (line,) in found)

    def without_output(self) -> int:
        """How many tasks are unmatched only because the output of their success is lost."""
        found = self._database.execute(
            "SELECT total(min(n, (SELECT count(*) FROM unmatched WHERE identity = key))) FROM "
            "(SELECT identity AS key, count(*) AS n FROM lost WHERE (job, task) NOT IN matched "
            "GROUP BY identity)"
        )
        return int(found.fetchone()[0])

    def _pair(self, reader: JobReader, directory: Directory, *, by_name: bool) -> Iterator[Match]:
        with JobOutput(directory.output(reader.id)) as output:
            for task in reader.tasks():
                if task.code != StateCode.SUCCEEDED or task.result is None or task.values is None:
                    continue
                key = identity(task.spec, task.index, task.values, is_named=bool(task.name))
                origin = task.result.origin or (reader.id, task.index)
                position = (self._with_name if by_name else self._with_any_name)(key, task.name)
                if position is None:
                    continue
                if not output.is_whole(task.result):
                    row = (*origin, key)
                    self._database.execute("INSERT OR IGNORE INTO lost VALUES (?, ?, ?)", row)
                elif self._use(origin):
                    self._remove(key, position)
                    chunk, offset = divmod(position, CHUNK_TASKS)
                    result = replace(task.result, offset=offset, generation=0, origin=origin)
                    yield Match(chunk, result, reader.id)

    def _remove(self, key: bytes, position: int) -> None:
        self._database.execute(
            "DELETE FROM unmatched WHERE identity = ? AND position = ?", (key, position)
        )
        self.unmatched -= 1
        if self._marks is not None:
            self._marks[mark := mark_of(key)] -= 1
            if not self._marks[mark]:
                del self._marks[mark]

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
