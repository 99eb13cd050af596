"""Picks, by their outlines, the earlier jobs that `--resume` has to read.

An outline only ever rules a job out. Whether a task is the same as another is decided by reading
both, and a job that has no outline is always read.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from matrix.client.query.jobs import JobReader, Table, job_outlines, read_job
from matrix.client.session import Session
from matrix.client.submit.after import dependants
from matrix.client.submit.matching import Matcher
from matrix.client.submit.outline import (
    identities,
    outline_of,
    settled_outline_of,
    successes,
    template_in_common,
)
from matrix.model.records import Outline
from matrix.model.requests import CATALOGUE, PutOutlines

OUTLINES_PER_REQUEST = 256


class EarlierJobs:
    """It writes outlines only with `may_write`, and to a cluster that is up."""

    def __init__(self, table: Table, matcher: Matcher, *, may_write: bool) -> None:
        self._table = table
        self._matcher = matcher
        self._session = (
            table if may_write and isinstance(table, Session) and table.has_our_format else None
        )
        outlines = job_outlines(table)
        unknown = (read_job(table, job) for job, outline in outlines.items() if outline is None)
        outlines |= self._store((one.id, outline_of(one)) for one in filter(None, unknown))
        self._followers = {
            job: outline for job, outline in outlines.items() if not outline or outline.earlier_jobs
        }
        self._candidates = {
            job: outline for job, outline in outlines.items() if matcher.may_want(outline)
        }
        """Oldest first."""
        self._spent: set[bytes] = set()
        """The digests of outlines none of whose tasks is still unmatched."""

    def unsettled(self, also: Collection[int]) -> list[JobReader]:
        """Those that have a task in common with the new job, oldest first.

        The jobs in `also` are considered even if they are settled.
        """
        jobs = {job for job, one in self._candidates.items() if not (one and one.is_settled)}
        found = []
        for job in sorted(jobs.union(also)):
            if (reader := read_job(self._table, job)) and self.overlaps(reader):
                found.append(reader)
            else:
                self._candidates.pop(job, None)
        return found

    def overlaps(self, reader: JobReader) -> bool:
        """Whether the job has a task that is among the new job's unmatched ones."""
        return self._is_comparable(reader) and any(
            self._matcher.wants(task)
            for spec, chunk in reader.all_inputs()
            for task in identities(spec, chunk)
        )

    def dependants(self, job: int) -> list[JobReader]:
        return dependants(self._table, job, self._followers)

    def settle(self, readers: Iterable[JobReader]) -> None:
        """Each of these jobs has succeeded, or is superseded and has ended."""
        self._candidates |= self._store((one.id, settled_outline_of(one)) for one in readers)

    def with_successes(self) -> Iterator[JobReader]:
        """Newest first, those with a success of a task that is unmatched when its turn comes."""
        for job, outline in reversed(self._candidates.items()):
            if not self._matcher.unmatched:
                return
            if (outline and outline.digest in self._spent) or not self._matcher.may_want(outline):
                continue
            if (reader := read_job(self._table, job)) and self._has_success(reader, outline):
                yield reader

    def _has_success(self, reader: JobReader, outline: Outline | None) -> bool:
        if not self._is_comparable(reader):
            return False
        seen = 0
        for chunk, chosen in successes(reader):
            if any(map(self._matcher.wants, identities(reader.spec(chunk.spec_id), chunk, chosen))):
                return True
            seen += sum(chosen)
        # Otherwise another job with this digest may have succeeded where this one has not.
        if outline and seen == outline.tasks:
            self._spent.add(outline.digest)
        return False

    def _is_comparable(self, reader: JobReader) -> bool:
        if reader.job.open_in_epoch is not None:
            return False
        may_meet = self._matcher.template.may_meet
        # The job's own spec is at hand, and any others cost a request.
        return may_meet(template_in_common([reader.job.spec])) or may_meet(
            template_in_common(reader.specs())
        )

    def _store(self, outlines: Iterator[tuple[int, Outline]]) -> dict[int, Outline]:
        """Returns what it has stored. If it may not write, it does not make the outlines either."""
        stored: dict[int, Outline] = {}
        while self._session and (some := dict(islice(outlines, OUTLINES_PER_REQUEST))):
            self._session.call(CATALOGUE, PutOutlines(some))
            stored |= some
        return stored
