"""A job together with those whose unfinished work it has carried on, as if all were one."""

import math
from collections.abc import Iterator

from matrix.client.query.reader import JobReader
from matrix.home.allocations.holdings import MOST_LAG_S
from matrix.model.policies import Holding
from matrix.model.records import Job, Result


class Campaign:
    """A job that has carried on no other is a campaign by itself."""

    def __init__(self, reader: JobReader) -> None:
        self._id, earlier = reader.id, reader.job.lineage.campaign
        self._jobs = {reader.id, *earlier}
        self._readers = [*filter(None, map(reader.related, earlier)), reader]
        self._ended: dict[int, float] = {}
        self._shifts: dict[int, float] = {}
        """Both are by job: when its last attempt ended, and how long nothing had run before it."""
        self.gaps_s = 0.0
        """The time between the jobs, which `place` leaves out."""
        until = math.inf
        for began, ended, job in sorted(self._spans(reader) if earlier else ()):
            self.gaps_s += max(0.0, began - until)
            until = max(ended, until) if self._shifts else ended
            self._shifts[job] = self.gaps_s

    def covers(self, result: Result) -> bool:
        return result.origin is None or result.origin[0] in self._jobs

    def place(self, result: Result, started: float, ended: float) -> tuple[float, float]:
        """An attempt's times, as if each job had begun when the one before it ended."""
        job = self._job_of(result)
        self._ended[job], shift = max(ended, self._ended.get(job, 0.0)), self._shifts.get(job, 0.0)
        return started - shift, ended - shift

    def nodes(self) -> tuple[dict[str, int], dict[str, str]]:
        """The most cores that each node has had, and its latest host."""
        cores: dict[str, int] = {}
        hosts: dict[str, str] = {}
        for layout in (reader.layout() for reader in self._readers):
            cores |= {node: max(count, cores.get(node, 0)) for node, count in layout.cores.items()}
            hosts |= layout.hosts
        return cores, hosts

    def holdings(self, holdings: list[Holding], *, is_finished: bool) -> list[Holding]:
        """Those that served the campaign. Call it once every attempt has been placed."""
        found: dict[str, Holding] = {}
        for job in (reader.job for reader in self._readers):
            ended = self._ended.get(job.id, 0.0 if job.id == self._id else job.submitted)
            is_over = is_finished or job.id != self._id
            found |= {
                one.pilot: one for one in _serving(job, holdings, ended if is_over else math.inf)
            }
        return list(found.values())

    def _job_of(self, result: Result) -> int:
        return result.origin[0] if result.origin else self._id

    def _spans(self, reader: JobReader) -> Iterator[tuple[float, float, int]]:
        """Each job's first start and last end."""
        spans: dict[int, tuple[float, float]] = {}
        batches = (batch for chunk in reader.chunks() for batch in reader.batches(chunk))
        for result in (one for batch in batches for one in batch if self.covers(one)):
            began, ended = spans.get(job := self._job_of(result), (math.inf, 0.0))
            spans[job] = min(began, result.outcome.started), max(ended, result.outcome.ended)
        return ((*span, job) for job, span in spans.items())


def _serving(job: Job, holdings: list[Holding], ended: float) -> list[Holding]:
    ours = [one for one in holdings if one.began <= ended and one.ended >= job.submitted]
    if not job.eligibility.owner or job.eligibility.is_queued:
        return ours
    named = {job.eligibility.owner, *job.eligibility.helpers}
    # After its own pilots, any others may have gone on with it.
    until = max((one.ended for one in ours if one.pilot in named), default=0.0)
    return [one for one in ours if one.pilot in named or until + MOST_LAG_S < min(ended, one.ended)]
