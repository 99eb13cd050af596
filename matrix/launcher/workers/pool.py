"""A launcher's workers: started, put in slots, kept while idle, and ended."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from matrix.launcher.errors import StartFailure, Starved
from matrix.launcher.loop import Timer, clock
from matrix.launcher.process.start import ProcessStarter
from matrix.launcher.services import Services
from matrix.launcher.workers.leaks import is_node_full
from matrix.launcher.workers.pipes import EXTRA_DESCRIPTORS
from matrix.launcher.workers.worker import WorkerHandle
from matrix.model.command import Command, Pattern
from matrix.model.gpu_shares import WHOLE
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt, Define, Slot

IDLE_S = 60.0
EXIT_S = 2.0
"""How long a worker that was told to exit has for its exit handlers, before SIGTERM."""
_IDLE_PER_SLOT = 2
_MIN_IDLE = 4
_ARGUMENTS = (b"-P", b"-m", b"matrix.futures.worker", b"0")


class WorkerPool:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._supervisor, self._budget = services.supervisor, services.budget
        self._timer = Timer(services.loop, self._on_timer)
        self._ids = itertools.count(-1, -1)
        """Attempt ids for the workers' executions, which the daemon never hears of."""
        self._workers: dict[int, WorkerHandle] = {}
        self._idle: dict[WorkerHandle, None] = {}
        """The workers that have been idle longest come first."""
        self._exiting: dict[WorkerHandle, float] = {}
        self._max_idle = _MIN_IDLE
        self._retiring: set[int] = set()
        """The jobs that have workers, and are to have none."""

    def reuse(self, definition: Define, slot: Slot) -> WorkerHandle | None:
        """An idle worker for this slot, by preference one that is on its CPUs already."""
        found = None
        for worker in reversed(self._idle):
            last = worker.execution.slot
            fits = last.cores == slot.cores and last.gpu_ids == slot.gpu_ids
            if fits and worker.can_serve(definition) and worker.is_usable():
                if last.cpu_ids == slot.cpu_ids:
                    found = worker
                    break
                found = found or worker
        if found is None:
            return None
        try:
            found.take_slot(slot)
        except OSError:
            return None  # Starting a new one on those CPUs will say what is wrong with them.
        del self._idle[found]
        return found

    def start(
        self,
        definition: Define,
        slot: Slot,
        first: Attempt,
        on_ready: Callable[[WorkerHandle], None],
        on_loan: Callable[[WorkerHandle, bytes], None],
    ) -> WorkerHandle:
        """Begin to start a worker in the slot, for `first`. Raises LaunchError or Starved."""
        as_command = replace(definition, spec=_as_command(definition.spec))
        starter = ProcessStarter(self._services.node, as_command)
        execution = starter.new_execution(slot, replace(first, id=next(self._ids)))
        if not self._budget.reserve(execution.attempt.id, EXTRA_DESCRIPTORS):
            self.shrink()
            raise Starved
        try:
            worker = WorkerHandle(self._services, execution, definition, on_ready, on_loan)
        except StartFailure:
            self._budget.release(execution.attempt.id)
            raise
        self._supervisor.add(execution)
        then = partial(self._on_start, worker)
        self._supervisor.start(execution, partial(starter.run, execution), then)
        self._workers[execution.attempt.id] = worker
        busy = len(self._workers) - len(self._idle) - len(self._exiting)
        self._max_idle = max(self._max_idle, _IDLE_PER_SLOT * busy)
        return worker

    def add_idle(self, worker: WorkerHandle) -> None:
        """Keep a worker that has left its slot, for reuse."""
        worker.leave_slot()
        self._idle[worker] = None
        self._timer.fire_by(worker.since + IDLE_S)
        if worker.job in self._retiring:
            self.retire(worker)
        elif len(self._idle) > self._max_idle:
            self.shrink()

    def shrink(self) -> None:
        """Retire the worker that has been idle longest, if there is one."""
        if self._idle:
            self.retire(next(iter(self._idle)))

    def retire(self, worker: WorkerHandle) -> None:
        """Have a worker that has no calls exit in order."""
        self._idle.pop(worker, None)
        worker.tell_to_exit()
        self._exiting[worker] = deadline = clock() + EXIT_S
        self._timer.fire_by(deadline)

    def retire_job(self, job: int) -> None:
        self._retiring.add(job)
        for worker in [each for each in self._idle if each.job == job]:
            self.retire(worker)
        self._report_if_retired(job)

    def _report_if_retired(self, job: int) -> None:
        if job in self._retiring and all(each.job != job for each in self._workers.values()):
            self._retiring.remove(job)
            self._services.reporter.retired(job)

    def must_replace(self, worker: WorkerHandle, node_bytes: int) -> bool:
        """Whether a worker that is between batches keeps too much memory."""
        memory = worker.memory
        if not memory.sample():
            return False
        if memory.limit_bytes:
            return memory.nears_limit()
        staying = [each.memory for each in self._workers.values() if each not in self._exiting]
        if not is_node_full(staying, node_bytes):
            return False
        for idle in [each for each in self._idle if each.memory.is_leaking(staying, node_bytes)]:
            self.retire(idle)
        return memory.is_leaking(staying, node_bytes)

    def free_gpus(self, in_use: Mapping[int, Slot]) -> None:
        """Kill the idle workers that may have memory which these slots, by id, need on their GPUs.

        Those that were used last stay, as long as their shares fit beside the slots'.
        """
        used: Counter[str] = Counter()
        for slot in in_use.values():
            used += _gpu_parts(slot)
        for worker in [*reversed(self._idle), *self._exiting]:
            last = worker.execution.slot
            if not last.gpu_ids or last.id in in_use:
                continue
            with_it = used + _gpu_parts(last)
            if all(with_it[gpu] <= WHOLE for gpu in last.gpu_ids):
                used = with_it
            else:
                self._idle.pop(worker, None)
                self.stop(worker, at_once=True)

    def stop(self, worker: WorkerHandle, *, at_once: bool) -> None:
        self._supervisor.interrupt([worker.execution.attempt.id], at_once)
        worker.tell_to_exit()

    def time_out(self, worker: WorkerHandle) -> None:
        self._supervisor.fail(worker.execution, "timeout", 0, b"")
        worker.tell_to_exit()

    def remove(self, execution_id: int) -> WorkerHandle:
        """Remove and return a worker whose processes are dead."""
        worker = self._workers.pop(execution_id)
        self._idle.pop(worker, None)
        self._exiting.pop(worker, None)
        self._budget.release(execution_id)
        self._report_if_retired(worker.job)
        return worker

    def _on_start(self, worker: WorkerHandle, pid: int, failure: StartFailure | None) -> None:
        if failure is None:
            worker.on_spawned()
        else:
            self._supervisor.fail_to_start(worker.execution, failure)

    def _on_timer(self) -> None:
        now = clock()
        for worker in list(self._idle):
            if now < worker.since + IDLE_S:
                self._timer.fire_by(worker.since + IDLE_S)
            else:
                self.retire(worker)
        for worker, deadline in self._exiting.items():
            if now < deadline:
                self._timer.fire_by(deadline)
            else:
                self.stop(worker, at_once=False)


def _gpu_parts(slot: Slot) -> Counter[str]:
    return Counter(dict.fromkeys(slot.gpu_ids, slot.gpu_share or WHOLE))


def _as_command(spec: JobSpec) -> JobSpec:
    """The spec of the worker process itself. The timeout is for each call, not for its life."""
    assert spec.python is not None
    # A worker opens the files of each call itself.
    out, err = ("keep" if isinstance(to, Pattern) else to for to in (spec.stdout, spec.stderr))
    command = Command((spec.python.executable, *_ARGUMENTS))
    return replace(spec, command=command, timeout_s=None, stdout=out, stderr=err)
