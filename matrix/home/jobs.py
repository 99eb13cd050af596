"""The home of jobs' records: releases their chunks, sums their counts, and broadcasts cancels."""

from collections.abc import Iterator
from functools import partial
from hashlib import blake2b
from itertools import zip_longest

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.home.adoption import AdoptedCounts
from matrix.home.announcements import Announcements
from matrix.home.assignment import plan_assignment
from matrix.home.durable import reopened
from matrix.home.families import Families
from matrix.home.releases import releases_of
from matrix.home.summaries import with_counts
from matrix.model.job import CHUNK_TASKS, MAX_SPECS, JobSpec
from matrix.model.overrides import MAX_VARIANTS, Overrides, RetryScope
from matrix.model.peer_messages import ActiveJob, Cancelled, Retried, Widened
from matrix.model.records import Cancels, ChunkCounts, Job, Layout, Summary
from matrix.model.requests import (
    CATALOGUE,
    AddSpec,
    Attach,
    Cancel,
    CancelIfOpen,
    Close,
    CloseWindow,
    Commit,
    ExcludeNode,
    Forget,
    GetSpec,
    Override,
    PollOverrides,
    PollSummary,
    PutCounts,
    PutSpecs,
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
        self.families = Families(partition, peers, self._cancel_orphans)

    def on_gain(self) -> None:
        """Release again: the last primary may have died before its Releases were answered."""
        for job, _ in self._active():
            if job.open_in_epoch in (None, self._peers.cluster.epoch):
                self._release(job)
            elif job.run is not None:
                self.close(Close(job.id, 0, job.run.number))
                self._revise(replace(job, open_in_epoch=self._peers.cluster.epoch))
            else:
                self.cancel(Cancel(job.id))  # Its futures ended with their cluster.
        self.on_view()

    def on_loss(self) -> None:
        self._is_lost = True
        self.adopted.close()
        self.families.close()

    def on_view(self) -> None:
        self.announcements = Announcements(self._partition, self._peers)
        for job, _ in self._active():
            self.announcements.announce(job)
            if job.cancels != Cancels():
                self._broadcast_cancels(job)
            if job.is_widened:
                self._broadcast_eligibility(job)

    def active_jobs(self) -> Iterator[ActiveJob]:
        """Without those that `--fill` has left over, for which no node need stay."""
        for job, summary in self._active():
            if job.overrides.is_left_over:
                continue
            has_ready = summary.total > summary.done + summary.waiting and job.after_state == "open"
            may_grow = summary.is_open or summary.waiting > 0 or job.after_state == "closed"
            may_run = not job.overrides.is_held
            is_executors = job.open_in_epoch is not None and job.run is None
            has_agent = is_executors and job.eligibility.is_queued
            state = may_run and has_ready, may_run and may_grow, has_agent
            yield ActiveJob(job.id, job.eligibility, *state)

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

    def attach(self, request: Attach) -> Job:
        wanted = request.job
        job = keys.load(self._partition, keys.record(wanted.id), Job)
        if job is None and self._partition.get(keys.layout(wanted.id)) is not None:
            raise Refused(f"job {wanted.id} is half forgotten: run `matrix forget {wanted.id}`")
        last = job.run.number if job and job.run else 0
        if wanted.run is None or wanted.run.number != last + 1 or (job and not last):
            raise Refused(f"another program has just opened job {wanted.id}")
        if job is None:
            self.commit(Commit(wanted, Layout([], [])))
        else:
            summary, again = self._load(job.id)[1], reopened(job, wanted, self._peers.pilots)
            if summary.is_finished:  # So that they do not pile up from run to run.
                again = replace(again, cancels=replace(again.cancels, tasks={}))
            if again.generation > job.generation:
                summary = replace(summary, behind=self._count_chunks(job))
            self._save_summary(job.id, replace(summary, version=summary.version + 1, is_open=True))
            self._revise(again)
            self.announcements.announce(again)
            self._broadcast_eligibility(again)
        return self._load(wanted.id)[0]

    def add_spec(self, request: AddSpec) -> int:
        job, digest = request.job, blake2b(msgpack.encode(request.spec), digest_size=16).digest()
        if known := keys.load(self._partition, keys.spec_by_digest(job, digest), int):
            return known
        spec_id = (keys.load(self._partition, keys.last_spec(job), int) or 0) + 1
        if spec_id >= MAX_SPECS - MAX_VARIANTS:
            raise Refused(f"job {job} has had too many different options")
        self._put(keys.last_spec(job), spec_id)
        self._put(keys.spec_by_digest(job, digest), spec_id)
        self._put(keys.spec(job, spec_id), request.spec)
        return spec_id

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
        job, summary = self._load(request.job)
        if summary.is_open and request.run == (job.run.number if job.run else 0):
            closed = replace(summary, version=summary.version + 1, is_open=False)
            self._save_summary(job.id, closed.expecting(request.total))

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
            self.close(Close(job.id, 0, job.run.number if job.run else 0))
            if job.cancels.job < job.generation:
                is_whole = job.epoch == self._peers.cluster.epoch and not self._peers.view.departed
                job = replace(job, has_every_attempt=is_whole)
        else:
            cancels = Cancels(
                tasks=dict.fromkeys((request.position, *request.more), job.generation)
            )
        self._add_cancels(replace(job, superseded=job.superseded or request.supersede), cancels)

    def cancel_if_open(self, request: CancelIfOpen) -> None:
        summary = keys.load(self._partition, keys.summary(request.job), Summary)
        if summary is not None and summary.is_open:
            self.cancel(Cancel(request.job))

    def _cancel_orphans(self, job: int, tasks: dict[int, int]) -> None:
        if record := keys.load(self._partition, keys.record(job), Job):
            self._add_cancels(record, Cancels(tasks=tasks))

    def retry(self, request: Retry) -> None:
        job, summary = self._load(request.job)
        if job.superseded:
            raise Refused(f"a resumed job has taken over the tasks of job {job.id}: retry that one")
        if job.open_in_epoch is not None and job.run is None:
            raise Refused(f"job {job.id} belongs to a Python program, which alone can repeat it")
        if summary.is_open and job.run is not None:
            raise Refused(
                f"{job.run.program} on {job.run.host} still has job {job.id} open. "
                "Retry it when that has ended."
            )
        overrides, scope = job.overrides, RetryScope(request.only, {}, request.failures_left)
        if request.spec_ids:
            overrides, spec_ids = overrides.with_variants(request.spec_ids, request.limits)
            scope = replace(scope, spec_ids=spec_ids)
        if len(overrides.variants) > MAX_VARIANTS:
            advice = "give them in its script" if job.run else "use --resume"
            raise Refused(f"job {job.id} has had too many different limits: {advice}")
        # A chunk's home may see only the later of two Releases.
        if summary.behind and not scope == job.retry_scope == RetryScope():
            raise Refused(f"another retry of job {job.id} is under way: repeat the command")
        if summary.is_finished and job.spec.has_window and not overrides.is_window_closed:
            overrides = overrides.with_window_closed(holds=False)
        job = replace(job, overrides=overrides, retry_scope=scope)
        self.announcements.announce(job)
        behind = self._count_chunks(job)
        self._save_summary(job.id, replace(summary, version=summary.version + 1, behind=behind))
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
        self._set_overrides(job, job.overrides.changed(request.change))

    def close_window(self, request: CloseWindow) -> None:
        job = keys.load(self._partition, keys.record(request.job), Job)
        if job is not None and not job.overrides.is_window_closed:
            self._set_overrides(job, job.overrides.with_window_closed(holds=True))

    def _set_overrides(self, job: Job, overrides: Overrides) -> None:
        job = replace(job, overrides=overrides)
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
        if new.failed + new.cancelled > old.failed + old.cancelled or new.withdrawn > old.withdrawn:
            self.families.on_unsuccessful(job.id, new.chunk)
        return with_counts(job, summary, old, new)

    def _count_chunks(self, job: Job) -> int:
        """Of an open job, those that have sent counts."""
        if job.open_in_epoch is None:
            return job.chunks
        return sum(1 for _ in self._partition.scan(keys.counts_by_stamp(job.id)))

    def _add_cancels(self, job: Job, cancels: Cancels) -> None:
        job = replace(job, cancels=self._open_cancels(job) | cancels)
        if job.has_parents or job.adopted or job.after_state == "closed":
            self._revise(job)  # Waiting tasks have no holder, so their homes must cancel them.
        else:
            self._put(keys.record(job.id), job)
        self._broadcast_cancels(job)

    def _open_cancels(self, job: Job) -> Cancels:
        """Without those of chunks that have ended, or each cancel would cost more than the last."""
        ended_in = {}
        for chunk in {position // CHUNK_TASKS for position in job.cancels.tasks}:
            counts = keys.load(self._partition, keys.chunk_counts(job.id, chunk), ChunkCounts)
            ended_in[chunk] = counts.generation if counts and counts.done == counts.size else -1
        tasks = job.cancels.tasks.items()
        return replace(
            job.cancels, tasks={p: g for p, g in tasks if g > ended_in[p // CHUNK_TASKS]}
        )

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
            for chunk, release in enumerate(releases_of(job, homes, partitions)):
                self._peers.call(self._peers.home_of(job.id, chunk), release, lambda _: None)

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
            self.families.on_finished(job)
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
