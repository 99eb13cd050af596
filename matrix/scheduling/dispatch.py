"""Runs the tasks that fit this node."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

from matrix.model.launching import BACKLOG_S, Ended, Piece, Seat, Team
from matrix.model.resources import CORES, Amount
from matrix.planning.backfill import Hold
from matrix.scheduling.context import Context
from matrix.scheduling.room import Room
from matrix.scheduling.runs import Run
from matrix.scheduling.shares import Share

MAX_BACKLOG = 2048
STEAL_S = 0.01
"""Less work than this is not worth keeping back for a thief."""


class Lane:
    """One job's seats and attempts at one launcher."""

    def __init__(self, context: Context, share: Share, need: Amount, launcher: int) -> None:
        self._context = context
        self.share = share
        self._need = need
        self.job, self.group = share.job, share.group
        self.launcher = launcher
        self.seats = 0
        self.promised = 0
        """Attempts that wait for their home before they are fed."""
        self._fed: dict[int, tuple[Run, float]] = {}

    def __bool__(self) -> bool:
        return bool(self.seats or self._fed or self.promised)

    def backlog_wanted(self) -> int:
        """Enough to keep its seats busy for a part of the time that a backlog may wait."""
        mean_s, horizon_s = self.share.mean_s, 0.4 * BACKLOG_S
        if mean_s is None or mean_s > horizon_s or self.share.spec.max_fails is not None:
            return 0
        per_second = self.seats / max(mean_s, 1e-6)
        # A backlog cannot be stolen, so it shrinks with the queue towards the end of a job.
        backlog = min(per_second * horizon_s, len(self.share.queue) + per_second * STEAL_S)
        return self.seats + min(int(backlog), MAX_BACKLOG) - len(self._fed) - self.promised

    def start(self, count: int, room: Room | None) -> int:
        """Start up to `count` tasks, on new seats if there is `room`. Says how many."""
        seats: list[Seat] = []
        runs = self._context.runs.begin(self.share, count)
        if not (count := len(runs)):
            return 0
        if room is not None:
            seats += (room.take(self._need, self.share.spec.timeout_s) for _ in range(count))
            self.seats += count
            self._context.shares.add_seats(self.share, count)
        self.promised += count
        self._context.runs.clear(runs, partial(self._feed, seats, count))
        return count

    def _feed(self, seats: list[Seat], promised: int, runs: list[Run]) -> None:
        context, spec = self._context, self.share.spec
        self.promised -= promised
        until = context.peers.agenda.now + (spec.timeout_s or math.inf)
        nodes, cpus = (context.peers.me,), self._need[CORES]
        attempts = []
        for run in runs:
            run.nodes, run.cpus, run.kill = nodes, cpus, self._kill
            self._fed[run.id] = (run, until)
            attempts.append(
                run.attempt(self._team(spec.demand.ranks) if spec.demand.ranks else None)
            )
        context.launchers.feed(self, spec, seats, attempts)

    def _team(self, ranks: int) -> Team:
        me = self._context.peers.me
        return Team(
            [Piece(me, self._context.peers.host_of(me), ranks)], 0, self._context.free_port()
        )

    def _kill(self, run: Run) -> None:
        self._context.launchers.kill(run.id)

    def holds(self) -> Iterator[Hold]:
        untils = itertools.chain(
            (until for _, until in self._fed.values()), itertools.repeat(math.inf)
        )
        return (Hold(until, self._need) for until in itertools.islice(untils, self.seats))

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

    def on_freed(self, seat: Seat) -> None:
        self._context.ledger.release(seat)
        self.seats -= 1
        self._context.shares.add_seats(self.share, -1)


class Dispatcher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lanes: dict[tuple[Share, int], Lane] = {}

    def serve(self, share: Share, need: Amount, room: Room) -> None:
        context = self._context
        is_first = not room.is_contested
        wanted = context.permits.startable(share)
        count = 0 if context.starvation.is_set else room.available(share.spec.timeout_s) // need
        count = min(count, wanted)
        launchers = context.launchers
        even = math.ceil(count / len(launchers.seat_counts))
        for launcher in itertools.cycle(launchers.least_busy_first() if count > 0 else ()):
            started = count and self._lane(share, need, launcher).start(min(even, count), room)
            if not started:
                break
            count -= started
            wanted -= started
        # A seat that passes to the backlog is never offered to those who are ahead in the line.
        if is_first and share.queue:
            for launcher in range(len(launchers.seat_counts)):
                if lane := self._lanes.get((share, launcher)):
                    more = lane.backlog_wanted()
                    while more > 0 and (started := lane.start(more, None)):
                        more -= started
        if wanted > 0 and (lot := context.runs.next_lot(share)):
            context.shares.inputs(share, lot.chunk)
            room.keep(need * max(count, 1))

    def holds(self) -> Iterator[Hold]:
        return (hold for lane in self._lanes.values() for hold in lane.holds())

    def _lane(self, share: Share, need: Amount, launcher: int) -> Lane:
        if not self._lanes.get((share, launcher)):
            self._lanes = {key: lane for key, lane in self._lanes.items() if lane}
            self._lanes[share, launcher] = Lane(self._context, share, need, launcher)
        return self._lanes[share, launcher]
