"""Attempts that are function calls: they go in batches to the worker that has their slot."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from matrix.launcher.errors import LaunchError, stderr_line
from matrix.launcher.groups import Group
from matrix.launcher.loop import NEVER, Timer, clock
from matrix.launcher.output.excerpts import LiveStream
from matrix.launcher.process.execution import Execution
from matrix.launcher.services import Services
from matrix.launcher.workers.lending import Loans
from matrix.launcher.workers.pool import WorkerPool
from matrix.launcher.workers.worker import WorkerHandle
from matrix.model.launcher_messages import RAN_AGAIN, REPORT_S, Attempt, Ended, Slot
from matrix.model.outcome import Outcome

BATCH_S = 0.005
BATCH_CALLS = 128
START_S = 300.0
"""How long a worker may take to start, on top of its first call's timeout."""
RESTART_S = 1.0
"""For this long after a worker failed to start, calls that need a new one fail as it did."""
_REMARKS_KEPT = 256
_RERUN_REMARK = (
    f"{RAN_AGAIN} in a new worker: it was killed for memory in one that had made earlier calls, "
    "which may have left some"
)


class _StartFailure(NamedTuple):
    retry_at: float
    exit_code: int
    stderr: bytes


class _FailedBefore(LaunchError):
    def __init__(self, failure: _StartFailure) -> None:
        self.exit_code, self.stderr_line = failure.exit_code, failure.stderr


class FunctionRunner:
    def __init__(self, services: Services, has_lease: Callable[[], bool]) -> None:
        self._reporter = services.reporter
        self._pool = WorkerPool(services)
        self._loans = Loans(services)
        self._has_lease = has_lease
        self._timer = Timer(services.loop, self._on_timer)
        self._busy: dict[WorkerHandle, Group] = {}
        self._failures: dict[int, _StartFailure] = {}
        """By group, the last worker that failed to start."""
        self._remarks: dict[int, str] = {}
        """By group, what to say with its next call of a worker that was replaced."""
        self._rerun: Attempt | None = None
        """The call that is being given a new worker."""

    def start(self, group: Group, slot: Slot, attempt: Attempt) -> None:
        """Put a worker in the slot, with this call and perhaps more from the backlog."""
        number = group.definition.group
        worker = None if attempt is self._rerun else self._pool.reuse(group.definition, slot)
        if worker is None:
            if (failure := self._failures.get(number)) and clock() < failure.retry_at:
                raise _FailedBefore(failure)
            worker = self._pool.start(
                group.definition, slot, attempt, self._on_ready, self._on_loan
            )
        if remark := _RERUN_REMARK if attempt is self._rerun else self._remarks.pop(number, None):
            worker.remark_on_next_call(remark)
        self._busy[worker] = group
        self._give(group, worker, attempt)

    def live_streams(self) -> list[LiveStream]:
        return [stream for worker in self._busy for stream in worker.live_streams()]

    def free_gpus(self, groups: Iterable[Group]) -> None:
        """Kill the idle workers that are in the way on the GPUs of these groups' slots."""
        self._pool.free_gpus({slot.id: slot for one in groups for slot in one.gpu_slots.values()})

    def retire(self, job: int) -> None:
        self._pool.retire_job(job)

    def kill(self, attempts: set[int], at_once: bool) -> None:
        for worker in self._busy:
            if any(call.id in attempts for call in worker.calls):
                # First, so that the signal cannot land on the call after the one that is meant.
                worker.take_back()
                if worker.calls and worker.calls[0].id in attempts:
                    self._pool.stop(worker, at_once=at_once or not worker.has_started)

    def on_finished(self, execution: Execution) -> None:
        """Report the calls of a worker whose last process is dead, and refill its slot."""
        worker = self._pool.remove(execution.attempt.id)
        self._loans.forget(worker)
        innocent = worker.take_innocent()
        if (complaint := worker.finish()) is not None:
            now = clock()
            self._failures = {g: each for g, each in self._failures.items() if now < each.retry_at}
            self._failures[execution.group] = _StartFailure(
                now + RESTART_S, execution.exit_code, complaint
            )
        if group := self._busy.pop(worker, None):
            if innocent:
                self._run_again(group, execution.slot, innocent)
            else:
                group.pass_on(execution.slot, is_starved=execution.is_starved)

    def _run_again(self, group: Group, slot: Slot, call: Attempt) -> None:
        if group.is_lent(slot) or not self._has_lease():
            # There are no cores to run it on, so the node queues it, and counts no failure.
            now, remark = self._reporter.now(), stderr_line(f"this call {_RERUN_REMARK}")
            outcome = Outcome("memory", None, now, now, stderr=remark)
            self._reporter.ended(Ended(call.id, outcome, interrupted=True))
        else:
            self._rerun = call
            group.backlog.put_first(call)
        group.fill(slot)
        self._rerun = None

    def _on_ready(self, worker: WorkerHandle) -> None:
        if worker.calls:
            # The worker has only now been spawned or become ready, and has its first call.
            self._watch(worker)
        elif self._has_lease() and worker.is_usable():
            group = self._busy[worker]
            if self._is_spent(group, worker):
                # It keeps its slot until it is dead, as its memory and GPUs are the slot's.
                self._pool.retire(worker)
                self._reporter.mark_urgent()
            elif first := group.next_for(worker.execution.slot):
                self._give(group, worker, first)
                if group.backlog.ran_low():
                    self._reporter.mark_urgent()
            else:
                del self._busy[worker]
                self._pool.add_idle(worker)
                group.free(worker.execution.slot)

    def _is_spent(self, group: Group, worker: WorkerHandle) -> bool:
        if not worker.calls_left:
            return True
        if not self._pool.must_replace(worker, group.definition.memory_bytes):
            return False
        if len(self._remarks) >= _REMARKS_KEPT:
            del self._remarks[next(iter(self._remarks))]
        self._remarks[group.definition.group] = (
            f"ran in another worker, as earlier calls had left {worker.memory.used_bytes >> 20} "
            "MiB in the last one. They may be leaking memory."
        )
        return True

    def _on_loan(self, worker: WorkerHandle, byte: bytes) -> None:
        self._loans.on_byte(self._busy[worker], worker, byte)

    def _give(self, group: Group, worker: WorkerHandle, first: Attempt) -> None:
        backlog, more = group.backlog, 0
        if worker.call_s is not None and group.definition.spec.timeout_s is None:
            size = min(BATCH_CALLS, worker.calls_left, int(BATCH_S / max(worker.call_s, 1e-9)))
            # No more than this slot's part of the backlog, so that every slot that was just fed
            # finds a call.
            more = max(0, min(size, (len(backlog) + 1) // group.slots) - 1)
        return_by = backlog.deadline()
        worker.give([first, *backlog.take_many(more)], return_by)
        self._watch(worker)

    def _watch(self, worker: WorkerHandle) -> None:
        self._timer.fire_by(min(worker.since + REPORT_S, worker.return_by, self._deadline(worker)))

    def _deadline(self, worker: WorkerHandle) -> float:
        timeout_s = self._busy[worker].definition.spec.timeout_s
        if timeout_s is None or not worker.execution.has_started:
            return NEVER
        return worker.since + timeout_s + (0 if worker.has_started else START_S)

    def _on_timer(self) -> None:
        now = clock()
        for worker in self._busy:
            if worker.return_by <= now:
                worker.take_back()
            # Before the deadline is looked at, so that an end which is noticed late is no timeout.
            worker.collect()
            self._timer.fire_by(worker.return_by)
            if worker.report_start():
                self._timer.fire_by(now + REPORT_S)
            if worker.calls and worker.is_usable():
                if (deadline := self._deadline(worker)) <= now:
                    self._pool.time_out(worker)
                else:
                    self._timer.fire_by(deadline)
