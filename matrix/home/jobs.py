"""The home of jobs' records: releases their chunks, adds up their counts, and spreads cancels."""

from collections.abc import Iterator
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.model.parcels import Cancelled
from matrix.model.records import Cancels, Job, Summary, Tally
from matrix.model.requests import Await, Cancel, Commit, Forget, Release, Retry, Tallies
from matrix.peers import Peers
from zht.errors import Refused
from zht.service import Partition, Wait


class JobHome:
    def __init__(self, partition: Partition, peers: Peers) -> None:
        self._partition = partition
        self._peers = peers

    def on_gain(self) -> None:
        """The last primary may have died before its notices were answered."""
        for job in self._active():
            self._release(job)
        self.on_view()

    def on_view(self) -> None:
        for job in self._active():
            if job.cancels != Cancels():
                self._spread_cancels(job)

    def commit(self, request: Commit) -> None:
        job = request.job
        self._put(keys.layout(job.id), request.layout)
        self._put(keys.record(job.id), job)
        self._save_summary(job.id, Summary(total=sum(request.layout.sizes)))
        self._release(job)

    def wait(self, request: Await, *, resent: bool) -> Summary | Wait | None:
        summary = keys.load(self._partition, keys.summary(request.job), Summary)
        if summary is not None and summary.version <= request.version and not resent:
            return Wait(keys.summary(request.job))
        return summary

    def cancel(self, request: Cancel) -> None:
        job, _ = self._load(request.job)
        if request.position is None:
            cancels = Cancels(job=job.generation)
        else:
            cancels = Cancels(tasks={request.position: job.generation})
        self._add_cancels(replace(job, superseded=job.superseded or request.supersede), cancels)

    def retry(self, request: Retry) -> None:
        job, summary = self._load(request.job)
        if job.superseded:
            raise Refused(f"a resumed job has taken over the tasks of job {job.id}: retry that one")
        job = replace(job, generation=job.generation + 1)
        self._put(keys.record(job.id), job)
        self._save_summary(job.id, replace(summary, version=summary.version + 1, behind=job.chunks))
        self._release(job)

    def forget(self, request: Forget) -> None:
        """Without its record a job does not exist; the client then erases the rest."""
        if self._partition.get(keys.active(request.job)) is not None:
            raise Refused(f"job {request.job} is not finished: cancel it first")
        self._partition.remove(keys.record(request.job))
        self._partition.remove(keys.summary(request.job))

    def on_tallies(self, request: Tallies) -> None:
        if self._partition.get(keys.record(request.job)) is None:
            return
        job, before = self._load(request.job)
        summary = before
        for tally in request.tallies:
            summary = self._count(job, summary, tally)
        if summary is before:
            return
        self._save_summary(job.id, summary)
        too_many = job.spec.max_fails is not None and summary.failed >= job.spec.max_fails
        if too_many and not summary.behind and job.cancels.queued < job.generation:
            self._add_cancels(job, Cancels(queued=job.generation))

    def _count(self, job: Job, summary: Summary, new: Tally) -> Summary:
        old = keys.load(self._partition, keys.tally(job.id, new.chunk), Tally) or Tally(new.chunk)
        if new.version <= old.version:
            return summary
        new = replace(new, stamp=summary.version + 1)
        self._partition.remove(keys.news(job.id, old.stamp))
        self._put(keys.news(job.id, new.stamp), new)
        self._put(keys.tally(job.id, new.chunk), new)
        return Summary(
            summary.total,
            new.stamp,
            summary.succeeded + new.succeeded - old.succeeded,
            summary.failed + new.failed - old.failed,
            summary.cancelled + new.cancelled - old.cancelled,
            summary.behind - (old.generation < job.generation == new.generation),
        )

    def _add_cancels(self, job: Job, cancels: Cancels) -> None:
        job = replace(job, cancels=job.cancels | cancels)
        self._put(keys.record(job.id), job)
        self._spread_cancels(job)

    def _spread_cancels(self, job: Job) -> None:
        """Only a task's holder ends it, so a cancelled task is dead before it can be retried."""
        self._partition.after_commit(partial(self._peers.broadcast, Cancelled(job.id, job.cancels)))

    def _release(self, job: Job) -> None:
        def send() -> None:
            notice = Release(job.id, job.generation, job.spec.entry)
            for chunk in range(min(job.chunks, self._peers.view.partitions)):
                self._peers.call(self._peers.home_of(job.id, chunk), notice, lambda _: None)

        self._partition.after_commit(send)

    def _save_summary(self, job: int, summary: Summary) -> None:
        self._put(keys.summary(job), summary)
        if summary.is_finished:
            self._partition.remove(keys.active(job))
        else:
            self._partition.put(keys.active(job), b"")
        self._partition.wake(keys.summary(job))

    def _active(self) -> Iterator[Job]:
        for key, _ in list(self._partition.scan(keys.ACTIVE_JOBS)):
            yield self._load(keys.job_in(key) or 0)[0]

    def _load(self, job: int) -> tuple[Job, Summary]:
        record = keys.load(self._partition, keys.record(job), Job)
        summary = keys.load(self._partition, keys.summary(job), Summary)
        if record is None or summary is None:
            raise Refused(f"there is no job {job}")
        return record, summary

    def _put(self, key: bytes, record: object) -> None:
        self._partition.put(key, msgpack.encode(record))
