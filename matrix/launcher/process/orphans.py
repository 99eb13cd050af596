"""Telling which attempt an adopted process belongs to."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from matrix.launcher.process import tree
from matrix.launcher.process.environment import MARK
from matrix.launcher.process.execution import Execution

UNCERTAIN_S = 1.0
"""How long an orphan of uncertain owner delays the end of every execution that could own it.

A process shows no evidence of its owner while it is exiting or in the middle of exec. Within this
time an exiting process is reaped, and one in exec can be examined again.
"""


class Orphan(Struct):
    """A process that the launcher has adopted, or a helper. It stands for its whole tree."""

    pid: int
    candidates: set[Execution]
    """The unfinished executions that could own it."""
    uncertain_until: float

    def belongs_to(self, execution: Execution) -> bool:
        """Whether stopping `execution` stops this orphan too: no other candidate may be active."""
        return execution in self.candidates and all(
            other is execution or not other.active() for other in self.candidates
        )


class Orphans:
    """A pid is a safe key here: it cannot be reused until the launcher reaps it."""

    def __init__(self) -> None:
        self._by_pid: dict[int, Orphan] = {}

    def reaped(self, pid: int) -> Execution | None:
        """Forget a reaped orphan, and return its owner if that was known."""
        orphan = self._by_pid.pop(pid, None)
        return next(iter(orphan.candidates)) if orphan and len(orphan.candidates) == 1 else None

    def assign(self, pid: int, execution: Execution) -> None:
        """Record the owner of a child that the launcher started itself, which needs no evidence."""
        self._by_pid[pid] = Orphan(pid, {execution}, 0.0)

    def update(self, pids: Iterable[int], executions: Collection[Execution], now: float) -> None:
        """Record the current orphans. Their owners are among `executions`, or were released."""
        for pid in pids:
            orphan = self._by_pid.get(pid)
            if orphan is None:
                started = tree.started_before(pid)
                old_enough = {execution for execution in executions if execution.created <= started}
                self._by_pid[pid] = Orphan(pid, _narrow(pid, old_enough), now + UNCERTAIN_S)
            elif len(orphan.candidates) > 1 and not all(
                each.active() for each in orphan.candidates
            ):
                orphan.candidates = _narrow(pid, orphan.candidates)

    def of(self, execution: Execution) -> list[int]:
        return [pid for pid, orphan in self._by_pid.items() if orphan.belongs_to(execution)]

    def unowned(self) -> list[int]:
        return [pid for pid, orphan in self._by_pid.items() if not orphan.candidates]

    def uncertain_until(self, execution: Execution) -> float:
        """When `execution` stops waiting for orphans that could also be a running attempt's."""
        possible = (orphan for orphan in self._by_pid.values() if execution in orphan.candidates)
        shared = (orphan for orphan in possible if not orphan.belongs_to(execution))
        return max((orphan.uncertain_until for orphan in shared), default=0.0)

    def release(self, execution: Execution) -> None:
        """Leave the orphans that `execution` could own to the other candidates."""
        for orphan in self._by_pid.values():
            orphan.candidates.discard(execution)


def _narrow(pid: int, candidates: set[Execution]) -> set[Execution]:
    """The candidates that some evidence points to. With no evidence, all but idle workers.

    No kind of evidence outranks another. A session's id can be reused and a mark can be copied,
    and a conflict must not get a running attempt's process killed.
    """
    sessions = tree.sessions([pid])
    environment = tree.environment(pid)
    files = tree.open_files(pid)
    return {
        execution
        for execution in candidates
        if execution.sessions & sessions
        or MARK + b"=" + execution.mark in environment
        or any(capture.pipe_name() in files for capture in execution.captures())
    } or {execution for execution in candidates if not execution.idle}
