"""Runs the tasks that fit this node."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

from matrix.model.job import Estimate
from matrix.model.launcher_messages import BACKLOG_S, Ended, RankMap, Slot
from matrix.model.records import TaskRange
from matrix.model.resources import CORES, MEMORY, Amount
from matrix.node.attempts.attempt import Run
from matrix.node.context import Context
from matrix.node.local.backfill import BackfillWindow
from matrix.node.local.sizing import moulded, with_more_memory
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.walltime import longest_s
from matrix.planning.backfill import Usage

MAX_BACKLOG = 2048
STEAL_S = 0.01
"""Less work than this is not worth keeping back for a thief."""


class Lane:
    """One job's slots and attempts at one launcher."""

    def __init__(self, context: Context, share: RunQueue, need: Amount, launcher: int) -> None:
        self._context = context
        self.share = share
        self._need = need
        self.job, self.group = share.job, share.group
        self.launcher = launcher
        self.slots = 0
        self.promised = 0
        """Attempts that wait for their home before they are fed."""
        self._fed: dict[int, tuple[Run, float]] = {}

    def __bool__(self) -> bool:
        return bool(self.slots or self._fed or self.promised)

    def backlog_wanted(self) -> int:
        """Enough to keep its slots busy for a part of the time that a backlog may wait."""
        mean_s, horizon_s = self.share.mean_s, 0.4 * BACKLOG_S
        if mean_s is None or mean_s > horizon_s:
            return 0
        per_second = self.slots / max(mean_s, 1e-6)
        # A backlog cannot be stolen, so it shrinks with the queue towards the end of a job.
        backlog = min(per_second * horizon_s, len(self.share.queue) + per_second * STEAL_S)
        return self.slots + min(int(backlog), MAX_BACKLOG) - len(self._fed) - self.promised

    def start(self, count: int, room: BackfillWindow | None) -> int:
        """Start up to `count` tasks, on new slots if there is `room`. Says how many."""
        slots: list[Slot] = []
        runs = self._context.runs.begin(self.share, count)
        if not (count := len(runs)):
            return 0
        if room is not None:
            slots += (
                room.take(self._need, longest_s(self.share.spec, run.estimate)) for run in runs
            )
            self.slots += count
            self._context.shares.add_slots(self.share, count)
        self.promised += count
        self._context.runs.clear(runs, partial(self._feed, slots, count))
        return count

    def _feed(self, slots: list[Slot], promised: int, runs: list[Run]) -> None:
        context, spec = self._context, self.share.spec
        self.promised -= promised
        now = context.peers.clock.now
        until = now + longest_s(spec, None)
        nodes, cpus = (context.peers.me,), self._need[CORES]
        attempts = []
        for run in runs:
            run.nodes, run.cpus, run.kill = nodes, cpus, self._kill
            self._fed[run.id] = (
                run,
                now + longest_s(spec, run.estimate) if run.estimate else until,
            )
            attempts.append(
                run.attempt(self._rank_map(spec.demand.ranks) if spec.demand.ranks else None)
            )
        context.launchers.feed(self, spec, slots, attempts)

    def _rank_map(self, ranks: int) -> RankMap:
        peers = self._context.peers
        return RankMap([peers.piece_on(peers.me, ranks)], 0, self._context.free_port())

    def _kill(self, run: Run) -> None:
        self._context.launchers.kill(run.id)

    def holds(self) -> Iterator[Usage]:
        untils = itertools.chain(
            (until for _, until in self._fed.values()), itertools.repeat(math.inf)
        )
        return (Usage(until, self._need) for until in itertools.islice(untils, self.slots))

    def on_started(self, attempt: int, started: float) -> None:
        self._fed[attempt][0].started = started

    def on_relay(self, attempt: int, piece: int, data: bytes) -> None:
        raise AssertionError("a task on one node has no other piece")

    def on_ended(self, ended: Ended) -> None:
        run, _ = self._fed.pop(ended.attempt)
        if ended.interrupted:
            self._context.runs.interrupt(run, ended.outcome)
        else:
            self._context.runs.finish(run, ended.outcome)

    def on_returned(self, attempt: int) -> None:
        self.share.mean_s = None  # The backlog was too long, so tasks have become slower.
        self._context.runs.give_back(self._fed.pop(attempt)[0])

    def on_lost(self, attempt: int) -> None:
        self._context.runs.lose(self._fed.pop(attempt)[0])

    def on_freed(self, slot: Slot) -> None:
        self._context.ledger.release(slot)
        self.slots -= 1
        self._context.shares.add_slots(self.share, -1)


class Dispatcher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lanes: dict[tuple[RunQueue, int, int, int], Lane] = {}

    def serve(self, share: RunQueue, need: Amount, room: BackfillWindow) -> None:
        context = self._context
        is_first = not room.is_contested
        awaited = share.awaited = None
        while (task_range := context.runs.next_range(share)) and (
            wanted := context.permits.startable(share)
        ) > 0:
            if (inputs := context.shares.inputs(share, task_range.chunk)) is None:
                awaited = need * max(1, min(wanted, room.available() // need))
                break
            if not context.ledger.free[CORES]:
                awaited = need
                break
            estimate = inputs.chunk.estimate(task_range.start)
            its_need = self._need(share, need, task_range, estimate, room)
            count = min(wanted, room.available(longest_s(share.spec, estimate)) // its_need)
            if share.spec.demand.max_cpus or (estimate and room.is_contested):
                count = min(count, 1)
            if context.starvation.is_set or not (
                count and self._start(share, its_need, count, room)
            ):
                awaited = share.awaited = its_need
                break
        if is_first:
            self._fill_backlogs(share, need)
        if awaited and share.startable:
            room.keep(awaited)

    def _need(
        self,
        share: RunQueue,
        need: Amount,
        task_range: TaskRange,
        estimate: Estimate | None,
        room: BackfillWindow,
    ) -> Amount:
        capacity, demand = self._context.ledger.capacity, share.spec.demand
        need = with_more_memory(need, task_range, estimate, capacity)
        if demand.max_cpus is None:
            return need
        # Width costs efficiency, which is only worth paying while no other job waits.
        if any(other is not share and other.startable for other in self._context.shares.ready):
            return moulded(need, demand, demand.cpus, capacity, 0, 1)
        planned = estimate.cpus if estimate else demand.cpus
        return moulded(need, demand, planned, capacity, room.available()[CORES], share.startable)

    def _start(self, share: RunQueue, need: Amount, count: int, room: BackfillWindow) -> int:
        """From the next range, the least busy launcher's part of `count`."""
        launchers = self._context.launchers
        even = math.ceil(count / len(launchers.slot_counts))
        return self._lane(share, need, launchers.least_busy_first()[0]).start(even, room)

    def _fill_backlogs(self, share: RunQueue, need: Amount) -> None:
        """Only for the first in the line: a slot that passes to a backlog is offered to nobody."""
        if share.mean_s is None or not self._may_pass_slots(share):
            return
        for launcher in range(len(self._context.launchers.slot_counts)):
            if lane := self._lanes.get((share, launcher, need[CORES], need[MEMORY])):
                more = lane.backlog_wanted()
                while more > 0 and (started := lane.start(more, None)):
                    more -= started

    def _may_pass_slots(self, share: RunQueue) -> bool:
        """Not if its slots may differ, or if each result may change what is to start next."""
        spec = share.spec
        may_differ = spec.demand.max_cpus or (spec.demand.memory_bytes and spec.retries)
        is_watched = spec.max_fails or share.is_held or self._context.trials.is_doubted(share)
        return not (may_differ or is_watched or spec.distribution != "steal")

    def holds(self) -> Iterator[Usage]:
        return (hold for lane in self._lanes.values() for hold in lane.holds())

    def _lane(self, share: RunQueue, need: Amount, launcher: int) -> Lane:
        place = (share, launcher, need[CORES], need[MEMORY])
        if not self._lanes.get(place):
            self._lanes = {key: lane for key, lane in self._lanes.items() if lane}
            self._lanes[place] = Lane(self._context, share, need, launcher)
        return self._lanes[place]
