"""The waiting and ready queues: this node's share of each job.

Queues hold only ranges. A share waits until its description has been fetched, or for as long as
the job is paused; a chunk's inputs are fetched when it nears the head.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.model.compression import inflated
from matrix.model.job import CHUNK_TASKS, MAX_SPECS, Chunk
from matrix.model.records import Cancels, Summary, TaskRange
from matrix.model.requests import Get, GetSpec, PollSummary, SpecAndCancels
from matrix.model.resources import Amount
from matrix.model.states import NoLane, StateCode
from matrix.node.queues.complete import CompleteQueue
from matrix.node.queues.ranges import RangeQueue, position
from matrix.node.queues.run_queue import Inputs, RunQueue
from matrix.peers import Peers

JOBS_CONSIDERED = 256
"""Later jobs wait their turn even if they would fit, so that a turn has a bounded cost."""
HOLDS_KEPT = 1024
NO_VERSION = 1 << 62
"""No summary reaches it, so an PollSummary for it ends only by timing out, or if the job is gone.
"""
LINGER_S = 10.0
UNPLACEABLE_LEASES = 6
"""For this many leases' time, a task that no longer fits the cluster waits for nodes to join."""


class RunQueues:
    def __init__(self, peers: Peers, capacity: Amount, complete: CompleteQueue) -> None:
        self._peers = peers
        self._capacity = capacity
        self._complete = complete
        self._jobs: dict[int, dict[int, RunQueue]] = {}
        self._slots: Counter[int] = Counter()
        self.ready: list[RunQueue] = []
        """In order of rank. It leaves out those that are unfetched, paused or empty."""
        self.unfetched = 0
        self.has_new_work = False
        self.held: dict[int, bool] = {}
        """The groups of which this node takes no tasks, and whether it is set aside for them."""
        self._grace = peers.clock.timer(self._fail_unplaceable)
        self._sweeper = peers.clock.timer(self._sweep)

    def __iter__(self) -> Iterator[RunQueue]:
        return (share for specs in self._jobs.values() for share in specs.values())

    def of_job(self, job: int) -> list[RunQueue]:
        return list(self._jobs.get(job, {}).values())

    def slots_of(self, job: int) -> int:
        return self._slots[job]

    def add_slots(self, share: RunQueue, count: int) -> None:
        share.slots += count
        self._slots[share.job] += count
        if not self._slots[share.job]:
            del self._slots[share.job]
        self.drop_if_empty(share)

    def queued(self) -> list[RunQueue]:
        """The first ready shares that have tasks to start."""
        return list(
            itertools.islice((share for share in self.ready if share.queue), JOBS_CONSIDERED)
        )

    def add(self, job: int, ranges: list[TaskRange], inputs: Chunk | None = None) -> None:
        for spec_id, some in itertools.groupby(ranges, key=lambda task_range: task_range.spec_id):
            specs = self._jobs.setdefault(job, {})
            if (share := specs.get(spec_id)) is None:
                share = specs[spec_id] = RunQueue(job, spec_id)
                share.is_held = share.group in self.held
                self.unfetched += 1
                on_answer = partial(self._on_description, share)
                self._peers.call(self._peers.home_of(job), GetSpec(job, spec_id), on_answer)
            elif share.empty_since is not None:
                self._admit(share)
            if inputs is not None:
                share.keep(ranges[0].chunk, Inputs(inputs, inputs.all_indexes()))
            self.requeue(share, list(some))

    def requeue(self, share: RunQueue, ranges: list[TaskRange]) -> None:
        if self._cannot_run(share):
            ranges = [
                replace(task_range, lane=NoLane.ANY_SLOT)
                if task_range.lane > NoLane.ANY_SLOT
                else task_range
                for task_range in ranges
            ]
        cancelled = []
        if share.cancels != Cancels():
            arrivals = RangeQueue()
            arrivals.add(ranges)
            cancelled, ranges = _take_cancelled(arrivals, share.cancels), list(arrivals)
        share.queue.add(ranges)
        self.has_new_work = True
        self._close(share, cancelled, StateCode.CANCELLED)
        if share.unplaceable_since is not None:
            self._grace.set_within(self._grace_s)

    def cancel(self, share: RunQueue, cancels: Cancels) -> None:
        share.cancels |= cancels
        self._close(share, _take_cancelled(share.queue, cancels), StateCode.CANCELLED)

    def hold(self, share: RunQueue) -> None:
        """For a trial, which ends in `release` or `set_aside`."""
        share.is_held = share.is_on_trial = True
        self.held[share.group] = False

    def release(self, group: int) -> None:
        del self.held[group]
        if share := self._find(group):
            share.is_held = share.is_on_trial = False

    def set_aside(self, group: int) -> None:
        """Thieves get all of it, until the next view: those who could run it may then be gone."""
        self.held[group] = True
        if share := self._find(group):
            share.is_on_trial = False
            self._give_up(share)
        if len(self.held) > HOLDS_KEPT:
            self.release(next(oldest for oldest, is_aside in self.held.items() if is_aside))

    def _find(self, group: int) -> RunQueue | None:
        """A trial can outlast the share that it began with."""
        job, spec_id = divmod(group, MAX_SPECS)
        return self._jobs.get(job, {}).get(spec_id)

    def _cannot_run(self, share: RunQueue) -> bool:
        return share.is_fetched and (share.need is None or self.held.get(share.group, False))

    def _give_up(self, share: RunQueue) -> None:
        share.queue.unpin(NoLane.ANY_SLOT + 1)
        self.has_new_work = True

    def withdraw(self, job: int, chunk: int, offset: int) -> bool:
        """Cancel a task if it is queued here and has never started."""
        wanted = chunk * CHUNK_TASKS + offset
        for share in self.of_job(job):
            if ranges := share.queue.take_where(
                lambda task_range: position(task_range) == wanted and not task_range.attempts,
                apart=[wanted],
            ):
                self._close(share, ranges, StateCode.CANCELLED)
                return True
        return False

    def drop_if_empty(self, share: RunQueue) -> None:
        """What was fetched for it lingers, as more tasks often follow."""
        if share.queue or share.runs or share.slots:
            return
        if share.is_fetched and share.empty_since is None:
            share.empty_since = self._peers.clock.now
            self._sweeper.set_within(LINGER_S)
            self._complete.hurry()
            if not self.is_paused(share):
                self.ready.remove(share)

    def is_paused(self, share: RunQueue) -> bool:
        return share.job < self._peers.cluster.paused_below

    def inputs(self, share: RunQueue, chunk: int) -> Inputs | None:
        """A chunk's inputs if they are here; otherwise they are sent for."""
        if chunk not in share.inputs:
            share.keep(chunk, None)
            request = Get(keys.inputs(share.job, chunk))
            partition = self._peers.home_of(share.job, chunk)
            self._peers.call(partition, request, partial(self._on_inputs, share, chunk))
        return share.inputs[chunk]

    def on_view(self) -> None:
        for share in self.ready:
            self._classify(share)
        for group in list(self.held):
            self.release(group)
        self.has_new_work = True  # To the members of this view.

    def holdings(self) -> Iterator[tuple[int, TaskRange]]:
        return ((share.job, task_range) for share in self for task_range in share.queue)

    def _admit(self, share: RunQueue) -> None:
        share.empty_since = None
        if not self.is_paused(share):
            self._classify(share)
            bisect.insort(self.ready, share, key=lambda share: share.precedence)
            self.has_new_work = True

    def _forget(self, share: RunQueue) -> None:
        del self._jobs[share.job][share.spec_id]
        if not self._jobs[share.job]:
            del self._jobs[share.job]

    def _sweep(self) -> None:
        for share in list(self):
            if share.empty_since is None:
                continue
            if self._peers.clock.now - share.empty_since >= LINGER_S / 2:
                self._forget(share)
            else:
                self._sweeper.set_within(LINGER_S)

    def _on_description(self, share: RunQueue, description: SpecAndCancels | None) -> None:
        self.unfetched -= 1
        if description is None:
            self._forget(share)
            return
        share.spec, share.is_fetched = description.spec, True
        share.need = share.spec.demand.need_alone(self._capacity)
        if self._cannot_run(share):
            self._give_up(share)
        self._admit(share)
        self.cancel(share, description.cancels)

    def _on_inputs(self, share: RunQueue, number: int, stored: bytes | None) -> None:
        if stored is not None:
            chunk = msgpack.decode(inflated(stored), type=Chunk)
            share.inputs[number] = Inputs(chunk, chunk.all_indexes())
            return

        def on_summary(summary: Summary | None) -> None:
            share.inputs.pop(number, None)
            if summary is None:
                share.queue.take_where(lambda task_range: task_range.chunk == number)
                self.drop_if_empty(share)

        # Either the job was forgotten, which this tells at once, or the task had a speculative
        # start and
        # its chunk is yet to come, in which case we ask again when this has timed out.
        self._peers.call(
            self._peers.home_of(share.job), PollSummary(share.job, NO_VERSION), on_summary
        )

    def _close(self, share: RunQueue, ranges: list[TaskRange], code: int) -> None:
        self._complete.close(share.job, ranges, code)
        self.drop_if_empty(share)

    @property
    def _grace_s(self) -> float:
        return UNPLACEABLE_LEASES * self._peers.cluster.lease_s

    def _classify(self, share: RunQueue) -> None:
        demand, capacities = share.spec.demand, list(self._peers.capacities.values())
        share.is_wide = not any(map(demand.need_alone, capacities))
        if not share.is_wide or demand.fits(capacities):
            share.unplaceable_since = None
        elif share.unplaceable_since is None:
            share.unplaceable_since = self._peers.clock.now
            self._grace.set_within(self._grace_s)

    def _fail_unplaceable(self) -> None:
        for share in list(self.ready):
            if share.unplaceable_since is not None:
                left_s = share.unplaceable_since + self._grace_s - self._peers.clock.now
                if left_s > 0.001:
                    self._grace.set_within(left_s)
                else:
                    self._close(share, share.queue.take_all(), StateCode.UNPLACEABLE)


def _take_cancelled(queue: RangeQueue, cancels: Cancels) -> list[TaskRange]:
    unstarted = max(cancels.job, cancels.queued)
    chunks = {at // CHUNK_TASKS for at in cancels.tasks}

    def is_cancelled(task_range: TaskRange) -> bool:
        if task_range.generation <= (cancels.job if task_range.failures else unstarted):
            return True
        return task_range.chunk in chunks and cancels.stops(
            task_range.chunk, task_range.start, task_range.generation
        )

    return [] if cancels == Cancels() else queue.take_where(is_cancelled, apart=cancels.tasks)
