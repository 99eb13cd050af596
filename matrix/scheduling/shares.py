"""The waiting and ready queues: this node's share of each job.

Queues hold only ranges. A share waits until its description has been fetched, or for as long as
the job is paused; a chunk's inputs are fetched when it nears the head.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.model.job import CHUNK_TASKS, MAX_KINDS, Chunk, JobSpec
from matrix.model.records import ANYONE, CANCELLED, PARKED, SAMPLE, UNPLACEABLE, Cancels, Lot
from matrix.model.requests import Describe, Description, Get
from matrix.model.resources import Amount
from matrix.peers import Peers
from matrix.scheduling.complete import CompleteQueue
from matrix.scheduling.lots import LotQueue

CHUNKS_KEPT = 8
HOLDS_KEPT = 1024
LINGER_S = 10.0
UNPLACEABLE_LEASES = 6
"""For this many leases' time, a task that no longer fits the cluster waits for nodes to join."""


class Inputs(NamedTuple):
    chunk: Chunk
    indexes: list[int]


class Share:
    """What this node holds of one group: the tasks of one job and kind."""

    spec: JobSpec
    """Set once the share is fetched, as is the next."""
    need: Amount | None
    """What a task takes of this node, if it can run here by itself."""

    def __init__(self, job: int, kind: int) -> None:
        self.job = job
        self.kind = kind
        self.group = job * MAX_KINDS + kind
        self.is_fetched = False
        self.is_wide = False
        """No single node can run a task."""
        self.unplaceable_since: float | None = None
        self.empty_since: float | None = None
        self.queue = LotQueue()
        self.cancels = Cancels()
        self.inputs: dict[int, Inputs | None] = {}
        """None while a chunk is being fetched."""
        self.runs = 0
        """Tasks that have left the queue to run."""
        self.seats = 0
        """How many of them may be running at once: seats, or gangs."""
        self.mean_s: float | None = None
        self.failed = 0
        self.busy: set[int] = set()
        """The workers that have a task running."""
        self.streak = 0
        """Attempts in a row that failed at once."""
        self.acquitted_by: list[str] = []
        self.is_held = False
        """The node is on trial for it, or set aside, and starts only samples."""
        self.steals = self.backoffs = 0
        """Since its last result."""

    @property
    def startable(self) -> int:
        """How many of its queued tasks could start now, given room."""
        return self.queue.count(SAMPLE) if self.is_held else self.queue.startable(self.busy)

    @property
    def unparked(self) -> int:
        return len(self.queue) - self.queue.count(PARKED)

    def upcoming(self) -> Iterator[Lot]:
        lots = self.queue.upcoming(self.busy)
        return itertools.takewhile(lambda lot: lot.worker == SAMPLE, lots) if self.is_held else lots

    @property
    def rank(self) -> tuple[int, int]:
        return -self.spec.priority, self.job


class Shares:
    def __init__(self, peers: Peers, capacity: Amount, complete: CompleteQueue) -> None:
        self._peers = peers
        self._capacity = capacity
        self._complete = complete
        self._jobs: dict[int, dict[int, Share]] = {}
        self._seats: Counter[int] = Counter()
        self.ready: list[Share] = []
        """In order of rank. It leaves out those that are unfetched, paused or empty."""
        self.unfetched = 0
        self.has_new_work = False
        self.held: dict[int, bool] = {}
        """The groups of which this node takes no tasks, and whether it is set aside for them."""
        self._grace = peers.agenda.alarm(self._fail_unplaceable)
        self._sweeper = peers.agenda.alarm(self._sweep)

    def __iter__(self) -> Iterator[Share]:
        return (share for kinds in self._jobs.values() for share in kinds.values())

    def of_job(self, job: int) -> list[Share]:
        return list(self._jobs.get(job, {}).values())

    def seats_of(self, job: int) -> int:
        return self._seats[job]

    def add_seats(self, share: Share, count: int) -> None:
        share.seats += count
        self._seats[share.job] += count
        if not self._seats[share.job]:
            del self._seats[share.job]
        self.drop_if_empty(share)

    def queued(self, limit: int) -> list[Share]:
        """The first ready shares that have tasks to start."""
        return list(itertools.islice((share for share in self.ready if share.queue), limit))

    def add(self, job: int, lots: list[Lot], inputs: Chunk | None = None) -> None:
        for kind, some in itertools.groupby(lots, key=lambda lot: lot.kind):
            kinds = self._jobs.setdefault(job, {})
            if (share := kinds.get(kind)) is None:
                share = kinds[kind] = Share(job, kind)
                share.is_held = share.group in self.held
                self.unfetched += 1
                on_answer = partial(self._on_description, share)
                self._peers.call(self._peers.home_of(job), Describe(job, kind), on_answer)
            elif share.empty_since is not None:
                self._admit(share)
            if inputs is not None:
                self._keep(share, lots[0].chunk, Inputs(inputs, inputs.all_indexes()))
            self.requeue(share, list(some))

    def requeue(self, share: Share, lots: list[Lot]) -> None:
        if self._cannot_run(share):
            lots = [replace(lot, worker=min(lot.worker, ANYONE)) for lot in lots]
        cancelled = []
        if share.cancels != Cancels():
            arrivals = LotQueue()
            arrivals.add(lots)
            cancelled, lots = _take_cancelled(arrivals, share.cancels), list(arrivals)
        share.queue.add(lots)
        self.has_new_work = True
        self._close(share, cancelled, CANCELLED)
        if share.unplaceable_since is not None:
            self._grace.set_within(self._grace_s)

    def cancel(self, share: Share, cancels: Cancels) -> None:
        share.cancels |= cancels
        self._close(share, _take_cancelled(share.queue, cancels), CANCELLED)

    def hold(self, share: Share) -> None:
        share.is_held, self.held[share.group] = True, False

    def release(self, group: int) -> None:
        del self.held[group]
        job, kind = divmod(group, MAX_KINDS)
        if share := self._jobs.get(job, {}).get(kind):
            share.is_held = False

    def set_aside(self, share: Share) -> None:
        """Thieves get all of it, until the next view: those who could run it may then be gone."""
        self.held[share.group] = True
        if len(self.held) > HOLDS_KEPT:
            self.release(next(group for group, is_aside in self.held.items() if is_aside))
        self._give_up(share)

    def _cannot_run(self, share: Share) -> bool:
        return share.is_fetched and (share.need is None or self.held.get(share.group, False))

    def _give_up(self, share: Share) -> None:
        share.queue.reassign(ANYONE, lambda lot: lot.worker > ANYONE)
        self.has_new_work = True

    def withdraw(self, job: int, chunk: int, offset: int) -> bool:
        """Cancel a task if it is queued here and has never started."""
        for share in self.of_job(job):
            share.queue.isolate(chunk, offset)
            if lots := share.queue.take_where(
                lambda lot: (lot.chunk, lot.start, lot.attempts) == (chunk, offset, 0)
            ):
                self._close(share, lots, CANCELLED)
                return True
        return False

    def drop_if_empty(self, share: Share) -> None:
        """What was fetched for it lingers, as more tasks often follow."""
        if share.queue or share.runs or share.seats:
            return
        if share.is_fetched and share.empty_since is None:
            share.empty_since = self._peers.agenda.now
            self._sweeper.set_within(LINGER_S)
            self._complete.hurry()
            if not self.is_paused(share):
                self.ready.remove(share)

    def is_paused(self, share: Share) -> bool:
        return share.job < self._peers.cluster.paused_below

    def inputs(self, share: Share, chunk: int) -> Inputs | None:
        """A chunk's inputs if they are here; otherwise they are sent for."""
        if chunk not in share.inputs:
            self._keep(share, chunk, None)
            request = Get(keys.inputs(share.job, chunk))
            partition = self._peers.home_of(share.job, chunk)
            self._peers.call(partition, request, partial(self._on_inputs, share, chunk))
        return share.inputs[chunk]

    def on_view(self) -> None:
        for share in self.ready:
            self._classify(share)
        for group in list(self.held):
            self.release(group)

    def holdings(self) -> Iterator[tuple[int, Lot]]:
        return ((share.job, lot) for share in self for lot in share.queue)

    def _keep(self, share: Share, chunk: int, inputs: Inputs | None) -> None:
        if len(share.inputs) >= CHUNKS_KEPT:
            soon = {lot.chunk for lot in itertools.islice(share.upcoming(), 2)}
            idle = (number for number, kept in share.inputs.items() if kept and number not in soon)
            share.inputs.pop(next(idle, chunk), None)
        share.inputs[chunk] = inputs

    def _admit(self, share: Share) -> None:
        share.empty_since = None
        if not self.is_paused(share):
            self._classify(share)
            bisect.insort(self.ready, share, key=lambda share: share.rank)
            self.has_new_work = True

    def _forget(self, share: Share) -> None:
        del self._jobs[share.job][share.kind]
        if not self._jobs[share.job]:
            del self._jobs[share.job]

    def _sweep(self) -> None:
        for share in list(self):
            if share.empty_since is None:
                continue
            if self._peers.agenda.now - share.empty_since >= LINGER_S / 2:
                self._forget(share)
            else:
                self._sweeper.set_within(LINGER_S)

    def _on_description(self, share: Share, description: Description | None) -> None:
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

    def _on_inputs(self, share: Share, number: int, stored: bytes | None) -> None:
        if stored is None:  # The job was forgotten, so nothing of it is pending.
            share.queue.take_where(lambda lot: lot.chunk == number)
            self.drop_if_empty(share)
        else:
            chunk = msgpack.decode(stored, type=Chunk)
            share.inputs[number] = Inputs(chunk, chunk.all_indexes())

    def _close(self, share: Share, lots: list[Lot], code: int) -> None:
        for lot in lots:
            self._complete.close(share.job, lot, code)
        self.drop_if_empty(share)

    @property
    def _grace_s(self) -> float:
        return UNPLACEABLE_LEASES * self._peers.cluster.lease_s

    def _classify(self, share: Share) -> None:
        demand, capacities = share.spec.demand, list(self._peers.workers.values())
        share.is_wide = not any(map(demand.need_alone, capacities))
        if not share.is_wide or demand.fits(capacities):
            share.unplaceable_since = None
        elif share.unplaceable_since is None:
            share.unplaceable_since = self._peers.agenda.now
            self._grace.set_within(self._grace_s)

    def _fail_unplaceable(self) -> None:
        for share in list(self.ready):
            if share.unplaceable_since is not None:
                left_s = share.unplaceable_since + self._grace_s - self._peers.agenda.now
                if left_s > 0.001:
                    self._grace.set_within(left_s)
                else:
                    self._close(share, share.queue.take_all(), UNPLACEABLE)


def _take_cancelled(queue: LotQueue, cancels: Cancels) -> list[Lot]:
    for position in cancels.tasks:
        queue.isolate(*divmod(position, CHUNK_TASKS))

    def is_cancelled(lot: Lot) -> bool:
        halted = lot.generation <= cancels.queued and not lot.failures
        return halted or cancels.stops(lot.chunk, lot.start, lot.generation)

    return queue.take_where(is_cancelled)
