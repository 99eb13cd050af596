"""This node's run queues, one for each group of which it holds tasks.

A queue has only ranges of tasks. It is ready once its spec has been fetched from the job's home,
and a chunk's inputs are fetched when its tasks near the head.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from operator import attrgetter

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.model.compression import inflated
from matrix.model.events import Dequeued, spans_of
from matrix.model.job import CHUNK_TASKS, Chunk
from matrix.model.overrides import Overrides
from matrix.model.records import Cancels, Eligibility, Summary, TaskRange
from matrix.model.requests import Get, PollSummary, SpecAndCancels
from matrix.model.settings import NodeSettings
from matrix.model.states import NoLane, StateCode
from matrix.node.events import EventLog
from matrix.node.fill.job import FilledJob
from matrix.node.queues.complete import CompleteQueue
from matrix.node.queues.inputs import Inputs
from matrix.node.queues.placement import place
from matrix.node.queues.ranges import RangeQueue, is_placed, position
from matrix.node.queues.run_queue import QueueState, RunQueue, Standing
from matrix.node.queues.specs import SpecFetcher
from matrix.peers import Peers

QUEUES_CONSIDERED = 256
"""Later queues wait even if their tasks would fit, so that a turn has a bounded cost."""
NO_VERSION = 1 << 62
"""No summary reaches it, so a poll for it ends only by timing out, or if the job is gone."""
LINGER_S = 10.0
UNPLACEABLE_LEASES = 6
"""For this many leases' time, a task that no longer fits the cluster waits for nodes to join."""
_SPEC_ID, _PRECEDENCE = attrgetter("spec_id"), attrgetter("precedence")


class RunQueues:
    def __init__(
        self,
        peers: Peers,
        events: EventLog,
        settings: NodeSettings,
        specs: SpecFetcher,
        complete: CompleteQueue,
        standings: Mapping[int, Standing],
    ) -> None:
        self._peers = peers
        self._events = events
        self._capacity, self._cpu_model = settings.capacity, settings.cpu_model
        self._specs = specs
        self._complete = complete
        self._standings = standings
        self._jobs: dict[int, dict[int, RunQueue]] = {}
        """By job and spec id."""
        self._slots: Counter[int] = Counter()
        self.reclaims: Counter[int] = Counter()
        """By job, with no zeros: the tasks that have lent their cores, and want them back."""
        self._empty_since: dict[RunQueue, float] = {}
        self.ready: list[RunQueue] = []
        """The queues that are READY, by precedence."""
        self.filled: dict[int, FilledJob] = {}
        """By job: the `fill` of its queues."""
        self.fetching = 0
        """How many queues are FETCHING."""
        self.arrivals = 0
        """Rises whenever a thief could find more here than before."""
        self._grace_s = UNPLACEABLE_LEASES * peers.cluster.lease_s
        self._grace = peers.clock.timer(self._fail_unplaceable)
        self._sweeper = peers.clock.timer(self._sweep)

    def __iter__(self) -> Iterator[RunQueue]:
        return (queue for queues in self._jobs.values() for queue in queues.values())

    def of_job(self, job: int) -> list[RunQueue]:
        return list(self._jobs.get(job, {}).values())

    def is_fetching(self, job: int) -> bool:
        return any(queue.state is QueueState.FETCHING for queue in self.of_job(job))

    def with_tasks(self) -> list[RunQueue]:
        """The first ready queues that have tasks."""
        queues = (queue for queue in self.ready if queue.tasks)
        return list(itertools.islice(queues, QUEUES_CONSIDERED))

    def held(self) -> Iterator[tuple[int, TaskRange]]:
        return ((queue.job, tasks) for queue in self for tasks in queue.tasks)

    def slots_of(self, job: int) -> int:
        return self._slots[job]

    def add_slots(self, queue: RunQueue, count: int) -> None:
        queue.add_slots(count)
        self._slots[queue.job] += count
        if not self._slots[queue.job]:
            del self._slots[queue.job]
        self.retire_if_empty(queue)

    def add_lent(self, queue: RunQueue, count: int) -> None:
        queue.add_lent(count)
        self.retire_if_empty(queue)

    def add_reclaims(self, job: int, count: int) -> None:
        self.reclaims[job] += count
        if not self.reclaims[job]:
            del self.reclaims[job]

    def add(self, job: int, ranges: list[TaskRange], inputs: Chunk | None = None) -> None:
        """Queue tasks that were granted to this node, or that it stole."""
        for spec_id, some in itertools.groupby(sorted(ranges, key=_SPEC_ID), key=_SPEC_ID):
            queues = self._jobs.setdefault(job, {})
            if (queue := queues.get(spec_id)) is None:
                queue = queues[spec_id] = RunQueue(job, spec_id, self._standings)
                self.fetching += 1
                self._specs.fetch(job, spec_id, partial(self._on_spec, queue))
            elif queue.state is QueueState.EMPTY:
                self._admit(queue)
            if inputs is not None:
                queue.inputs.put(ranges[0].chunk, inputs, queue.upcoming())
            queue.on_arrival(self._peers.clock.now)
            self.requeue(queue, list(some))

    def requeue(self, queue: RunQueue, ranges: list[TaskRange]) -> None:
        if queue.state is not QueueState.FETCHING and _cannot_run(queue):
            ranges = [replace(r, lane=NoLane.ANY_SLOT) if is_placed(r.lane) else r for r in ranges]
        cancelled = []
        if queue.cancels != Cancels():
            arrivals = RangeQueue()
            arrivals.add(ranges)
            cancelled = _take_cancelled(arrivals, _concerning(arrivals, queue.cancels))
            ranges = list(arrivals)
        queue.tasks.add(ranges)
        self.arrivals += 1
        self._close(queue, cancelled, StateCode.CANCELLED)
        if queue.unplaceable_since is not None:
            self._grace.set_within(self._grace_s)

    def cancel(self, queue: RunQueue, cancels: Cancels) -> None:
        queue.add_cancels(cancels)
        self._close(queue, _take_cancelled(queue.tasks, cancels), StateCode.CANCELLED)

    def widen(self, job: int, eligibility: Eligibility) -> None:
        for queue in self.of_job(job):
            queue.widen(eligibility)
            if queue.state in (QueueState.READY, QueueState.PAUSED):
                self._admit(queue)

    def override(self, job: int, overrides: Overrides) -> None:
        for queue in self.of_job(job):
            if queue.override(overrides) and queue.state in (QueueState.READY, QueueState.PAUSED):
                queue.tasks.add(queue.tasks.take_deferred(len(queue.tasks)))  # They may now fit.
                self._admit(queue)
        if overrides.is_window_closed and job in self.filled:
            del self.filled[job]
            for queue in self.of_job(job):
                queue.set_fill(None)
        self.ready.sort(key=_PRECEDENCE)

    def defer(self, queue: RunQueue, ranges: list[TaskRange], shortest_s: float) -> None:
        queue.defer(ranges, shortest_s)
        self.arrivals += 1

    def fail_hopeless(self) -> None:
        """Fail the tasks that no present pilot can run, and no allocation of any policy could."""
        for queue in list(self):
            is_waiting = queue.state is QueueState.FETCHING or queue.overrides.is_held
            if is_waiting or not queue.placement.is_hopeless:
                continue
            if not queue.placement.has_time_for(queue.spec.needed_s or 0, self._peers.unix_time):
                self._close(queue, queue.tasks.take_all(), StateCode.UNPLACEABLE)

    def cancel_unstarted(self, job: int, chunk: int, offset: int) -> bool:
        """Cancel a task if it is queued here and has never started, and say whether it was."""
        wanted = chunk * CHUNK_TASKS + offset
        for queue in self.of_job(job):
            if ranges := queue.tasks.take_where(
                lambda tasks: position(tasks) == wanted and not tasks.attempts, apart=[wanted]
            ):
                self._close(queue, ranges, StateCode.CANCELLED)
                return True
        return False

    def leave_to_thieves(self, job: int, spec_id: int) -> None:
        """This node will not run these tasks, so none may stay bound to a lane here."""
        if queue := self._jobs.get(job, {}).get(spec_id):
            queue.tasks.release_lanes()
            self.arrivals += 1

    def retire_if_empty(self, queue: RunQueue) -> None:
        if queue.tasks or queue.attempts or queue.slots or queue.lent:
            return
        if queue.state is QueueState.READY:
            self.ready.remove(queue)
        elif queue.state is not QueueState.PAUSED:
            return
        queue.enter(QueueState.EMPTY)
        self._empty_since[queue] = self._peers.clock.now
        self._sweeper.set_within(LINGER_S)
        self._complete.hurry()

    def inputs(self, queue: RunQueue, chunk: int) -> Inputs | None:
        """A chunk's inputs if they are here. Otherwise they are requested from its home."""
        if (inputs := queue.inputs.get(chunk)) is None and queue.inputs.begin_request(chunk):
            request = Get(keys.inputs(queue.job, chunk))
            partition = self._peers.home_of(queue.job, chunk)
            self._peers.call(partition, request, partial(self._on_inputs, queue, chunk))
        return inputs

    def place_all(self) -> None:
        """The members have changed, or the prospects."""
        for queue in self:
            if queue.state in (QueueState.READY, QueueState.PAUSED):
                before_s = queue.placement.elsewhere_s
                self._admit(queue)
                if queue.placement.elsewhere_s < before_s:  # They may now be tried anyway.
                    queue.tasks.add(queue.tasks.take_deferred(len(queue.tasks)))
        self.arrivals += 1  # To the members of this view, all of our tasks are new.

    def _admit(self, queue: RunQueue) -> None:
        """Work out where its tasks can run, and so whether it is READY or PAUSED."""
        self._empty_since.pop(queue, None)
        was_ready = queue.state is QueueState.READY
        placement = place(self._peers, self._capacity, queue.job, queue.spec, queue.eligibility)
        queue.place(placement, self._peers.clock.now)
        if queue.unplaceable_since is not None:
            self._grace.set_within(self._grace_s)
        if _cannot_run(queue):
            queue.tasks.release_lanes()
        if queue.overrides.is_held or (not placement.takers and placement.may_wait):
            queue.enter(QueueState.PAUSED)
            if was_ready:
                self.ready.remove(queue)
        elif not was_ready:
            queue.enter(QueueState.READY)
            bisect.insort(self.ready, queue, key=_PRECEDENCE)
        self.arrivals += 1

    def _forget(self, queue: RunQueue) -> None:
        del self._jobs[queue.job][queue.spec_id]
        if not self._jobs[queue.job]:
            del self._jobs[queue.job]
            self.filled.pop(queue.job, None)

    def _sweep(self) -> None:
        for queue, since in list(self._empty_since.items()):
            if self._peers.clock.now - since >= LINGER_S / 2:
                del self._empty_since[queue]
                self._forget(queue)
            else:
                self._sweeper.set_within(LINGER_S)

    def _on_spec(self, queue: RunQueue, answer: SpecAndCancels | None) -> None:
        self.fetching -= 1
        if answer is None:  # The job has been forgotten.
            self._forget(queue)
            return
        queue.override(answer.overrides)
        queue.set_spec(answer.spec)
        queue.widen(answer.eligibility)
        if (until := queue.spec.fill_until) is not None:
            fill = FilledJob(self._peers, until, self._capacity, self._cpu_model)
            queue.set_fill(self.filled.setdefault(queue.job, fill))
        self._admit(queue)
        queue.on_fetched_cancels(answer.cancels)
        self.cancel(queue, answer.cancels)

    def _on_inputs(self, queue: RunQueue, chunk: int, stored: bytes | None) -> None:
        if stored is not None:
            queue.inputs.end_request(chunk)
            queue.inputs.put(chunk, msgpack.decode(inflated(stored), type=Chunk), queue.upcoming())
            return

        def on_summary(summary: Summary | None) -> None:
            queue.inputs.end_request(chunk)
            if summary is None:
                queue.tasks.take_where(lambda tasks: tasks.chunk == chunk)
                self.retire_if_empty(queue)

        # Either the job was forgotten, which this poll tells at once, or the task had a speculative
        # start and its chunk is yet to be stored. Then we ask again when the poll has timed out.
        poll = PollSummary(queue.job, NO_VERSION)
        self._peers.call(self._peers.home_of(queue.job), poll, on_summary)

    def _close(self, queue: RunQueue, ranges: list[TaskRange], code: StateCode) -> None:
        """End queued tasks with no attempt."""
        if ranges:
            self._complete.add_without_result(queue.job, ranges, code)
            self._events.add(Dequeued(self._events.now, queue.job, spans_of(ranges), code))
        self.retire_if_empty(queue)

    def _fail_unplaceable(self) -> None:
        for queue in list(self.ready):
            if queue.unplaceable_since is not None:
                left_s = queue.unplaceable_since + self._grace_s - self._peers.clock.now
                if left_s > 0.001:
                    self._grace.set_within(left_s)
                else:
                    self._close(queue, queue.tasks.take_all(), StateCode.UNPLACEABLE)


def _cannot_run(queue: RunQueue) -> bool:
    return queue.need is None or queue.standing is Standing.EXCLUDED


def _concerning(queue: RangeQueue, cancels: Cancels) -> Cancels:
    """As a few tasks arrive, they must not pay for all that were ever cancelled."""
    if len(cancels.tasks) <= len(queue):
        return cancels
    places = (at for tasks in queue for at in range(position(tasks), position(tasks) + len(tasks)))
    return replace(cancels, tasks={at: cancels.tasks[at] for at in places if at in cancels.tasks})


def _take_cancelled(queue: RangeQueue, cancels: Cancels) -> list[TaskRange]:
    chunks = {at // CHUNK_TASKS for at in cancels.tasks}

    def is_cancelled(tasks: TaskRange) -> bool:
        unstarted = max(cancels.job, cancels.queued_in(tasks.chunk))
        if tasks.generation <= (cancels.job if tasks.failures else unstarted):
            return True
        return tasks.chunk in chunks and cancels.stops(tasks.chunk, tasks.start, tasks.generation)

    return [] if cancels == Cancels() else queue.take_where(is_cancelled, apart=cancels.tasks)
