"""Attempts that are function calls: they go in batches to the worker that has their seat."""

from collections.abc import Callable

from matrix.launcher.errors import LaunchError
from matrix.launcher.groups import Group
from matrix.launcher.loop import NEVER, Alarm, clock
from matrix.launcher.parts import Parts
from matrix.launcher.process.runs import Run
from matrix.launcher.workers.pool import Pool
from matrix.launcher.workers.worker import Worker
from matrix.model.launcher_messages import REPORT_S, Attempt, Seat

BATCH_S = 0.005
BATCH_CALLS = 128
START_S = 300.0
"""What a worker may take to start, on top of its first call's timeout."""
RESTART_S = 1.0
"""For this long after a worker failed to start, calls that need a new one fail as it did."""


class _FailedBefore(LaunchError):
    def __init__(self, exit_code: int, stderr: bytes) -> None:
        self.exit_code, self.line = exit_code, stderr


class Functions:
    def __init__(self, parts: Parts, has_lease: Callable[[], bool]) -> None:
        self._news = parts.news
        self._pool = Pool(parts)
        self._has_lease = has_lease
        self._alarm = Alarm(parts.loop, self._on_alarm)
        self._seated: dict[Worker, Group] = {}
        self._failures: dict[int, tuple[float, int, bytes]] = {}
        """By group: until when no worker is started, and the last one's exit code and output."""

    def start(self, group: Group, seat: Seat, attempt: Attempt) -> None:
        """Put a worker in the seat, with this call and perhaps more from the backlog."""
        number = group.definition.group
        worker = self._pool.reuse(number, seat)
        if worker is None:
            if (failure := self._failures.get(number)) and clock() < failure[0]:
                raise _FailedBefore(*failure[1:])
            worker = self._pool.start(group.definition, seat, attempt, self._on_ready)
        self._seated[worker] = group
        self._give(group, worker, attempt)

    def make_room(self, seats: list[Seat]) -> None:
        """Commands are about to run in these."""
        for seat in seats:
            if seat.gpu_ids:
                self._pool.vacate(seat)

    def kill(self, attempts: set[int], at_once: bool) -> None:
        for worker in self._seated:
            if any(call.id in attempts for call in worker.calls):
                # First, so that the signal cannot land on the call after the one that is meant.
                worker.take_back()
                if worker.calls and worker.calls[0].id in attempts:
                    self._pool.stop(worker, at_once=at_once or not worker.has_started)

    def on_over(self, run: Run) -> None:
        """The last process of a worker is dead."""
        worker = self._pool.remove(run.attempt.id)
        outcome = worker.finish()
        # A blob belongs to one attempt, so it cannot be repeated.
        if outcome and outcome.reason == "launch" and isinstance(outcome.stderr, bytes):
            now = clock()
            self._failures = {g: entry for g, entry in self._failures.items() if now < entry[0]}
            self._failures[run.group] = (now + RESTART_S, run.exit_code, outcome.stderr)
        if group := self._seated.pop(worker, None):
            group.fill(run.seat)

    def close(self) -> None:
        for worker in self._pool.workers():
            worker.close()

    def _on_ready(self, worker: Worker) -> None:
        if worker.calls:
            # It has only now started, and been sent the call that it was started for.
            self._watch(worker)
        elif self._has_lease() and worker.is_sound():
            group = self._seated[worker]
            if first := group.backlog.take():
                self._give(group, worker, first)
                self._news.urgent |= group.backlog.ran_low()
            else:
                del self._seated[worker]
                self._pool.rest(worker)
                group.free(worker.run.seat)

    def _give(self, group: Group, worker: Worker, first: Attempt) -> None:
        backlog, more = group.backlog, 0
        if worker.call_s is not None and group.definition.spec.timeout_s is None:
            size = min(BATCH_CALLS, int(BATCH_S / max(worker.call_s, 1e-9)))
            # No more than its part, so that every seat that was just fed finds a call.
            more = max(0, min(size, (len(backlog) + 1) // group.seats) - 1)
        return_by = backlog.deadline()
        worker.give([first, *backlog.take_many(more)], return_by)
        self._watch(worker)

    def _watch(self, worker: Worker) -> None:
        self._alarm.ring_by(min(worker.since + REPORT_S, worker.return_by, self._deadline(worker)))

    def _deadline(self, worker: Worker) -> float:
        timeout_s = self._seated[worker].definition.spec.timeout_s
        if timeout_s is None:
            return NEVER
        return worker.since + timeout_s + (0 if worker.has_started else START_S)

    def _on_alarm(self) -> None:
        now = clock()
        for worker in self._seated:
            if worker.return_by <= now:
                worker.take_back()
            # Before the deadline is looked at, so that an end which is noticed late is no timeout.
            worker.collect()
            self._alarm.ring_by(worker.return_by)
            if worker.announce():
                self._alarm.ring_by(now + REPORT_S)
            if worker.calls and worker.is_sound():
                if (deadline := self._deadline(worker)) <= now:
                    self._pool.time_out(worker)
                else:
                    self._alarm.ring_by(deadline)
