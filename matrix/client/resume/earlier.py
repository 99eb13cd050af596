"""Picks, by their outlines, the earlier jobs that `--resume` has to read.

An outline only ever rules a job out. Whether a task is the same as another is decided by reading
both, and a job that has no outline is always read.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import cache, partial
from itertools import islice

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.query.jobs import job_outlines
from matrix.client.query.reader import JobReader, Table, read_job
from matrix.client.resume.matching import Matcher
from matrix.client.resume.new_tasks import NewTasks, outputs_in
from matrix.client.session import Session
from matrix.client.submit.after import dependants
from matrix.client.submit.identity import Identifier
from matrix.client.submit.outline import outline_of, template_in_common
from matrix.home import keys
from matrix.model.job import JobSpec
from matrix.model.records import Outline
from matrix.model.requests import CATALOGUE, PutOutlines

OUTLINES_PER_REQUEST = 256


class EarlierJobs:
    """It writes outlines only with `may_write`, and to a cluster that is up."""

    def __init__(self, table: Table, new: NewTasks, *, may_write: bool) -> None:
        self._table = table
        self._new = new
        self._session = (
            table if may_write and isinstance(table, Session) and table.has_our_format else None
        )
        self._outlines = outlines = job_outlines(table)
        unknown = (read_job(table, job) for job, outline in outlines.items() if outline is None)
        outlines |= self._store((one.id, outline_of(one)) for one in filter(None, unknown))
        self._followers = {
            job: outline for job, outline in outlines.items() if not outline or outline.earlier_jobs
        }
        self.rivals: list[int] = []
        """Unfinished jobs of the same workflow file, with no task or output in common."""
        self._identifier = cache(self._new_identifier)
        self._outputs_of = cache(self._read_outputs)
        self._writers_after = cache(self._find_writers)

    def unsettled(self, also: Collection[int]) -> list[JobReader]:
        """Those that have a task or an output in common with the new job, oldest first.

        The jobs in `also` are considered even if they are settled, but only for their tasks.
        """
        unsettled = (one for one in self._outlines.items() if not (one[1] and one[1].is_settled))
        jobs, writers = set(also), set()
        for job, outline in unsettled:
            if outline and outline.has_outputs and self._new.has_outputs and job not in also:
                writers.add(job)
            if job in writers or self._new.may_want(outline):
                jobs.add(job)
        readers = filter(None, map(partial(read_job, self._table), sorted(jobs)))
        found = []
        for reader in readers:
            if self.overlaps(reader) or (
                reader.id in writers and self._new.has_any_output(self._read_outputs(reader.id))
            ):
                found.append(reader)
            elif self._new.comparison.is_version(reader.job) and not reader.summary().is_finished:
                self.rivals.append(reader.id)
        return found

    def overlaps(self, reader: JobReader) -> bool:
        """Whether the job has a task that is among the new job's unmatched ones."""
        if self._new.is_same(self._outlines.get(reader.id)):
            return self._new.total > 0
        return self._is_comparable(reader) and any(
            self.is_wanted(reader, number, offset)
            for number, chunk in reader.all_inputs()
            for offset in range(len(chunk))
        )

    def is_wanted(self, reader: JobReader, number: int, offset: int) -> bool:
        chunk, indexes = reader.inputs(number)
        identifier, index = self._identifier(reader, chunk.spec_id_at(offset)), indexes[offset]
        name = chunk.names[offset] if chunk.names else None
        key = self._new.comparison.key(identifier, index, chunk.values(offset, index), name)
        return self._new.find(key.identity) is not None

    def dependants(self, job: int) -> list[JobReader]:
        return dependants(self._table, job, self._followers)

    def settle(self, jobs: Iterable[int]) -> None:
        """Each of these has succeeded, or is superseded and has ended."""
        outlines = ((job, self._outlines.get(job)) for job in jobs)
        self._store((job, replace(one, is_settled=True)) for job, one in outlines if one)

    def match(self, matcher: Matcher) -> None:
        spent: set[bytes] = set()
        for job in reversed(self._outlines):
            if not self._new.unmatched:
                return
            outline = self._outlines[job]
            if (outline and outline.digest in spent) or not self._new.may_want(outline):
                continue
            reader = read_job(self._table, job)
            if not (reader and self._is_comparable(reader)):
                continue
            if matcher.read(reader, is_same=self._new.is_same(outline)) and outline:
                spent.add(outline.digest)

    def other_writer(self, job: int, output: bytes) -> str | None:
        """Says so, if a job after this one may have written to the output."""
        for later in self._writers_after(job):
            if later not in self._outlines:
                return f"job {later} may have written it, and is forgotten"
            if output in self._outputs_of(later):
                return f"job {later} has it as an output too"
        return None

    def _find_writers(self, job: int) -> list[int]:
        last = msgpack.decode(self._table.get(CATALOGUE, keys.LAST_ID) or b"\0")
        later = ((one, self._outlines.get(one)) for one in range(job + 1, last + 1))
        return [
            n
            for n, outline in later
            if n not in self._outlines or (outline and outline.has_outputs)
        ]

    def _read_outputs(self, job: int) -> set[bytes]:
        if (reader := read_job(self._table, job)) is None:
            return set()  # It is not committed yet, as the new job itself is not.
        directory = self._new.comparison.directory_of(reader.job)
        return {
            path
            for _, chunk in reader.all_inputs()
            for path in outputs_in(chunk, reader.spec, directory)
        }

    def _new_identifier(self, reader: JobReader, spec_id: int) -> Identifier:
        return Identifier(reader.spec(spec_id), self._new.comparison.directory_of(reader.job))

    def _is_comparable(self, reader: JobReader) -> bool:
        if (job := reader.job).open_in_epoch is not None:
            return False
        if self._new.comparison.is_version(job):
            return True

        def may_meet(specs: list[JobSpec]) -> bool:
            moved = [
                replace(spec, directory=self._new.comparison.directory_of(job)) for spec in specs
            ]
            return self._new.template.may_meet(template_in_common(moved))

        # The job's own spec is at hand, and any others cost a request.
        return may_meet([job.spec]) or may_meet(reader.specs())

    def _store(self, outlines: Iterator[tuple[int, Outline]]) -> dict[int, Outline]:
        """Returns what it has stored. If it may not write, it does not make the outlines either."""
        stored: dict[int, Outline] = {}
        while self._session and (some := dict(islice(outlines, OUTLINES_PER_REQUEST))):
            self._session.call(CATALOGUE, PutOutlines(some))
            stored |= some
        return stored
