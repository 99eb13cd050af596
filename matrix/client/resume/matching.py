"""Pairs a new job's tasks with their latest runs, by reading earlier jobs from the newest back.

Each success matches one task at most, so identical tasks are counted. On the way back it notes what
may have undone an older success: a later attempt at the same task, or at another *version* of it.
Versions have one *role*: their name in a workflow, or their command apart from its variables.
"""

import bisect
import os
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

from msgspec import Struct, msgpack
from msgspec.structs import replace

from matrix.client.query.output import JobOutput
from matrix.client.query.reader import JobReader, TaskRecord
from matrix.client.query.running import RunningTasks
from matrix.client.resume.new_tasks import Files, NewTasks, Unmatched
from matrix.client.resume.runs import Origin, Run, origin_of, origins_in, streams_of
from matrix.client.submit.identity import SCRIPT, Identifier, TaskKey
from matrix.cluster.directory import Directory
from matrix.model.job import CHUNK_TASKS, Adopted
from matrix.model.outcome import FileStamps
from matrix.model.paths import paths_of
from matrix.model.records import Job, Result
from matrix.model.states import StateCode

DROPPED_KEPT = 10_000
_SUCCEEDED = StateCode.SUCCEEDED.value
LOST = "what it printed is lost"


class _Unfinished(Struct, frozen=True, array_like=True):
    why: str
    is_final: bool
    """No older success is to be used, whatever the files say."""
    may_have_started: bool


class _Earlier(Struct, frozen=True, array_like=True):
    """A task of the job that is being read. It has either `run` or `unfinished`."""

    key: TaskKey
    label: bytes
    name: str | None
    """None unless it is from a version of the same workflow."""
    index: int
    spec_id: int
    values: list[bytes]
    run: Run | None
    result: Result | None
    unfinished: _Unfinished | None


class _Reading(NamedTuple):
    reader: JobReader
    output: JobOutput


class Matcher:
    def __init__(self, new: NewTasks, directory: Directory, running: RunningTasks) -> None:
        self._new, self._database = new, new.database
        self._directory = directory
        self._running = running
        self._has_versions = self.has_lost_output = False
        self._has_passed_over = False
        self._is_first = True
        self.dropped: set[bytes] = set()
        """Outputs of tasks that earlier versions of the workflow had, as they had them."""

    def read(self, reader: JobReader, *, is_same: bool) -> bool:
        """Returns whether an older job with the same tasks could have nothing more to tell."""
        self._has_passed_over = False
        if self._new.comparison.is_version(reader.job):
            self._add_dropped(reader.job.lineage.left_behind)
        with JobOutput(self._directory.output(reader.id)) as output:
            reading = _Reading(reader, output)
            # The usual case: the same line again. Its tasks need not be identified one by one.
            if in_place := is_same and self._is_first:
                self._new.match_in_place(self._take_in_place(reading))
            self._is_first = False
            if not self._new.unmatched:
                return True
            for task in self._tasks(reader, but_matched=in_place):
                own = task.run and self._new.find(task.key.identity, task.label)
                if not (own and self._take(reading, task, own)):
                    self._put_aside(task)
            # A success goes to the task with its label first, and only then to an identical one.
            leftovers = self._database.execute("SELECT task FROM leftovers ORDER BY rank, rowid")
            for (stored,) in leftovers:
                self._place(reading, msgpack.decode(stored, type=_Earlier))
        self._database.execute("DELETE FROM leftovers")
        return not (self._has_passed_over or self._new.has_twins)

    def why_unmatched(self, position: int) -> str:
        key, name = self._new.key_at(position), self._new.name_at(position)
        query = "SELECT 1 FROM lost WHERE identity = ?"
        if self.has_lost_output and self._database.execute(query, (key.identity,)).fetchone():
            return LOST
        return self._other_version(key, name) or "it has not succeeded before"

    def without_output(self) -> int:
        """How many tasks are unmatched only because the output of their success is lost."""
        found = self._database.execute(
            "SELECT total(min(n, (SELECT count(*) FROM unmatched WHERE identity = key))) FROM "
            "(SELECT identity AS key, count(*) AS n FROM lost WHERE (job, task) NOT IN used "
            "GROUP BY identity)"
        )
        return int(found.fetchone()[0])

    def _add_dropped(self, outputs: Iterable[bytes]) -> None:
        self.dropped.update(islice(outputs, max(0, DROPPED_KEPT - len(self.dropped))))

    def _take_in_place(self, reading: _Reading) -> Iterator[tuple[int, Run, Result | None]]:
        used = []
        for task, run in self._runs(reading.reader):
            result = task.result if run and not run.running else None
            if run and (result is None or reading.output.is_whole(result)):
                used.append(run.origin)
                yield task.chunk * CHUNK_TASKS + task.offset, run, result
            if len(used) == CHUNK_TASKS:
                self._database.executemany("INSERT INTO used VALUES (?, ?)", used)
                used.clear()
        self._database.executemany("INSERT INTO used VALUES (?, ?)", used)

    def _tasks(self, reader: JobReader, *, but_matched: bool) -> Iterator[_Earlier]:
        """`but_matched` leaves out those that were matched in place."""
        new, job = self._new, reader.job
        directory, is_version = new.comparison.directory_of(job), new.comparison.is_version(job)
        identifier = cache(lambda spec_id: Identifier(reader.spec(spec_id), directory))
        matched = lru_cache(maxsize=1)(new.whys)
        for task, run in self._runs(reader):
            if task.values is None or (but_matched and task.offset in matched(task.chunk)):
                continue
            yield _Earlier(
                new.comparison.key(identifier(task.spec_id), task.index, task.values, task.name),
                new.comparison.label(task.spec, task.index, task.values, task.name),
                task.name if is_version else None,
                task.index,
                task.spec_id,
                task.values,
                run,
                task.result if run and not run.running else None,
                None if run else _unfinished(job, task),
            )

    def _runs(self, reader: JobReader) -> Iterator[tuple[TaskRecord, Run | None]]:
        job = reader.id
        has_graph = self._new.lineage.workflow is not None and reader.job.has_parents
        origins: dict[int, list[Origin]] = {}
        for chunk in reader.chunks():
            tasks = list(reader.tasks([chunk]))
            own, edges = [origin_of(job, task) for task in tasks], {}
            if has_graph:
                origins[chunk], edges = own, reader.parents(chunk)
            for other in {p.chunk for some in edges.values() for p in some if not p.job}:
                origins[other] = origins.get(other) or origins_in(reader, other)
            for task, origin in zip(tasks, own, strict=True):
                parents = [
                    origins[p.chunk][p.offset] for p in edges.get(task.offset, ()) if not p.job
                ]
                yield task, self._run(job, task, origin, parents)

    def _run(self, job: int, task: TaskRecord, origin: Origin, parents: list[Origin]) -> Run | None:
        adopted = None
        if task.values is None:
            return None
        if task.code == _SUCCEEDED and (result := task.result):
            hosts, files = result.hosts, result.outcome.files
        elif running := self._running.get((job, task.chunk, task.offset)):
            if task.code != StateCode.PROCESSING:
                return None
            hosts, files = running.hosts, FileStamps(running.inputs or {})
            adopted = Adopted(job, task.chunk, task.offset, task.index)
        else:
            return None
        host, streams = hosts[0] if hosts else None, streams_of(task.spec, task.index, task.values)
        return Run(job, task.spec_id, origin, host, files, parents, streams, None, adopted)

    def _put_aside(self, task: _Earlier) -> None:
        """Runs are placed first, then unfinished tasks, and last what can only be a version."""
        if self._new.find(task.key.identity):
            rank = 0 if task.run else 1
        elif task.name or task.key.variables:
            rank = 2
        else:
            return
        self._database.execute("INSERT INTO leftovers VALUES (?, ?)", (rank, msgpack.encode(task)))

    def _place(self, reading: _Reading, task: _Earlier) -> None:
        own = self._new.find(task.key.identity, task.label) or self._identical(reading.reader, task)
        if own and task.unfinished:
            self._note_unfinished(reading.reader.job, task.unfinished, own)
        elif own:
            self._has_passed_over |= not self._take(reading, task, own)
        elif task.unfinished and not task.unfinished.may_have_started:
            self._has_passed_over = True
        elif not self._is_used(task):
            self._note_version(reading.reader, task)

    def _identical(self, reader: JobReader, task: _Earlier) -> Unmatched | None:
        """None if the new job still has the labelled task: its run is no other task's."""
        new = self._new
        if (own := new.find(task.key.identity)) is None or new.has_label(own.identity, task.label):
            return None
        chunk, offset = new.chunk(own.position // CHUNK_TASKS), own.position % CHUNK_TASKS
        now, then = new.specs[chunk.spec_id_at(offset)].columns, reader.spec(task.spec_id).columns
        if new.comparison.is_sheet or (now and then):
            # With another label, it is the same task only if it is the same row.
            ours = set(chunk.values(offset, 0)[: len(now)])
            theirs = set(task.values[: len(then) or None])
            if not (ours <= theirs or theirs <= ours):
                self._has_passed_over = True
                return None
        return own

    def _take(self, reading: _Reading, task: _Earlier, own: Unmatched) -> bool:
        run = task.run
        assert run is not None
        if task.result and not reading.output.is_whole(task.result):
            self.has_lost_output = True
            self._database.execute(
                "INSERT OR IGNORE INTO lost VALUES (?, ?, ?)", (*run.origin, own.identity)
            )
            return False
        # A success counts once, however many jobs have inherited it.
        added = self._database.execute("INSERT OR IGNORE INTO used VALUES (?, ?)", run.origin)
        if not added.rowcount:
            return False
        doubt = own.doubt
        if self._has_versions and not doubt:
            doubt = self._other_version(task.key, self._new.name_at(own.position), task.name)
        self._new.match(own, replace(run, doubt=doubt) if doubt else run, task.result)
        return True

    def _is_used(self, task: _Earlier) -> bool:
        query = "SELECT 1 FROM used WHERE job = ? AND task = ?"
        return bool(task.run and self._database.execute(query, task.run.origin).fetchone())

    def _note_unfinished(self, job: Job, task: _Unfinished, own: Unmatched) -> None:
        # A resumed job has already found it stale, and a stamp is all that could show otherwise.
        is_undone = own.files == Files.SOME or (
            own.files == Files.NOTHING and job.lineage.is_resumed
        )
        if task.is_final or (task.may_have_started and is_undone):
            self._new.must_run(own, task.why)
            return
        self._has_passed_over = True
        if task.may_have_started and own.files == Files.OUTPUTS:
            self._new.add_doubt(own, task.why)

    def _note_version(self, reader: JobReader, task: _Earlier) -> None:
        roles = []
        if task.key.variables:
            names = (os.fsdecode(name) for name, _ in task.key.variables)
            named = " or ".join(name if name.endswith("()") else "$" + name for name in names)
            if task.key.variables[0][0] == SCRIPT:
                named = "text of the script, or other values of the variables that it names"
            roles.append(
                (task.key.without_variables, f"job {reader.id} ran it with another {named}")
            )
        if task.name:
            what = "another command, env or cwd"
            roles.append((task.name.encode(), f"job {reader.id} ran it with {what}"))
            self._add_dropped(paths_of(reader.spec(task.spec_id).outputs, task.index, task.values))
        self._database.executemany("INSERT OR IGNORE INTO versions VALUES (?, ?)", roles)
        self._has_versions |= bool(roles)

    def _other_version(self, key: TaskKey, *names: str | None) -> str | None:
        """Says so, if one of the jobs read so far has run something else in this task's role."""
        roles = [key.without_variables] * bool(key.variables) + [n.encode() for n in names if n]
        query = "SELECT why FROM versions WHERE role = ?"
        found = (self._database.execute(query, (role,)).fetchone() for role in roles)
        return next((why for (why,) in filter(None, found)), None)


def _unfinished(job: Job, task: TaskRecord) -> _Unfinished:
    lineage, has_run = job.lineage, bool(task.attempts)
    after = bisect.bisect(lineage.redo, task.index, key=lambda span: span[0])
    if after and task.index < lineage.redo[after - 1][1]:
        return _Unfinished(f"job {job.id} was to --redo it, and has not", True, True)
    why = f"it {'failed' if task.code == StateCode.FAILED else 'did not finish'} in job {job.id}"
    if task.chunk * CHUNK_TASKS + task.offset in job.adopted and not has_run:
        return _Unfinished(why, False, False)
    was_ready = task.code not in (StateCode.WAITING, StateCode.SKIPPED)
    # The first release does not tell, and its successes are to count as they did.
    may_have_started = has_run or (
        was_ready and job.epoch is not None and not job.has_every_attempt
    )
    return _Unfinished(why, lineage.is_resumed and not lineage.has_stale, may_have_started)
