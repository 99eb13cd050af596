"""Keeps a node within its memory while it has tasks of `--mem auto`, which have no limit.

All its launchers then gauge all their tasks. What those use beyond their reservations is withheld
from new tasks, and a task of `--mem auto` is shed before the node would run out.
"""

import math
from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

from matrix.model.estimate import UNMEASURED_BYTES, Estimate
from matrix.model.launcher_messages import Gauge, MemoryReading, Report, Shed, Slot
from matrix.model.records import TaskRange
from matrix.model.resources import CORES, MEMORY, Amount, memory_headroom
from matrix.node.attempts.attempt import LiveAttempt
from matrix.node.local.launchers import Launchers
from matrix.node.local.memory import RecentPeaks, width_for_memory, with_memory
from matrix.node.local.shedding import is_too_large, victims
from matrix.node.local.slots import SlotAllocator
from matrix.node.local.waiting import WaitingTasks
from matrix.node.queues.run_queue import QueueState, RunQueue
from matrix.planning.backfill import Usage


class MemoryGuard:
    """It is true while it must `act` before each scheduling pass."""

    def __init__(self, slots: SlotAllocator, launchers: Launchers, waiting: WaitingTasks) -> None:
        self._slots = slots
        self._launchers = launchers
        self._waiting = waiting
        self._node_bytes = slots.capacity[MEMORY]
        self._headroom = memory_headroom(self._node_bytes)
        self._queues: set[RunQueue] = set()
        """Those of `--mem auto` that have tried to start a task, while they have any to run."""
        self._peaks: WeakKeyDictionary[RunQueue, RecentPeaks] = WeakKeyDictionary()
        self._readings: dict[int, list[MemoryReading]] = {}
        self._rooms: dict[int, int] = {}
        """Both are by launcher."""
        self._host_limit: int | None = None
        """What the tasks could use in all before the machine itself had none left."""
        self._has_news = False
        self._shed: dict[int, bool] = {}
        """By attempt that has yet to end: whether it is too large for this node."""
        self._withheld: Slot | None = None
        self._unreserved_bytes = 0
        """The part of the excess that is of tasks with no reservation at all."""

    def __bool__(self) -> bool:
        return bool(self._queues)

    def readings(self) -> list[MemoryReading]:
        """The latest, of the tasks that have neither ended nor been shed."""
        everyone = (one for readings in self._readings.values() for one in readings)
        return [one for one in everyone if one.attempt not in self._shed]

    # For the dispatcher.

    def sized(
        self, queue: RunQueue, need: Amount, tasks: TaskRange, estimate: Estimate | None
    ) -> Amount:
        """`with_memory`, by what the queue's earlier tasks have used here."""
        demand, capacity = queue.spec.demand, self._slots.capacity
        if demand.is_memory_auto and self._node_bytes:
            estimate = self._peaks_of(queue).corrected(estimate, need[CORES])
            # A task that waits for this one would never give up what it keeps.
            capacity = capacity.with_count(MEMORY, max(1, self._waiting.not_kept()[MEMORY]))
        return with_memory(need, demand, tasks, estimate, capacity)

    def width(
        self, queue: RunQueue, width: int, tasks: TaskRange, estimate: Estimate | None
    ) -> int:
        """Of a moldable task that would otherwise get this one. `estimate` is the stored one."""
        least = queue.spec.demand.cpus
        if not (queue.spec.demand.is_memory_auto and self._node_bytes):
            return width
        if tasks.shortage:
            width = max(least, min(width, tasks.shortage.most_cpus))

        def wanted_bytes(cores: int) -> int:
            there = estimate and estimate.on(cores, self._slots.cpu_model)
            size = self.sized(queue, Amount({CORES: cores}), tasks, there)
            return max(size[MEMORY], (there and there.upper_bytes) or 0)

        free_bytes = self._slots.free[MEMORY]
        return width_for_memory(width, least, self._node_bytes, free_bytes, wanted_bytes)

    def to_protect(self, awaited: Amount) -> Amount:
        """Tasks that reserve no memory are held back from what they use only by their cores."""
        if self._unreserved_bytes and awaited[MEMORY] > self._node_bytes - self._unreserved_bytes:
            return awaited.with_count(CORES, self._slots.capacity[CORES])
        return awaited

    def keeps_out(self, queue: RunQueue, attempts: Iterable[LiveAttempt]) -> bool:
        """Tasks that reserve no memory would have a rerun with the whole node shed for ever."""
        demand = queue.spec.demand
        if self._slots.free[MEMORY] or demand.memory_bytes or demand.is_memory_auto:
            return False
        reruns = (one.runner.auto_bytes for one in attempts if one.task.shortage)
        return max(reruns, default=0) >= self._node_bytes

    def usage(self) -> Iterator[Usage]:
        if self._withheld:
            yield Usage(math.inf, self._slots.amount_of(self._withheld.id))

    # For attempts.

    def learn(
        self, queue: RunQueue, peak_bytes: int | None, estimate: Estimate | None, cores: int
    ) -> None:
        """`peak_bytes` is for each rank, and `estimate` is the stored one."""
        if estimate and queue.spec.demand.max_cpus:
            estimate = estimate.on(cores, self._slots.cpu_model)
        if peaks := self._peaks.get(queue):
            peaks.add(peak_bytes or UNMEASURED_BYTES, estimate, cores)

    def was_too_large(self, attempt: int) -> bool:
        return self._shed.get(attempt, False)

    def forget(self, attempt: int) -> None:
        self._shed.pop(attempt, None)

    # For the node.

    def on_report(self, launcher: int, report: Report) -> None:
        """Before any delay of the report's exits."""
        if gauged := report.gauged:
            self._readings[launcher], self._has_news = gauged.readings, True
            readings = self.readings()
            # A task that is dying is in no reading, and the machine has yet to get its memory back.
            if gauged.host_bytes is not None and not self._shed:
                self._host_limit = gauged.host_bytes + sum(one.used_bytes for one in readings)
            for one in (one for one in readings if one.attempt == gauged.shed):
                # Another launcher may have made room meanwhile, by shedding a task of its own.
                limit_bytes = self._limit_bytes()
                is_full = sum(each.used_bytes for each in readings) > limit_bytes
                self._shed[one.attempt] = is_full and is_too_large(
                    one, readings, limit_bytes, self._headroom, self._waiting
                )
        if report.ended and (readings := self._readings.get(launcher, [])):
            ended = {one.attempt for one in report.ended}
            self._readings[launcher] = [one for one in readings if one.attempt not in ended]

    def on_replaced(self, launcher: int) -> None:
        self._readings.pop(launcher, None)
        self._rooms.pop(launcher, None)

    def act(self) -> None:
        self._queues = {q for q in self._queues if q.attempts or q.state is QueueState.READY}
        if not self._queues:
            self._stop()
            return
        if self._has_news:
            self._has_news = False
            self._shed_victims()
        self._withhold()
        self._tell_rooms()

    def _peaks_of(self, queue: RunQueue) -> RecentPeaks:
        """It begins the gauging, if need be."""
        if not self._queues:
            self._tell_rooms()
        self._queues.add(queue)
        if queue not in self._peaks:
            self._peaks[queue] = RecentPeaks(self._slots.capacity, queue.spec.demand.ranks or 1)
        return self._peaks[queue]

    def _limit_bytes(self) -> int:
        return min(self._node_bytes, self._host_limit or self._node_bytes) - self._headroom

    def _shed_victims(self) -> None:
        found = victims(self.readings(), self._limit_bytes(), self._headroom, self._waiting)
        is_ours = sum(one.used_bytes for one in self.readings()) > self._node_bytes - self._headroom
        for victim, is_final in found:
            # Others have filled the machine. To fail a small task for that would help nobody.
            if is_final and not is_ours and victim.used_bytes < self._node_bytes // 4:
                continue
            self._shed[victim.attempt] = is_final
            launcher = next(number for number, some in self._readings.items() if victim in some)
            self._launchers.ask(launcher, Shed(victim.attempt))

    def _withhold(self) -> None:
        """A little is ignored, or any small task would hold up one that needs the whole node."""
        readings = [one for one in self.readings() if one.slot not in self._waiting]
        unreserved = sum(one.used_bytes for one in readings if not one.reserved_bytes)
        self._unreserved_bytes = unreserved if unreserved > self._headroom else 0
        excess = sum(one.excess_bytes for one in readings if one.reserved_bytes)
        self._release()
        if withheld := min(excess + self._unreserved_bytes, self._slots.free[MEMORY]):
            self._withheld = self._slots.take(Amount({MEMORY: withheld}))

    def _release(self) -> None:
        if self._withheld:
            self._slots.release(self._withheld)
            self._withheld = None

    def _tell_rooms(self) -> None:
        used = [
            sum(
                one.used_bytes for one in self._readings.get(n, ()) if one.attempt not in self._shed
            )
            for n in range(self._launchers.count)
        ]
        for launcher, own_bytes in enumerate(used):
            room = self._node_bytes - sum(used) + own_bytes
            if abs(room - self._rooms.get(launcher, -math.inf)) > self._headroom // 4:
                self._rooms[launcher] = room
                self._launchers.ask(launcher, Gauge(room))

    def _stop(self) -> None:
        for launcher in self._rooms:
            self._launchers.ask(launcher, Gauge(None))
        self._rooms, self._readings, self._unreserved_bytes = {}, {}, 0
        self._release()
