"""For a job with `--jobs`, a node needs a permit from the job's home for each of the job's slots.

A node asks for permits even while its cores are busy, or later jobs would take each core that came
free. It also says how many it could use at once, so that the home can recall the rest.
"""

import itertools
from dataclasses import dataclass

from matrix.model.peer_messages import PermitGrant, PermitRecall, PermitRequest
from matrix.model.resources import CORES
from matrix.node.local.slots import SlotAllocator
from matrix.node.local.waiting import WaitingTasks
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import QUEUES_CONSIDERED, RunQueues
from matrix.peers import Peers
from zht.view import Member


@dataclass
class _JobPermits:
    limit: int
    granted: int = 0
    wanted: int = 0
    usable: int = 0
    is_recalled: bool = False
    is_declared_anew: bool = False
    """The limit has changed, and more may be running than it allows. Until the home grants another
    permit, which it does only within the limit, each permit goes back as its slot ends."""


class Permits:
    def __init__(
        self, peers: Peers, slots: SlotAllocator, queues: RunQueues, waiting: WaitingTasks
    ) -> None:
        self._waiting = waiting
        self._peers = peers
        self._slots = slots
        self._queues = queues
        self._jobs: dict[int, _JobPermits] = {}

    def startable(self, queue: RunQueue) -> int:
        """How many of the queue's tasks may get a slot now."""
        if (limit := queue.spec.max_running) is None:
            return queue.startable
        return min(
            queue.startable, self._unused(queue.job, limit) - self._queues.reclaims[queue.job]
        )

    def may_resume(self, queue: RunQueue) -> bool:
        """A task gives up its permit with its cores."""
        return (limit := queue.spec.max_running) is None or self._unused(queue.job, limit) > 0

    def _unused(self, job: int, limit: int) -> int:
        permits = self._jobs.setdefault(job, _JobPermits(limit))
        permits.limit = limit
        return 0 if permits.is_declared_anew else permits.granted - self._queues.slots_of(job)

    def may_pass_on(self, job: int) -> bool:
        """Whether a slot of the job may go straight to its next task."""
        permits = self._jobs.get(job)
        return permits is None or not (permits.is_declared_anew or job in self._queues.reclaims)

    def on_grant(self, grant: PermitGrant) -> None:
        permits = self._jobs.setdefault(grant.job, _JobPermits(grant.limit))
        permits.granted += grant.permits
        permits.is_declared_anew = False

    def on_new_limit(self, job: int, limit: int) -> None:
        """Keep a permit for each slot, even for one that was taken with no limit, and no other."""
        permits = self._jobs.setdefault(job, _JobPermits(limit))
        permits.limit, permits.is_declared_anew = limit, True
        if change := self._queues.slots_of(job) - permits.granted:
            permits.granted += change
            self._send(job, permits, change)

    def on_recall(self, recall: PermitRecall) -> None:
        if recall.job in self._jobs:
            self._jobs[recall.job].is_recalled = True

    def on_view(self) -> set[str]:
        """Permits end with their view, so declare anew those in use. Returns the nodes told."""
        for job, permits in self._jobs.items():
            permits.granted = permits.wanted = permits.usable = self._queues.slots_of(job)
            self._send(job, permits, change=permits.granted)
        return {server.name for job in self._jobs if (server := self._server(job))}

    def act(self, *, is_accepting: bool) -> None:
        for job, permits in list(self._jobs.items()):
            wanted, usable = self._wanted_and_usable(job, permits.limit, is_accepting=is_accepting)
            kept = usable if permits.is_recalled else wanted
            if permits.is_declared_anew:
                kept = self._queues.slots_of(job)
            surplus = max(0, permits.granted - kept)
            if surplus or (wanted, usable) != (permits.wanted, permits.usable):
                permits.granted -= surplus
                permits.wanted, permits.usable = wanted, usable
                self._send(job, permits, change=-surplus)
            permits.is_recalled = False
            if not wanted:
                del self._jobs[job]

    def _wanted_and_usable(self, job: int, limit: int, *, is_accepting: bool) -> tuple[int, int]:
        wanted = usable = in_use = self._queues.slots_of(job)
        wanted += self._queues.reclaims[job]
        usable += min(self._queues.reclaims[job], self._slots.free[CORES])
        queues = (queue for queue in self._queues.ready if queue.job == job and queue.tasks)
        for queue in itertools.islice(queues, QUEUES_CONSIDERED if is_accepting else 0):
            if queue.need is None:
                wanted += queue.is_multi_node and queue.startable > 0
                usable += queue.is_multi_node and queue.startable > 0
            elif self._waiting.room_for(queue):
                wanted += min(queue.startable, self._slots.capacity // queue.need - queue.slots)
                usable += min(queue.startable, self._slots.free // queue.need)
        return max(in_use, min(wanted, limit)), max(in_use, min(usable, limit))

    def _server(self, job: int) -> Member | None:
        return self._peers.view.primary(self._peers.home_of(job))

    def _send(self, job: int, permits: _JobPermits, change: int) -> None:
        if server := self._server(job):
            request = PermitRequest(job, permits.limit, permits.wanted, permits.usable, change)
            self._peers.send(server.name, request)
