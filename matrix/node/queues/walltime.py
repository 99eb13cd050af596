"""Keeps a node from starting tasks that the end of its allocation would cut off.

A timeout is a fact, and history's estimate is a guess. A task is deferred by either, but one that
is deferred by a guess starts after all if it has no better prospect and cores would idle. With
`--fill`, the user has asked to go by the guess, and its window may end the node's time sooner.
"""

import math

from matrix.model.estimate import Estimate
from matrix.model.events import Deferred, LeftOut, spans_of
from matrix.model.job import JobSpec
from matrix.model.records import TaskRange
from matrix.model.resources import CORES, Amount
from matrix.model.settings import FRESH
from matrix.node.events import EventLog
from matrix.node.fill.job import MAX_PLANNED
from matrix.node.queues.inputs import Inputs
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.peers import Peers

AT_ONCE_S, AT_ONCE = 5.0, 0.02
"""A task has had all of a node's time, if it began within either: seconds, or a part of that."""
DEFERRED_AT_ONCE = 4096
IDLE_S = 1.0
"""Idle cores wait this long for work that fits, as from a steal, before a guess is overruled."""


class WalltimeLimit:
    def __init__(self, peers: Peers, events: EventLog, queues: RunQueues) -> None:
        self._peers = peers
        self._clock = peers.clock
        self._events = events
        self._queues = queues
        self._end = self._whole_s = self._had_s = math.inf
        self._overruled: set[RunQueue] = set()
        """The queues whose tasks start whatever their estimates say."""
        self._next_overruled: list[RunQueue] = []
        self._idle = peers.clock.timer(self._overrule)

    @property
    def is_set(self) -> bool:
        return self._end != math.inf or bool(self._queues.filled)

    @property
    def left_s(self) -> float:
        return self._end - self._clock.now

    def set(self, left_s: float, whole_s: float) -> None:
        self._end, self._whole_s, self._had_s = self._clock.now + left_s, whole_s, left_s

    def has_outlasted(self, queue: RunQueue, seconds: float) -> bool:
        """Whether the end has cut off an attempt that would fare no better in any allocation."""
        had_all = seconds >= self._had_s - max(AT_ONCE_S, AT_ONCE * self._had_s)
        is_longest = queue.placement.next_s <= self._whole_s + 1
        is_fair = self.left_s <= 0 and had_all and seconds > self._whole_s / 2
        return is_fair and is_longest and not queue.spec.restartable

    def is_out_of_time(self, queue: RunQueue) -> bool:
        """Whether no node has time for the queue's tasks, as a fact."""
        is_fact = queue.is_deferred and (queue.fill or queue.spec.timeout_s is not None)
        return bool(is_fact) and not self._some_node_has_time(queue)

    def act(self, spare: Amount) -> None:
        """`spare` is what the scheduling pass has left idle."""
        if not self.is_set:
            return
        queues = self._queues.with_tasks()
        if self._overruled:
            others = (queue for queue in queues if queue not in self._overruled)
            is_contested = not spare[CORES] and any(one.need and one.startable for one in others)
            kept = () if is_contested else self._overruled.intersection(queues)
            self._overruled = set(filter(self._may_overrule, kept))
        self._next_overruled = [
            queue
            for queue in queues
            if queue.is_deferred
            and (spare // queue.need if queue.need else spare[CORES])
            and self._may_overrule(queue)
        ]
        if self._next_overruled:
            self._idle.set_within(IDLE_S)
        else:
            self._idle.cancel()

    def _may_overrule(self, queue: RunQueue) -> bool:
        """Under a policy the cores would not idle: their allocation makes way for the next.

        There a task that started in vain would also use up the budget, and hide the demand for
        that next allocation.
        """
        peers = self._peers
        is_left_to_policies = peers.prospects and queue.eligibility.owner not in peers.pilots
        if queue.fill or peers.pilot.batch_job:
            return False
        if is_left_to_policies and not queue.placement.is_hopeless:
            return False
        return queue.spec.timeout_s is None and not self._some_node_has_time(queue)

    def _some_node_has_time(self, queue: RunQueue) -> bool:
        return queue.could_finish_deferred(self._peers.unix_time)

    def _overrule(self) -> None:
        for queue in self._next_overruled:
            if deferred := queue.tasks.take_deferred(len(queue.tasks)):
                self._overruled.add(queue)
                self._queues.requeue(queue, deferred)

    def defer_first(self, queue: RunQueue) -> None:
        """Defer the queue's first tasks, up to one that would finish in time."""
        deferred: list[TaskRange] = []
        shortest_s = math.inf
        while len(deferred) < DEFERRED_AT_ONCE and (tasks := next(queue.upcoming(), None)):
            inputs = self._queues.inputs(queue, tasks.chunk)
            if not (inputs and self._must_wait(queue, tasks, tasks.start, inputs)):
                break
            shortest_s = min(shortest_s, _shortest_s(queue, inputs.chunk.estimate(tasks.start)))
            are_alike = len(inputs.chunk.estimates or ()) <= 1
            deferred.append(queue.tasks.take_from(tasks, len(tasks) if are_alike else 1))
        if deferred:
            self._queues.defer(queue, deferred, shortest_s)
            event = LeftOut if queue.fill else Deferred
            self._events.add(event(self._events.now, queue.job, spans_of(deferred)))

    def count_in_time(self, queue: RunQueue, tasks: TaskRange, inputs: Inputs, count: int) -> int:
        """How many of a range's first `count` tasks come before any that would be cut off."""
        offsets = range(tasks.start, tasks.stop)[:count]
        late = (at for at in offsets if self._must_wait(queue, tasks, at, inputs))
        return next(late, offsets.stop) - tasks.start

    def _must_wait(self, queue: RunQueue, tasks: TaskRange, offset: int, inputs: Inputs) -> bool:
        """Whether a task should be left for a node with more time."""
        spec, estimate = queue.spec, inputs.chunk.estimate(offset)
        if fill := queue.fill:
            cpus = fill.widest_now(spec, tasks, offset)
            if estimate and queue.startable > MAX_PLANNED:
                cpus = estimate.cpus
            is_late = fill.needed_s(spec, estimate, cpus) > fill.left_s
        else:
            is_late = self._clock.now + longest_s(spec, estimate) > self._end
            is_late = is_late and not (spec.restartable or queue in self._overruled)
        return is_late and not self.is_tried_anyway(queue, estimate)

    def is_tried_anyway(self, queue: RunQueue, estimate: Estimate | None) -> bool:
        """So is a task that is predicted to outlast any allocation, as that may be wrong.

        One whose timeout is that long is not. Nor is one of `--fill`, unless a policy would ask for
        one allocation after another for it.
        """
        if queue.fill and not (self._peers.pilot.batch_job and queue.fill.until == math.inf):
            return False
        most_s = max(self._whole_s, queue.placement.elsewhere_s)
        return _shortest_s(queue, estimate) >= FRESH * most_s and queue.spec.timeout_s is None


def _shortest_s(queue: RunQueue, estimate: Estimate | None) -> float:
    """The time that a node must have left for a task."""
    fill, spec = queue.fill, queue.spec
    return fill.needed_s(spec, estimate, fill.widest(spec)) if fill else longest_s(spec, estimate)


def longest_s(spec: JobSpec, estimate: Estimate | None) -> float:
    """How long an attempt should take at most; infinity if nothing says."""
    return min(spec.timeout_s or math.inf, (estimate and estimate.upper_s) or math.inf)
