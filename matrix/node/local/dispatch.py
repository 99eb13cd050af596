"""Gives this node's free cores to the tasks of a run queue, if one node is enough for each."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from matrix.model.estimate import Estimate
from matrix.model.records import TaskRange
from matrix.model.resources import CORES, GPUS, MEMORY, Amount
from matrix.node.attempts.attempts import Attempts
from matrix.node.events import EventLog
from matrix.node.fill.plans import overtakes, planned_width
from matrix.node.health.checks import HealthChecks
from matrix.node.local.backfill import BackfillWindow
from matrix.node.local.gaps import MemoryGaps
from matrix.node.local.gpu_turns import GpuTurns
from matrix.node.local.launchers import Launchers
from matrix.node.local.memory_guard import MemoryGuard
from matrix.node.local.sizing import moulded
from matrix.node.local.slot_group import SlotGroup
from matrix.node.local.slots import SlotAllocator
from matrix.node.local.waiting import WaitingTasks
from matrix.node.queues.permits import Permits
from matrix.node.queues.run_queue import RunQueue, Standing
from matrix.node.queues.run_queues import RunQueues
from matrix.node.queues.walltime import longest_s
from matrix.peers import Peers
from matrix.planning.backfill import Usage


class _GroupKey(NamedTuple):
    queue: RunQueue
    definition: int
    launcher: int
    cores: int
    memory_bytes: int


class Dispatcher:
    def __init__(
        self,
        peers: Peers,
        events: EventLog,
        slots: SlotAllocator,
        launchers: Launchers,
        queues: RunQueues,
        permits: Permits,
        attempts: Attempts,
        health: HealthChecks,
        waiting: WaitingTasks,
        memory: MemoryGuard,
        free_port: Callable[[], int],
    ) -> None:
        self._slots = slots
        self._launchers = launchers
        self._queues = queues
        self._permits = permits
        self._attempts = attempts
        self._health = health
        self._waiting = waiting
        self._memory = memory
        self._gaps = MemoryGaps(memory)
        self._new_slot_group = partial(
            SlotGroup, peers, events, slots, launchers, queues, attempts, waiting, free_port
        )
        self.turns = GpuTurns()
        self._has_yielded = False
        self._next_pass = peers.clock.timer(lambda: None)
        self._slot_groups: dict[_GroupKey, SlotGroup] = {}
        self._awaited: WeakKeyDictionary[RunQueue, Amount] = WeakKeyDictionary()

    def usage(self) -> Iterator[Usage]:
        for group in self._slot_groups.values():
            yield from group.usage()
        yield from self._memory.usage()

    def awaited_by(self, queue: RunQueue) -> Amount | None:
        """What the queue's next task could not get, if anything. It may exceed `queue.need`."""
        return self._awaited.get(queue)

    def resume(self, window: BackfillWindow) -> None:
        """Give cores to the tasks that have reclaimed them, even on a node that is draining."""
        for waiter in list(self._waiting.reclaiming.values()):
            if not self._permits.may_resume(waiter.queue):
                continue
            if window.available() // waiter.cores:
                waiter.resume(window.resume(waiter.slot, waiter.cores))
            else:
                window.protect(waiter.cores)

    def has_room_for(self, queue: RunQueue) -> bool:
        return self._room_for(queue) > 0

    def _room_for(self, queue: RunQueue) -> int:
        if self._memory and self._memory.keeps_out(queue, self._attempts):
            return 0
        return self._waiting.room_for(queue)

    def is_kept_from(self, needs: Iterable[Amount | None]) -> bool:
        return self._waiting.keep_from(needs)

    def serve(self, queue: RunQueue, need: Amount, window: BackfillWindow) -> None:
        is_first, attempts = not window.is_contested, queue.attempts
        awaited = self._start_tasks(queue, need, window)
        if queue.spec.demand.is_memory_auto and (first := self._awaited.get(queue)):
            self._gaps.fill(
                queue, need, window, partial(self._start_tasks, queue, need, window, only_one=True)
            )
            self._awaited[queue] = first
        if is_first:
            self._fill_backlogs(queue, need)
        if queue.attempts > attempts and (need.gpu_shares or GPUS in need.counts):
            self.turns.on_started(queue)
        if queue.attempts > attempts and queue.fill and self._has_yielded:
            self._has_yielded = False
            self._next_pass.set_within(0)
        if awaited and queue.startable:
            window.protect(self._memory.to_protect(awaited))

    def _start_tasks(
        self, queue: RunQueue, need: Amount, window: BackfillWindow, *, only_one: bool = False
    ) -> Amount | None:
        """Start the tasks that fit. Returns the resources to keep from later queues, if any."""
        if self._awaited:
            self._awaited.pop(queue, None)
        while (tasks := self._attempts.next_range(queue)) and (
            permitted := min(self._permits.startable(queue), self._room_for(queue))
        ) > 0:
            if (inputs := self._queues.inputs(queue, tasks.chunk)) is None:
                return need * max(1, min(permitted, window.available() // need))
            if not self._slots.free[CORES]:
                return need
            if queue.fill and queue.fill.awaits_plan:
                return need * max(1, min(permitted, window.available() // need))
            if queue.fill and not window.is_contested and self._is_anothers_turn(queue, tasks):
                return None
            estimate = inputs.chunk.estimate(tasks.start)
            size = self._size(queue, need, tasks, estimate, window)
            if estimate and queue.spec.demand.max_cpus:
                estimate = estimate.on(size[CORES], self._slots.cpu_model)
            count = min(permitted, window.available(longest_s(queue.spec, estimate)) // size)
            if (
                queue.spec.demand.max_cpus
                or queue.spec.demand.is_memory_auto
                or (queue.fill and queue.fill.planned)
                or (window.is_contested and (estimate or size.gpu_shares))
            ):
                count = min(count, 1)
            if self._launchers.is_starved or not (
                count and self._start(queue, size, count, window)
            ):
                self._awaited[queue] = size
                return size
            if only_one:
                break
        return None

    def _size(
        self,
        queue: RunQueue,
        need: Amount,
        tasks: TaskRange,
        estimate: Estimate | None,
        window: BackfillWindow,
    ) -> Amount:
        capacity, demand = self._slots.capacity, queue.spec.demand
        if demand.max_cpus is None:
            return self._memory.sized(queue, need, tasks, estimate)

        def at(cores: int) -> Amount:
            there = estimate and estimate.on(cores, self._slots.cpu_model)
            return self._memory.sized(queue, need.with_count(CORES, cores), tasks, there)

        # Width costs efficiency, which is only worth paying while no other job waits.
        is_alone = not any(other is not queue and other.startable for other in self._queues.ready)
        free = window.available()[CORES] if is_alone else 0
        if (cores := planned_width(queue, tasks, free)) is None:
            usual = estimate.cpus if estimate and is_alone else demand.cpus
            cores = moulded(at(demand.cpus), demand, usual, capacity, free, queue.startable)[CORES]
        cores = self._memory.width(queue, cores, tasks, estimate)
        if queue.fill:
            cores = queue.fill.width_in_time(queue.spec, tasks, estimate, cores)
        return at(cores)

    def _is_anothers_turn(self, queue: RunQueue, tasks: TaskRange) -> bool:
        """A plan orders the tasks of all its job's queues, and a pass serves each queue once."""
        if is_overtaking := overtakes(queue, tasks, self._queues.of_job(queue.job)):
            self._has_yielded = True
        return is_overtaking

    def _start(self, queue: RunQueue, size: Amount, count: int, window: BackfillWindow) -> int:
        """Give one launcher its part of `count` tasks. Returns how many started."""
        launcher = self._launchers.choose(size)
        key = _GroupKey(queue, queue.definition, launcher, size[CORES], size[MEMORY])
        if not self._slot_groups.get(key):
            self._slot_groups = {
                other: group for other, group in self._slot_groups.items() if group
            }
            self._slot_groups[key] = self._new_slot_group(queue, size, launcher)
        part = count if size.gpu_parts else math.ceil(count / self._launchers.count)
        return self._slot_groups[key].start_on_new_slots(part, window)

    def _fill_backlogs(self, queue: RunQueue, need: Amount) -> None:
        """Called only if nothing earlier in the pass waits, as a backlog never frees its slots."""
        if queue.mean_s is None or not self._may_have_backlog(queue):
            return
        if not self._permits.may_pass_on(queue.job):
            return
        for launcher in range(self._launchers.count):
            if group := self._slot_groups.get(
                _GroupKey(queue, queue.definition, launcher, need[CORES], need[MEMORY])
            ):
                group.fill_backlog()

    def _may_have_backlog(self, queue: RunQueue) -> bool:
        """False if its tasks may differ in size, or if a result may change what starts next.

        A large value does: its dependants go first, or such values would pile up.
        """
        spec = queue.spec
        demand = spec.demand
        may_differ = (
            demand.max_cpus or demand.is_memory_auto or (demand.memory_bytes and spec.retries)
        )
        is_in_doubt = queue.standing is not Standing.HEALTHY or self._health.is_doubted(queue)
        may_pile_up = queue.has_large_values and queue.inputs.has_graph
        may_reorder = spec.max_fails or is_in_doubt or may_pile_up
        return not (may_differ or may_reorder or spec.distribution != "steal")
