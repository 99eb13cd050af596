"""The tasks of the job that is being resumed, and what has been found out about each.

They are kept in a scratch database, as a job may have more of them than fit in memory. A task is
*unmatched* until an earlier run of it has been found, or it is clear that there is none to use.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from enum import IntEnum
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import msgpack

from matrix.client.resume.comparison import Comparison
from matrix.client.resume.runs import Run
from matrix.client.submit.identity import Identifier, TaskKey, identities_with, mark_of
from matrix.client.submit.outline import Outliner, template_in_common
from matrix.formats.scratch import scratch_database
from matrix.model.job import CHUNK_TASKS, Chunk, JobSpec
from matrix.model.paths import absolute, paths_of
from matrix.model.pattern import Pattern
from matrix.model.records import Lineage, Outline, Result, Template

if TYPE_CHECKING:
    from sqlite3 import Connection

_SCHEMA = """
PRAGMA cache_size = -32768;
CREATE TABLE chunks (number INTEGER PRIMARY KEY, chunk);
CREATE TABLE unmatched (identity, label, position, files, doubt,
    PRIMARY KEY (identity, label, position)) WITHOUT ROWID;
CREATE TABLE labels (identity, label, PRIMARY KEY (identity, label)) WITHOUT ROWID;
CREATE TABLE matched (position INTEGER PRIMARY KEY, why, run, result);
CREATE TABLE used (job, task, PRIMARY KEY (job, task)) WITHOUT ROWID;
CREATE TABLE versions (role PRIMARY KEY, why) WITHOUT ROWID;
CREATE TABLE lost (job, task, identity, PRIMARY KEY (job, task)) WITHOUT ROWID;
CREATE TABLE leftovers (rank, task);
"""
_ONE_TASK = "identity = ? AND label = ? AND position = ?"
MARKS_IN_MEMORY = 100_000


class Files(IntEnum):
    """What is known of the files that a task leaves."""

    NOTHING = 0
    SOME = 1
    """It has a name, inputs, or a file for a stream. A later attempt may have undone its work."""
    OUTPUTS = 2
    """Their stamps tell whether one has."""


class Unmatched(NamedTuple):
    identity: bytes
    label: bytes
    """It tells identical tasks apart: a workflow's name, or the files of a sheet's row."""
    position: int
    files: int
    doubt: str | None
    """Why its outputs may no longer be those of an older success."""


_decode_run, _decode_result = msgpack.Decoder(Run).decode, msgpack.Decoder(Result).decode


@contextmanager
def new_tasks(
    specs: Sequence[JobSpec], lineage: Lineage, resource_columns: frozenset[int] = frozenset()
) -> Iterator["NewTasks"]:
    with scratch_database(_SCHEMA, "compare the tasks with earlier ones") as database:
        yield NewTasks(specs, lineage, resource_columns, database)


class NewTasks:
    def __init__(
        self,
        specs: Sequence[JobSpec],
        lineage: Lineage,
        resource_columns: frozenset[int],
        database: "Connection",
    ) -> None:
        self.specs, self.lineage, self.database = specs, lineage, database
        self.template = template_in_common(specs)
        self.has_outputs = any(spec.outputs for spec in specs)
        self.total = self.unmatched = self.chunk_count = 0
        self.chunk = lru_cache(maxsize=32)(self._chunk)
        self._indexes = lru_cache(maxsize=32)(lambda number: self.chunk(number).all_indexes())
        self._outliner = Outliner(specs, lineage)
        self._is_indexed = False
        self._marks: Counter[int] | None = None
        """Of the unmatched tasks, unless they are so many that the database is asked instead."""
        self.comparison = Comparison(specs[0], lineage, resource_columns)
        self._identifiers = cache(lambda spec_id: Identifier(specs[spec_id]))

    def register(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yields the chunks unchanged, and remembers their tasks as unmatched."""
        for number, chunk in enumerate(chunks):
            self._outliner.add(chunk)
            self.database.execute(
                "INSERT INTO chunks VALUES (?, ?)", (number, msgpack.encode(chunk))
            )
            self.total = self.unmatched = self.total + len(chunk)
            self.chunk_count = number + 1
            yield chunk

    def is_same(self, outline: Outline | None) -> bool:
        """Whether the outline's job has these very tasks, in the same positions."""
        return outline is not None and outline.digest == self._outliner.digest()

    def _index(self) -> None:
        """Only when it is needed: if the same job has succeeded before, it never is."""
        self._is_indexed = True
        self._marks = Counter() if self.unmatched <= MARKS_IN_MEMORY else None
        for number, chunk in enumerate(self.chunks()):
            rows, matched = [], self.whys(number)
            for offset, (index, values) in enumerate(chunk.tasks()):
                spec_id, name = (
                    chunk.spec_id_at(offset),
                    chunk.names[offset] if chunk.names else None,
                )
                spec, position = self.specs[spec_id], number * CHUNK_TASKS + offset
                key = self.comparison.key(self._identifiers(spec_id), index, values, name)
                label = self.comparison.label(spec, index, values, name)
                rows.append(
                    (key.identity, label, position, _files(spec, is_named=bool(name)).value)
                )
            labels = [row[:2] for row in rows if row[1]]
            self.database.executemany("INSERT OR IGNORE INTO labels VALUES (?, ?)", labels)
            rows = [row for offset, row in enumerate(rows) if offset not in matched]
            self.database.executemany("INSERT INTO unmatched VALUES (?, ?, ?, ?, NULL)", rows)
            if self._marks is not None:
                self._marks.update(mark_of(row[0]) for row in rows)

    def match_in_place(self, runs: Iterable[tuple[int, Run, Result | None]]) -> None:
        """Each run is of the task at its position. No other task may have been matched yet."""
        self.database.execute("DELETE FROM unmatched")
        self._is_indexed = False
        rows = ((at, msgpack.encode(run), _encoded(result)) for at, run, result in runs)
        self.unmatched -= self.database.executemany(
            "INSERT INTO matched VALUES (?, NULL, ?, ?)", rows
        ).rowcount

    def chunks(self) -> Iterator[Chunk]:
        return map(self.chunk, range(self.chunk_count))

    def key_at(self, position: int) -> TaskKey:
        chunk, offset = self.chunk(position // CHUNK_TASKS), position % CHUNK_TASKS
        index = self._indexes(position // CHUNK_TASKS)[offset]
        identifier, name = self._identifiers(chunk.spec_id_at(offset)), self.name_at(position)
        return self.comparison.key(identifier, index, chunk.values(offset, index), name)

    def name_at(self, position: int) -> str | None:
        names = self.chunk(position // CHUNK_TASKS).names
        return names[position % CHUNK_TASKS] if names else None

    def describe(self, position: int) -> str:
        index, name = (
            self._indexes(position // CHUNK_TASKS)[position % CHUNK_TASKS],
            self.name_at(position),
        )
        return f"task {index}" + (f" ({name})" if name else "")

    def has_any_output(self, paths: Set[bytes]) -> bool:
        """`paths` are absolute."""
        return any(
            not paths.isdisjoint(outputs_in(one, self.specs.__getitem__, self.specs[0].directory))
            for one in self.chunks()
        )

    def may_want(self, outline: Outline | None) -> bool:
        """False only if the outline's job has no version of an unmatched task."""
        if outline is None or (outline.workflow and outline.workflow == self.lineage.workflow):
            return True
        if outline.root not in (None, self.lineage.root) and self.lineage.root:
            return True
        if isinstance(outline.sketch, Template):
            return self.template.may_meet(outline.sketch)
        if self.is_same(outline):
            return True
        if not self._is_indexed:
            self._index()
        if self._marks is not None:
            return not self._marks.keys().isdisjoint(outline.sketch)
        query = "SELECT 1 FROM unmatched WHERE identity BETWEEN ? AND ?"
        spans = map(identities_with, outline.sketch)
        return any(self.database.execute(query, span).fetchone() for span in spans)

    def find(self, identity: bytes, label: bytes | None = None) -> Unmatched | None:
        """The first unmatched task with this identity, and with this label if one is given."""
        if not self._is_indexed:
            self._index()
        query = "SELECT * FROM unmatched WHERE identity = ?"
        if label is None:
            found = self.database.execute(query + " LIMIT 1", (identity,)).fetchone()
        else:
            found = self.database.execute(
                query + " AND label = ? LIMIT 1", (identity, label)
            ).fetchone()
        return found and Unmatched(*found)

    def has_label(self, identity: bytes, label: bytes) -> bool:
        query = "SELECT 1 FROM labels WHERE identity = ? AND label = ?"
        return self.database.execute(query, (identity, label)).fetchone() is not None

    @cached_property
    def has_twins(self) -> bool:
        """Whether two tasks that are unmatched at the first call are identical."""
        query = "SELECT count(DISTINCT identity) FROM unmatched"
        return bool(self.database.execute(query).fetchone()[0] < self.unmatched)

    def add_doubt(self, task: Unmatched, doubt: str) -> None:
        change = "UPDATE unmatched SET doubt = coalesce(doubt, ?) WHERE "
        self.database.execute(change + _ONE_TASK, (doubt, *task[:3]))

    def match(self, task: Unmatched, run: Run, result: Result | None) -> None:
        self._remove(task, None, msgpack.encode(run), _encoded(result))

    def must_run(self, task: Unmatched, why: str) -> None:
        self._remove(task, task.doubt or why, None, None)

    def doubts(self) -> dict[int, str]:
        """By position, of the tasks that are still unmatched."""
        return dict(
            self.database.execute("SELECT position, doubt FROM unmatched WHERE doubt NOT NULL")
        )

    def runs(self, chunk: int) -> dict[int, Run]:
        """By offset, those that have not been found stale."""
        return {at: _decode_run(run) for at, run in self._of_chunk(chunk, "run", "why IS NULL")}

    def results(self, chunk: int) -> Iterator[tuple[Run, Result | None, int]]:
        """As `runs`, each with its result and its offset."""
        for at, run, result in self._of_chunk(chunk, "run, result", "why IS NULL"):
            yield _decode_run(run), result and _decode_result(result), at

    def whys(self, chunk: int) -> dict[int, str | None]:
        """By offset, why each matched task must run, or None if it need not."""
        return dict(self._of_chunk(chunk, "why", "1"))

    def set_stale(self, whys: dict[int, str]) -> None:
        change = "UPDATE matched SET why = ?2 WHERE position = ?1"
        self.database.executemany(change, whys.items())

    def set_run(self, position: int, run: Run) -> None:
        change = "UPDATE matched SET run = ? WHERE position = ?"
        self.database.execute(change, (msgpack.encode(run), position))

    def _of_chunk(self, chunk: int, columns: str, condition: str) -> list[Any]:
        query = f"SELECT position - ?1, {columns} FROM matched WHERE {condition} AND position "
        span = chunk * CHUNK_TASKS, (chunk + 1) * CHUNK_TASKS - 1
        return self.database.execute(query + "BETWEEN ?1 AND ?2", span).fetchall()

    def _remove(
        self, task: Unmatched, why: str | None, run: bytes | None, result: bytes | None
    ) -> None:
        self.database.execute("DELETE FROM unmatched WHERE " + _ONE_TASK, task[:3])
        self.database.execute(
            "INSERT INTO matched VALUES (?, ?, ?, ?)", (task.position, why, run, result)
        )
        self.unmatched -= 1
        if self._marks is not None:
            self._marks[mark := mark_of(task.identity)] -= 1
            if not self._marks[mark]:
                del self._marks[mark]

    def _chunk(self, number: int) -> Chunk:
        found = self.database.execute("SELECT chunk FROM chunks WHERE number = ?", (number,))
        return msgpack.decode(found.fetchone()[0], type=Chunk)


def outputs_in(
    chunk: Chunk, spec_of: Callable[[int], JobSpec], directory: bytes
) -> Iterator[bytes]:
    """As absolute globs."""
    for offset, task in enumerate(chunk.tasks()):
        for path in paths_of(spec_of(chunk.spec_id_at(offset)).outputs, *task):
            yield absolute(directory, path)


def _encoded(result: Result | None) -> bytes | None:
    return msgpack.encode(result) if result else None


def _files(spec: JobSpec, *, is_named: bool) -> Files:
    if spec.outputs:
        return Files.OUTPUTS
    has_stream = isinstance(spec.stdout, Pattern) or isinstance(spec.stderr, Pattern)
    return Files.SOME if is_named or spec.inputs or has_stream else Files.NOTHING
