"""The launcher's side of the loans of cores, between the workers and the node."""

from functools import partial

from matrix.launcher.errors import stderr_line
from matrix.launcher.groups import Group
from matrix.launcher.services import Services
from matrix.launcher.workers.protocol import FORGO, LEND, RECLAIM
from matrix.launcher.workers.worker import WorkerHandle
from matrix.model.launcher_messages import Slot


class Loans:
    def __init__(self, services: Services) -> None:
        self._reporter, self._supervisor = services.reporter, services.supervisor
        self._unanswered: set[WorkerHandle] = set()

    def on_byte(self, group: Group, worker: WorkerHandle, byte: bytes) -> None:
        if byte == LEND:
            self._lend(group, worker)
        elif byte == RECLAIM and worker in self._unanswered:
            self._reporter.reclaimed(worker.execution.slot.id)
        elif byte == FORGO:
            self._answer(worker)

    def forget(self, worker: WorkerHandle) -> None:
        self._unanswered.discard(worker)

    def _lend(self, group: Group, worker: WorkerHandle) -> None:
        # The worker begins no further call before it is answered, so calls[0] is the lender.
        worker.take_back()
        worker.report_start()
        self._unanswered.add(worker)
        group.lend(worker.execution.slot, worker.calls[0].id, partial(self._resume, worker))

    def _resume(self, worker: WorkerHandle, slot: Slot) -> None:
        try:
            worker.take_slot(slot)
        except OSError as error:
            remark = stderr_line(f"cannot go on after waiting, on CPUs {slot.cpu_ids}: {error}")
            self._supervisor.fail(worker.execution, "launch", 1, remark)
            worker.tell_to_exit()
        self._answer(worker)

    def _answer(self, worker: WorkerHandle) -> None:
        if worker in self._unanswered:
            self._unanswered.remove(worker)
            worker.answer_loan()
