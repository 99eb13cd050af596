"""What becomes of a task of `--mem auto` that was shed."""

from typing import NamedTuple

from msgspec.structs import replace

from matrix.model.events import HandedOver, spans_of
from matrix.model.outcome import Outcome
from matrix.model.peer_messages import Grant
from matrix.model.records import TaskRange
from matrix.model.resources import MEMORY
from matrix.node.attempts.attempt import LiveAttempt
from matrix.node.events import EventLog
from matrix.node.local.memory import after_shedding
from matrix.node.local.memory_guard import MemoryGuard
from matrix.node.queues.outgoing import OutgoingGrants
from matrix.node.queues.ranges import position
from matrix.node.queues.run_queue import RunQueue
from matrix.peers import Peers

MOST_RERUNS = 50
"""A reservation grows to any node's size in fewer. Only a task that goes in circles gets here."""


class NextAttempt(NamedTuple):
    task: TaskRange
    elsewhere: str | None = None
    """A larger node, if it must go there."""


class MemoryReruns:
    def __init__(
        self, peers: Peers, events: EventLog, guard: MemoryGuard, outgoing: OutgoingGrants
    ) -> None:
        self._peers = peers
        self._events = events
        self._guard = guard
        self._outgoing = outgoing

    def learn(self, attempt: LiveAttempt, outcome: Outcome) -> None:
        """Other failures may have ended before they took their memory."""
        if outcome.reason in (None, "memory"):
            peak_bytes = outcome.max_rss_bytes
            self._guard.learn(attempt.queue, peak_bytes, attempt.estimate, attempt.runner.cpus)

    def plan(self, attempt: LiveAttempt, outcome: Outcome) -> NextAttempt | None:
        """One that had the whole node goes to a larger one, or runs narrower. None: it fails."""
        task, cpus, demand = attempt.task, attempt.runner.cpus, attempt.queue.spec.demand
        if task.shortage and task.shortage.times >= MOST_RERUNS:
            return None
        had_bytes = max(
            attempt.runner.auto_bytes, (outcome.max_rss_bytes or 0) * (demand.ranks or 1)
        )
        if not self._guard.was_too_large(attempt.id):
            return NextAttempt(after_shedding(task, had_bytes, cpus))
        if larger := self._larger_node(attempt.queue):
            return NextAttempt(after_shedding(task, had_bytes, cpus), larger)
        if demand.max_cpus and cpus > demand.cpus:
            return NextAttempt(after_shedding(task, had_bytes, cpus // 2))
        return None

    def hand_over(self, job: int, task: TaskRange, receiver: str) -> None:
        """In a lane of its own, or a small node that is idle would steal it back."""
        self._outgoing.send(receiver, Grant({job: [replace(task, lane=position(task))]}))
        self._events.add(HandedOver(self._events.now, job, spans_of([task]), receiver, "memory"))

    def forget(self, attempt: LiveAttempt) -> None:
        self._guard.forget(attempt.id)

    def _larger_node(self, queue: RunQueue) -> str | None:
        """One of the largest that may run the task. A node that has barely more would not do."""
        peers = self._peers
        able = {
            name: capacity[MEMORY]
            for name, capacity in peers.capacities.items()
            if peers.pilot_of(name).name in queue.placement.takers
            and queue.spec.demand.need_alone(capacity)
        }
        most_bytes = max(able.values(), default=0)
        if most_bytes <= 1.02 * peers.capacity_of(peers.me)[MEMORY]:
            return None
        return peers.random.choice([name for name, n in able.items() if n >= 0.98 * most_bytes])
