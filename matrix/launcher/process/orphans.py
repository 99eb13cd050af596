"""Telling which attempt an adopted process belongs to."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from matrix.launcher.process import tree
from matrix.launcher.process.environment import MARK
from matrix.launcher.process.execution import Execution

UNCERTAIN_S = 1.0
"""How long an orphan of uncertain owner holds up every run that could own it.

A process shows no evidence while it is exiting or in the middle of exec. In this time the first
is reaped, and the second can be examined again.
"""


class Orphan(Struct):
    """A child of the launcher that is no leader. It stands for its whole tree."""

    pid: int
    candidates: set[Execution]
    """The unfinished runs that could own it."""
    uncertain_until: float

    def belongs_to(self, execution: Execution) -> bool:
        """Whether stopping `execution` stops this too: no other suspect may still be running."""
        return execution in self.candidates and all(
            other is execution or not other.active() for other in self.candidates
        )


class Orphans:
    """A pid is a safe key here: it cannot be reused until the launcher reaps it."""

    def __init__(self) -> None:
        self._by_pid: dict[int, Orphan] = {}

    def reaped(self, pid: int) -> Execution | None:
        """Its owner, if that was known."""
        orphan = self._by_pid.pop(pid, None)
        return next(iter(orphan.candidates)) if orphan and len(orphan.candidates) == 1 else None

    def assign(self, pid: int, execution: Execution) -> None:
        """The launcher started it for `execution`, so it needs no evidence."""
        self._by_pid[pid] = Orphan(pid, {execution}, 0.0)

    def update(self, pids: Iterable[int], executions: Collection[Execution], now: float) -> None:
        """Take note of the current orphans. Their owners are among `executions`, or were released."""
        for pid in pids:
            orphan = self._by_pid.get(pid)
            if orphan is None:
                created = tree.started_before(pid)
                old_enough = {execution for execution in executions if execution.created <= created}
                self._by_pid[pid] = Orphan(pid, _narrow(pid, old_enough), now + UNCERTAIN_S)
            elif len(orphan.candidates) > 1 and not all(r.active() for r in orphan.candidates):
                orphan.candidates = _narrow(pid, orphan.candidates)

    def of(self, execution: Execution) -> list[int]:
        return [pid for pid, orphan in self._by_pid.items() if orphan.belongs_to(execution)]

    def unowned(self) -> list[int]:
        return [pid for pid, orphan in self._by_pid.items() if not orphan.candidates]

    def uncertain_until(self, execution: Execution) -> float:
        """When `execution` stops waiting for orphans that could also be a running attempt's."""
        shared = (
            o
            for o in self._by_pid.values()
            if execution in o.candidates and not o.belongs_to(execution)
        )
        return max((orphan.uncertain_until for orphan in shared), default=0.0)

    def release(self, execution: Execution) -> None:
        """Leave the orphans that `execution` could own to the other suspects."""
        for orphan in self._by_pid.values():
            orphan.candidates.discard(execution)


def _narrow(pid: int, candidates: set[Execution]) -> set[Execution]:
    """The suspects that some evidence points to, or all but idle workers if none does.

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
