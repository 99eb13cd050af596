"""The slots that one run queue has at one launcher, and the attempts that are fed to them."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

from matrix.model.events import Killed
from matrix.model.launcher_messages import BACKLOG_S, Ended, RankMap, Slot
from matrix.model.outcome import Outcome, Stamps
from matrix.model.resources import CORES, MEMORY, Amount
from matrix.node.attempts.attempt import LiveAttempt
from matrix.node.attempts.attempts import Attempts
from matrix.node.attempts.results import is_plain
from matrix.node.events import EventLog
from matrix.node.local.backfill import BackfillWindow
from matrix.node.local.launchers import Launchers
from matrix.node.local.slots import SlotAllocator
from matrix.node.local.waiting import Waiter, WaitingTasks
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.node.queues.walltime import longest_s
from matrix.peers import Peers
from matrix.planning.backfill import Usage

MAX_BACKLOG = 2048
STEAL_S = 0.01
"""Less work than this is not worth keeping back for a thief."""


class SlotGroup:
    """All of its slots have the size `need`."""

    def __init__(
        self,
        peers: Peers,
        events: EventLog,
        slots: SlotAllocator,
        launchers: Launchers,
        queues: RunQueues,
        attempts: Attempts,
        waiting: WaitingTasks,
        free_port: Callable[[], int],
        queue: RunQueue,
        need: Amount,
        launcher: int,
    ) -> None:
        self._peers = peers
        self._events = events
        self._allocator = slots
        self._launchers = launchers
        self._queues = queues
        self._attempts = attempts
        self._waiting = waiting
        self._free_port = free_port
        self._queue = queue
        self._spec = queue.spec
        """The queue's may change. Then its tasks go to another slot group, if their limits do."""
        self._need = need
        self.job, self.group, self.launcher = queue.job, queue.definition, launcher
        self.nodes: tuple[str, ...] = (peers.me,)
        self.cpus = need[CORES]
        self.widths: tuple[int, ...] = ()
        self.auto_bytes = need[MEMORY] if queue.spec.demand.is_memory_auto else 0
        self._slots = 0
        """Without those that are lent."""
        self._lent: dict[int, LiveAttempt] = {}
        """By slot."""
        self._cores = Amount({CORES: need[CORES]})
        self._unfed = 0
        """Attempts that wait for their home to record their start."""
        self._fed: dict[int, LiveAttempt] = {}
        """By id: the attempts that are at the launcher."""
        self._sharing: dict[int, int] = {}
        """By slot with a share of a GPU: the id of the attempt that it was made for."""

    def __bool__(self) -> bool:
        return bool(self._slots or self._lent or self._fed or self._unfed)

    def usage(self) -> Iterator[Usage]:
        if self._sharing:
            yield from self._usage_of_shares()
        else:
            known = (one.latest_end for one in self._fed.values() if not one.is_waiting)
            for end in itertools.islice(
                itertools.chain(known, itertools.repeat(math.inf)), self._slots
            ):
                yield Usage(end, self._need)
        for slot, attempt in self._lent.items():
            yield Usage(attempt.latest_end, self._allocator.amount_of(slot))

    def _usage_of_shares(self) -> Iterator[Usage]:
        """Such slots differ in their GPU. Only the launcher knows where the backlog has gone."""
        for slot, attempt in self._sharing.items():
            if slot not in self._lent:
                end = self._fed[attempt].latest_end if attempt in self._fed else math.inf
                yield Usage(end, self._allocator.amount_of(slot))

    def start_on_new_slots(self, count: int, window: BackfillWindow) -> int:
        """Returns how many tasks it started, which may be fewer than `count`."""
        if attempts := self._attempts.begin(self._queue, count, self):
            slots = [window.take(self._need, self._longest_s(one)) for one in attempts]
            if self._need.gpu_shares:
                self._sharing |= {s.id: one.id for s, one in zip(slots, attempts, strict=True)}
            self._add_slots(len(slots))
            self._launch(slots, attempts)
        return len(attempts)

    def fill_backlog(self) -> None:
        """Feed the launcher tasks that will take over slots as the running ones end."""
        wanted = self._backlog_wanted()
        while wanted > 0 and (attempts := self._attempts.begin(self._queue, wanted, self)):
            self._launch([], attempts)
            wanted -= len(attempts)

    def _backlog_wanted(self) -> int:
        """Enough to keep the slots busy for a part of the time that a backlog may wait."""
        mean_s, horizon_s = self._queue.mean_s, 0.4 * BACKLOG_S
        if mean_s is None or mean_s > horizon_s or not self._slots:
            return 0
        per_second = self._slots / max(mean_s, 1e-6)
        # A backlog cannot be stolen, so it shrinks with the queue towards the end of a job.
        backlog = min(per_second * horizon_s, len(self._queue.tasks) + per_second * STEAL_S)
        slots = self._slots + len(self._lent)
        return slots + min(int(backlog), MAX_BACKLOG) - len(self._fed) - self._unfed

    def _launch(self, slots: list[Slot], attempts: list[LiveAttempt]) -> None:
        self._unfed += len(attempts)
        self._attempts.launch_when_recorded(attempts, partial(self._feed, slots, len(attempts)))

    def _feed(self, slots: list[Slot], begun: int, attempts: list[LiveAttempt]) -> None:
        self._unfed -= begun
        spec, now = self._spec, self._peers.clock.now
        ranks, usual_end = spec.demand.ranks, now + longest_s(spec, None)
        fed = []
        for attempt in attempts:
            has_estimate = attempt.inputs.chunk.estimates and attempt.estimate
            attempt.on_fed(now + self._longest_s(attempt) if has_estimate else usual_end)
            self._fed[attempt.id] = attempt
            fed.append(attempt.for_launcher(self._rank_map(ranks) if ranks else None))
        self._launchers.feed(self, spec, slots, fed)

    def _longest_s(self, attempt: LiveAttempt) -> float:
        estimate = attempt.estimate
        if estimate and self._spec.demand.max_cpus:
            estimate = estimate.on(self.cpus, self._allocator.cpu_model)
        return longest_s(self._spec, estimate)

    def _rank_map(self, ranks: int) -> RankMap:
        return RankMap([self._peers.piece_on(self._peers.me, ranks)], 0, self._free_port())

    def kill(self, attempt: int) -> None:
        if attempt in self._fed:
            self._launchers.kill(attempt)

    # What the launcher reports.

    def on_started(self, attempt: int, started: float, inputs: Stamps | None) -> None:
        self._attempts.on_started(self._fed[attempt], started, inputs)

    def on_forwarded(self, attempt: int, piece: int, data: bytes) -> None:
        raise AssertionError("a task on one node has no other piece")

    def on_ended(self, ends: list[Ended]) -> None:
        """Plain ends come by the thousand, so those of neighbours are passed on together."""
        attempts: list[LiveAttempt] = []
        outcomes: list[Outcome] = []
        for ended in ends:
            attempt = self._fed.pop(ended.attempt)
            is_alike = is_plain(ended) and not (
                attempt.fused or attempt.kill_reason or self._queue.fill
            )
            if attempts and not (is_alike and attempt.tasks is attempts[0].tasks):
                self._attempts.finish_plain(attempts, outcomes)
                attempts, outcomes = [], []
            if is_alike:
                attempts.append(attempt)
                outcomes.append(ended.outcome)
            else:
                self._on_end(attempt, ended)
        if attempts:
            self._attempts.finish_plain(attempts, outcomes)

    def _on_end(self, attempt: LiveAttempt, ended: Ended) -> None:
        if ended.interrupted or ended.outcome.reason or attempt.kill_reason:
            which = self.job, attempt.index, attempt.number
            self._events.add_if_killed(
                *which, ended, attempt.kill_reason, is_memory_auto=self.auto_bytes > 0
            )
        if ended.interrupted:
            self._attempts.interrupt(attempt, ended.outcome)
        elif attempt.fused:
            self._attempts.finish_fused(attempt, ended)
        else:
            if (fill := self._queue.fill) and (outcome := ended.outcome).reason is None:
                seconds = outcome.ended - outcome.started
                fill.on_success(self._spec, attempt.estimate, self.cpus, seconds)
            self._attempts.finish(attempt, ended.outcome, read=ended.read)

    def on_returned(self, attempts: list[int]) -> None:
        self._queue.forget_run_time()  # The backlog was too long, so tasks have become slower.
        self._attempts.give_back([self._fed.pop(attempt) for attempt in attempts])

    def on_lost(self, attempt: int) -> None:
        self._attempts.lose(self._fed.pop(attempt))

    def on_freed(self, slot: Slot) -> None:
        self._allocator.release(slot)
        self._sharing.pop(slot.id, None)
        if slot.id in self._lent:
            self._end_wait(slot.id)
        else:
            self._add_slots(-1)
        if self._spec.depth:
            self._waiting.expect_more()

    def on_lent(self, slot: int, attempt: int) -> None:
        live = self._lent[slot] = self._fed[attempt]
        live.set_waiting(True)
        self._queues.add_lent(self._queue, 1)
        self._allocator.lend(slot)
        kept = self._allocator.amount_of(slot)
        queue = self._queue
        self._waiting.add(Waiter(queue, queue.spec.priority, slot, self._cores, kept, self._resume))
        self._add_slots(-1)

    def on_reclaimed(self, slot: int) -> None:
        self._waiting.on_reclaim(slot)
        self._queues.add_reclaims(self.job, 1)

    def _resume(self, slot: Slot) -> None:
        self._add_slots(1)
        self._end_wait(slot.id)
        self._launchers.resume(self, slot)

    def _end_wait(self, slot: int) -> None:
        self._lent.pop(slot).set_waiting(False)
        if self._waiting.remove(slot):
            self._queues.add_reclaims(self.job, -1)
        self._queues.add_lent(self._queue, -1)

    def _add_slots(self, count: int) -> None:
        self._slots += count
        self._queues.add_slots(self._queue, count)

    def on_eviction(self, attempt: int) -> None:
        live = self._fed[attempt]
        if live.started is not None:
            self._events.add(
                Killed(self._events.now, self.job, live.index, live.number, "eviction")
            )
