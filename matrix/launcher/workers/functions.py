"""Attempts that are function calls: they go in batches to the worker that has their slot."""

from collections.abc import Callable

from matrix.launcher.errors import LaunchError
from matrix.launcher.groups import Group
from matrix.launcher.loop import NEVER, Timer, clock
from matrix.launcher.parts import Parts
from matrix.launcher.process.runs import Run
from matrix.launcher.workers.pool import Pool
from matrix.launcher.workers.worker import Worker
from matrix.model.launcher_messages import REPORT_S, Attempt, Slot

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
        self._timer = Timer(parts.loop, self._on_timer)
        self._slotted: dict[Worker, Group] = {}
        self._failures: dict[int, tuple[float, int, bytes]] = {}
        """By group: until when no worker is started, and the last one's exit code and output."""

    def start(self, group: Group, slot: Slot, attempt: Attempt) -> None:
        """Put a worker in the slot, with this call and perhaps more from the backlog."""
        number = group.definition.group
        worker = self._pool.reuse(number, slot)
        if worker is None:
            if (failure := self._failures.get(number)) and clock() < failure[0]:
                raise _FailedBefore(*failure[1:])
            worker = self._pool.start(group.definition, slot, attempt, self._on_ready)
        self._slotted[worker] = group
        self._give(group, worker, attempt)

    def make_room(self, slots: list[Slot]) -> None:
        """Commands are about to run in these."""
        for slot in slots:
            if slot.gpu_ids:
                self._pool.vacate(slot)

    def kill(self, attempts: set[int], at_once: bool) -> None:
        for worker in self._slotted:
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
        if group := self._slotted.pop(worker, None):
            group.fill(run.slot)

    def close(self) -> None:
        for worker in self._pool.workers():
            worker.close()

    def _on_ready(self, worker: Worker) -> None:
        if worker.calls:
            # It has only now started, and been sent the call that it was started for.
            self._watch(worker)
        elif self._has_lease() and worker.is_sound():
            group = self._slotted[worker]
            if first := group.backlog.take():
                self._give(group, worker, first)
                self._news.urgent |= group.backlog.ran_low()
            else:
                del self._slotted[worker]
                self._pool.rest(worker)
                group.free(worker.run.slot)

    def _give(self, group: Group, worker: Worker, first: Attempt) -> None:
        backlog, more = group.backlog, 0
        if worker.call_s is not None and group.definition.spec.timeout_s is None:
            size = min(BATCH_CALLS, int(BATCH_S / max(worker.call_s, 1e-9)))
            # No more than its part, so that every slot that was just fed finds a call.
            more = max(0, min(size, (len(backlog) + 1) // group.slots) - 1)
        return_by = backlog.deadline()
        worker.give([first, *backlog.take_many(more)], return_by)
        self._watch(worker)

    def _watch(self, worker: Worker) -> None:
        self._timer.ring_by(min(worker.since + REPORT_S, worker.return_by, self._deadline(worker)))

    def _deadline(self, worker: Worker) -> float:
        timeout_s = self._slotted[worker].definition.spec.timeout_s
        if timeout_s is None:
            return NEVER
        return worker.since + timeout_s + (0 if worker.has_started else START_S)

    def _on_timer(self) -> None:
        now = clock()
        for worker in self._slotted:
            if worker.return_by <= now:
                worker.take_back()
            # Before the deadline is looked at, so that an end which is noticed late is no timeout.
            worker.collect()
            self._timer.ring_by(worker.return_by)
            if worker.announce():
                self._timer.ring_by(now + REPORT_S)
            if worker.calls and worker.is_sound():
                if (deadline := self._deadline(worker)) <= now:
                    self._pool.time_out(worker)
                else:
                    self._timer.ring_by(deadline)
