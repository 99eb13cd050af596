"""The home of jobs' records: releases their chunks, sums their counts, and broadcasts cancels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import zip_longest

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.home.adoption import AdoptedCounts
from matrix.home.announcements import Announcements
from matrix.home.assignment import plan_assignment
from matrix.model.job import CHUNK_TASKS, JobSpec
from matrix.model.overrides import MAX_VARIANTS, RetryScope
from matrix.model.peer_messages import ActiveJob, Cancelled, Retried, Widened
from matrix.model.records import Cancels, ChunkCounts, Job, Summary
from matrix.model.requests import (
    CATALOGUE,
    Cancel,
    Close,
    Commit,
    ExcludeNode,
    Forget,
    GetSpec,
    Override,
    PollOverrides,
    PollSummary,
    PutCounts,
    PutSpecs,
    Release,
    Retry,
    SetSettled,
    SpecAndCancels,
    Widen,
)
from matrix.model.resources import CORES
from matrix.model.states import AfterState
from matrix.peers import Peers
from zht.errors import Refused
from zht.service import Partition, Wait


class JobHome:
    def __init__(self, partition: Partition, peers: Peers, adopted: AdoptedCounts) -> None:
        self.adopted = adopted
        self._partition = partition
        self._peers = peers
        self._awaiting_earlier: set[int] = set()
        """Jobs whose --after or --after-any this home is polling for."""
        self._is_lost = False
        self.announcements = Announcements(partition, peers)

    def on_gain(self) -> None:
        """Release again: the last primary may have died before its Releases were answered."""
        for job, _ in self._active():
            if job.open_in_epoch in (None, self._peers.cluster.epoch):
                self._release(job)
            else:
                self.cancel(Cancel(job.id))  # Its futures ended with their cluster.
        self.on_view()

    def on_loss(self) -> None:
        self._is_lost = True
        self.adopted.close()

    def on_view(self) -> None:
        self.announcements = Announcements(self._partition, self._peers)
        for job, _ in self._active():
            self.announcements.announce(job)
            if job.cancels != Cancels():
                self._broadcast_cancels(job)
            if job.is_widened:
                self._broadcast_eligibility(job)

    def active_jobs(self) -> Iterator[ActiveJob]:
        for job, summary in self._active():
            has_ready = summary.total > summary.done + summary.waiting and job.after_state == "open"
            may_grow = summary.is_open or summary.waiting > 0 or job.after_state == "closed"
            may_run = not job.overrides.is_held
            yield ActiveJob(job.id, job.eligibility, may_run and has_ready, may_run and may_grow)

    def permit_limit(self, job: int, submitted: int) -> int:
        """How many permits may be out. Adopted attempts count against --jobs, and have none."""
        return self.announcements.permit_limit(job, submitted) - self.adopted.of(job)

    def commit(self, request: Commit) -> None:
        tasks, pilots = sum(request.layout.sizes), self._peers.pilots
        capacities = {
            name: capacity
            for pilot, nodes in pilots.values()
            if request.job.eligibility.admits(pilot, request.job.id, pilots)
            for name, capacity in nodes.items()
        }
        assignment = plan_assignment(request.job, tasks, capacities)
        job = replace(request.job, assignment=assignment, submitted=self._peers.unix_time)
        job = replace(job, epoch=self._peers.cluster.epoch)
        if job.spec.after or job.spec.after_any:
            job = replace(job, after_state="closed")
        cores = {name: capacity[CORES] for name, capacity in capacities.items()}
        hosts = dict(zip(cores, self._peers.host_names(cores), strict=True))
        self._put(keys.layout(job.id), replace(request.layout, cores=cores, hosts=hosts))
        self._put(keys.record(job.id), job)
        self._save_summary(job.id, Summary(tasks, is_open=job.open_in_epoch is not None))
        self._release(job)

    def put_specs(self, request: PutSpecs) -> None:
        for spec_id, spec in request.specs.items():
            self._put(keys.spec(request.job, spec_id), spec)

    def get_spec(self, request: GetSpec) -> SpecAndCancels | None:
        if (job := keys.load(self._partition, keys.record(request.job), Job)) is None:
            return None
        base = job.overrides.variant(request.spec_id).base
        spec = keys.load(self._partition, keys.spec(job.id, base), JobSpec) if base else job.spec
        if spec is None:
            return None
        return SpecAndCancels(spec, job.cancels, job.eligibility, job.overrides)

    def close(self, request: Close) -> None:
        _, summary = self._load(request.job)
        if summary.is_open:
            total = max(summary.total, request.total)
            closed = replace(summary, version=summary.version + 1, total=total, is_open=False)
            self._save_summary(request.job, closed)

    def poll_summary(self, request: PollSummary, *, resent: bool) -> Summary | Wait | None:
        summary = keys.load(self._partition, keys.summary(request.job), Summary)
        if summary is not None and summary.version <= request.version and not resent:
            return Wait(keys.summary(request.job))
        return summary

    def cancel(self, request: Cancel) -> None:
        job, _ = self._load(request.job)
        if request.only_queued:
            cancels = Cancels(queued=job.generation)
        elif request.position is None:
            cancels = Cancels(job=job.generation, spared=request.spared)
            self.close(Close(job.id, 0))
            if job.cancels.job < job.generation:
                is_whole = job.epoch == self._peers.cluster.epoch and not self._peers.view.departed
                job = replace(job, has_every_attempt=is_whole)
        else:
            cancels = Cancels(
                tasks=dict.fromkeys((request.position, *request.more), job.generation)
            )
        self._add_cancels(replace(job, superseded=job.superseded or request.supersede), cancels)

    def retry(self, request: Retry) -> None:
        job, summary = self._load(request.job)
        if job.superseded:
            raise Refused(f"a resumed job has taken over the tasks of job {job.id}: retry that one")
        if job.open_in_epoch is not None:
            raise Refused(f"job {job.id} belongs to a Python program, which alone can repeat it")
        overrides, scope = job.overrides, RetryScope(request.only, {}, request.failures_left)
        if request.spec_ids:
            overrides, spec_ids = overrides.with_variants(request.spec_ids, request.limits)
            scope = replace(scope, spec_ids=spec_ids)
        if len(overrides.variants) > MAX_VARIANTS:
            raise Refused(f"job {job.id} has had too many different limits: use --resume")
        # A chunk's home may see only the later of two Releases.
        if summary.behind and not scope == job.retry_scope == RetryScope():
            raise Refused(f"another retry of job {job.id} is under way: repeat the command")
        job = replace(job, overrides=overrides, retry_scope=scope)
        self.announcements.announce(job)
        self._save_summary(job.id, replace(summary, version=summary.version + 1, behind=job.chunks))
        if job.spec.max_fails is not None:
            self._partition.after_commit(partial(self._peers.broadcast, Retried(job.id)))
        # An --after that has failed is looked at again: the earlier job may have been retried.
        after_state: AfterState = "open" if job.after_state == "open" else "closed"
        self._revise(
            replace(
                job, generation=job.generation + 1, after_state=after_state, has_every_attempt=False
            )
        )

    def override(self, request: Override) -> None:
        job, _ = self._load(request.job)
        job = replace(job, overrides=job.overrides.changed(request.change))
        self._put(keys.record(job.id), job)
        self.adopted.watch(job)
        self.announcements.announce(job)

    def poll_overrides(self, request: PollOverrides, *, resent: bool) -> bool | Wait:
        self.announcements.announce(self._load(request.job)[0])
        if self.announcements.is_confirmed(request.job):
            return True
        return False if resent else Wait(keys.record(request.job))

    def widen(self, request: Widen) -> None:
        job, _ = self._load(request.job)
        job = replace(job, eligibility=job.eligibility | request.eligibility, is_widened=True)
        self._put(keys.record(job.id), job)
        self._broadcast_eligibility(job)

    def exclude_node(self, request: ExcludeNode) -> None:
        job = keys.load(self._partition, keys.record(request.job), Job)
        if job is None:
            return
        # A node of an earlier epoch may have had the same name on another host.
        known = list(zip_longest(job.excluded_nodes, job.excluded_hosts, fillvalue=""))
        if (request.node, request.host) not in known:
            nodes, hosts = zip(*known, (request.node, request.host), strict=True)
            self._put(keys.record(job.id), replace(job, excluded_nodes=nodes, excluded_hosts=hosts))

    def forget(self, request: Forget) -> None:
        """Without its record a job does not exist; the client then erases the rest."""
        if self._partition.get(keys.active_job(request.job)) is not None:
            raise Refused(f"job {request.job} is not finished: cancel it first")
        self._partition.remove(keys.record(request.job))
        self._partition.remove(keys.summary(request.job))

    def put_counts(self, request: PutCounts) -> None:
        if self._partition.get(keys.summary(request.job)) is None:
            return
        job, before = self._load(request.job)
        summary = before
        for counts in request.counts:
            summary = self._add_counts(job, summary, counts)
        if summary is before:
            return
        self._save_summary(job.id, summary)
        if job.open_in_epoch is None and summary.has_succeeded != before.has_succeeded:
            # If this home dies first, the next `--resume` that meets the job reads and settles it.
            settled = SetSettled(job.id, summary.has_succeeded)
            self._partition.after_commit(
                partial(self._peers.call, CATALOGUE, settled, lambda _: None)
            )
        failures = summary.failed - job.retry_scope.failures_left
        too_many = job.spec.max_fails is not None and failures >= job.spec.max_fails
        if too_many and not summary.behind and job.cancels.queued < job.generation:
            self._add_cancels(job, Cancels(queued=job.generation))

    def _add_counts(self, job: Job, summary: Summary, new: ChunkCounts) -> Summary:
        key = keys.chunk_counts(job.id, new.chunk)
        old = keys.load(self._partition, key, ChunkCounts) or ChunkCounts(new.chunk)
        if new.version <= old.version:
            return summary
        new = replace(new, stamp=summary.version + 1)
        self._partition.remove(keys.counts_by_stamp(job.id, old.stamp))
        self._put(keys.counts_by_stamp(job.id, new.stamp), new)
        self._put(key, new)
        counted = summary.counted + new.size - old.size
        return Summary(
            max(summary.total, counted),
            new.stamp,
            summary.succeeded + new.succeeded - old.succeeded,
            summary.failed + new.failed - old.failed,
            summary.cancelled + new.cancelled - old.cancelled,
            summary.behind - (old.generation < job.generation == new.generation),
            summary.skipped + new.skipped - old.skipped,
            summary.waiting + new.waiting - old.waiting,
            summary.is_open,
            counted,
        )

    def _add_cancels(self, job: Job, cancels: Cancels) -> None:
        job = replace(job, cancels=job.cancels | cancels)
        if job.has_parents or job.adopted or job.after_state == "closed":
            self._revise(job)  # Waiting tasks have no holder, so their homes must cancel them.
        else:
            self._put(keys.record(job.id), job)
        self._broadcast_cancels(job)

    def _broadcast_cancels(self, job: Job) -> None:
        """Only a task's holder ends it, so a cancelled task is dead before it can be retried."""
        self._partition.after_commit(partial(self._peers.broadcast, Cancelled(job.id, job.cancels)))

    def _broadcast_eligibility(self, job: Job) -> None:
        widened = Widened(job.id, job.eligibility)
        self._partition.after_commit(partial(self._peers.broadcast, widened))

    def _revise(self, job: Job) -> None:
        job = replace(job, revision=job.revision + 1)
        self._put(keys.record(job.id), job)
        self._release(job)

    def _release(self, job: Job) -> None:
        """Once our writes are replicated, send a Release wherever the job may have a chunk."""
        partitions = self._peers.view.partitions
        if job.open_in_epoch is None:
            homes = min(job.chunks, partitions)
        else:
            # An open job's chunks may be anywhere, and a home with no Release assumes revision 0.
            homes = partitions if job.revision else 0

        def send() -> None:
            release = Release(
                job.id,
                job.revision,
                job.generation,
                job.spec.entry,
                job.after_state,
                job.cancels,
                job.assignment,
            )
            scope, only = job.retry_scope, job.retry_scope.only
            adopted = _by_home(job.adopted, partitions)
            for chunk in range(homes):
                its_chunks = range(chunk, job.chunks, partitions)
                its_own = replace(
                    release,
                    adopted={position: job.adopted[position] for position in adopted[chunk]},
                    retry_scope=replace(
                        scope, only=only and {one: only[one] for one in its_chunks if one in only}
                    ),
                )
                self._peers.call(self._peers.home_of(job.id, chunk), its_own, lambda _: None)

        self._partition.after_commit(send)
        self.adopted.watch(job)
        if job.after_state == "closed" and job.id not in self._awaiting_earlier:
            self._awaiting_earlier.add(job.id)
            self._await_earlier(job, [*job.spec.after, *job.spec.after_any], version=-1)

    def _await_earlier(self, job: Job, earlier: list[int], version: int) -> None:
        """Long-poll each of the `earlier` jobs until it has finished, one after another."""

        def on_summary(summary: Summary | None) -> None:
            if self._is_lost or self._partition.get(keys.active_job(job.id)) is None:
                self._awaiting_earlier.remove(job.id)
            elif summary is not None and not summary.is_finished:
                self._await_earlier(job, earlier, summary.version)
            elif earlier[0] in job.spec.after and not (summary and summary.has_succeeded):
                self._end_await(job.id, "failed")
            elif earlier[1:]:
                self._await_earlier(job, earlier[1:], version=-1)
            else:
                self._end_await(job.id, "open")

        self._peers.call(
            self._peers.home_of(earlier[0]), PollSummary(earlier[0], version), on_summary
        )

    def _end_await(self, job: int, after_state: AfterState) -> None:
        self._awaiting_earlier.remove(job)
        self._revise(replace(self._load(job)[0], after_state=after_state))

    def _save_summary(self, job: int, summary: Summary) -> None:
        self._put(keys.summary(job), summary)
        if summary.is_finished:
            self._partition.remove(keys.active_job(job))
        else:
            self._partition.put(keys.active_job(job), b"")
        self._partition.wake(keys.summary(job))

    def _active(self) -> Iterator[tuple[Job, Summary]]:
        for key, _ in list(self._partition.scan(keys.ACTIVE_JOBS)):
            yield self._load(keys.job_in(key) or 0)

    def _load(self, job: int) -> tuple[Job, Summary]:
        record = keys.load(self._partition, keys.record(job), Job)
        summary = keys.load(self._partition, keys.summary(job), Summary)
        if record is None or summary is None:
            raise Refused(f"there is no job {job}")
        return record, summary

    def _put(self, key: bytes, record: object) -> None:
        self._partition.put(key, msgpack.encode(record))


def _by_home(positions: Iterable[int], partitions: int) -> defaultdict[int, list[int]]:
    """By the first chunk that has the same home."""
    found = defaultdict(list)
    for position in positions:
        found[position // CHUNK_TASKS % partitions].append(position)
    return found
