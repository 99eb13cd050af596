"""The waiting and ready queues: this node's share of each job.

Queues hold only ranges. A share waits until its job's record has been fetched, or for as long as
the job is paused; a chunk's inputs are fetched when it nears the head.
"""

import bisect
import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec import msgpack

from matrix.home import keys
from matrix.model.job import CHUNK_TASKS, Chunk, JobSpec
from matrix.model.records import CANCELLED, UNPLACEABLE, Cancels, Job, Lot
from matrix.model.requests import Get
from matrix.model.resources import Amount
from matrix.peers import Peers
from matrix.scheduling.complete import CompleteQueue
from matrix.scheduling.lots import LotQueue

CHUNKS_KEPT = 4
UNPLACEABLE_LEASES = 6
"""For this many leases' time, a task that no longer fits the cluster waits for nodes to join."""


class Inputs(NamedTuple):
    chunk: Chunk
    indexes: list[int]


class Share:
    spec: JobSpec
    """Set once the share is ready, as are the next three."""
    need: Amount | None
    """What a task takes of this node, if it can run here by itself."""
    is_wide: bool
    """No single node can run a task."""
    unplaceable_since: float | None

    def __init__(self, job: int) -> None:
        self.job = job
        self.is_fetched = False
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

    @property
    def rank(self) -> tuple[int, int]:
        return -self.spec.priority, self.job


class Shares:
    def __init__(self, peers: Peers, capacity: Amount, complete: CompleteQueue) -> None:
        self._peers = peers
        self._capacity = capacity
        self._complete = complete
        self.by_job: dict[int, Share] = {}
        self.ready: list[Share] = []
        """In order of rank."""
        self.unfetched = 0
        self.has_new_work = False
        self._grace = peers.agenda.alarm(self._fail_unplaceable)

    def add(self, job: int, lots: list[Lot]) -> None:
        if job not in self.by_job:
            share = self.by_job[job] = Share(job)
            self.unfetched += 1
            self._peers.call(
                self._peers.home_of(job), Get(keys.record(job)), partial(self._on_job, share)
            )
        self.requeue(self.by_job[job], lots)

    def requeue(self, share: Share, lots: list[Lot]) -> None:
        share.queue.add(lots)
        self.has_new_work = True
        if share.cancels != Cancels():
            self._apply_cancels(share)
        if share.is_fetched and share.unplaceable_since is not None:
            self._grace.set_within(self._grace_s)

    def cancel(self, share: Share, cancels: Cancels) -> None:
        share.cancels |= cancels
        self._apply_cancels(share)

    def drop_if_empty(self, share: Share) -> None:
        if share.queue or share.runs or share.seats or not share.is_fetched:
            return
        if self.by_job.get(share.job) is share:
            del self.by_job[share.job]
            self._complete.hurry()
            if not self.is_paused(share):
                self.ready.remove(share)

    def is_paused(self, share: Share) -> bool:
        return share.job < self._peers.cluster.paused_below

    def inputs(self, share: Share, chunk: int) -> Inputs | None:
        """A chunk's inputs if they are here; otherwise they are sent for."""
        if chunk not in share.inputs:
            if len(share.inputs) >= CHUNKS_KEPT:
                soon = {lot.chunk for lot in itertools.islice(share.queue, 2)}
                share.inputs = {
                    n: kept for n, kept in share.inputs.items() if n in soon or not kept
                }
            share.inputs[chunk] = None
            request = Get(keys.inputs(share.job, chunk))
            partition = self._peers.home_of(share.job, chunk)
            self._peers.call(partition, request, partial(self._on_inputs, share, chunk))
        return share.inputs[chunk]

    def on_view(self) -> None:
        for share in self.ready:
            self._classify(share)

    def holdings(self) -> Iterator[tuple[int, Lot]]:
        return ((share.job, lot) for share in self.by_job.values() for lot in share.queue)

    def _on_job(self, share: Share, stored: bytes | None) -> None:
        self.unfetched -= 1
        if stored is None:
            del self.by_job[share.job]
            return
        job = msgpack.decode(stored, type=Job)
        share.spec, share.is_fetched = job.spec, True
        share.need = job.spec.demand.need_alone(self._capacity)
        share.unplaceable_since = None
        if not self.is_paused(share):
            self._classify(share)
            bisect.insort(self.ready, share, key=lambda share: share.rank)
            self.has_new_work = True
        self.cancel(share, job.cancels)

    def _on_inputs(self, share: Share, number: int, stored: bytes | None) -> None:
        if stored is None:  # The job was forgotten, so nothing of it is pending.
            share.queue.take_where(lambda lot: lot.chunk == number)
            self.drop_if_empty(share)
        else:
            chunk = msgpack.decode(stored, type=Chunk)
            share.inputs[number] = Inputs(chunk, chunk.all_indexes())

    def _apply_cancels(self, share: Share) -> None:
        cancels = share.cancels
        for position in cancels.tasks:
            share.queue.isolate(*divmod(position, CHUNK_TASKS))

        def is_cancelled(lot: Lot) -> bool:
            halted = lot.generation <= cancels.queued and not lot.failures
            return halted or cancels.stops(lot.chunk, lot.start, lot.generation)

        self._close(share, share.queue.take_where(is_cancelled), CANCELLED)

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
                    self._close(share, share.queue.take_last(len(share.queue)), UNPLACEABLE)
