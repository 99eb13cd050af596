"""Telling which attempt an adopted process belongs to."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from matrix.launcher.process import tree
from matrix.launcher.process.environment import MARK
from matrix.launcher.process.runs import Run

DOUBT_S = 1.0
"""How long an orphan of uncertain owner holds up every run that could own it.

A process shows no evidence while it is exiting or in the middle of exec. In this time the first
is reaped, and the second can be examined again.
"""


class Orphan(Struct):
    """A child of the launcher that is no leader. It stands for its whole tree."""

    pid: int
    suspects: set[Run]
    """The unfinished runs that could own it."""
    doubted_until: float

    def belongs_to(self, run: Run) -> bool:
        """Whether stopping `run` stops this too: no other suspect may still be running."""
        return run in self.suspects and all(
            other is run or not other.active() for other in self.suspects
        )


class Orphans:
    """A pid is a safe key here: it cannot be reused until the launcher reaps it."""

    def __init__(self) -> None:
        self._by_pid: dict[int, Orphan] = {}

    def reaped(self, pid: int) -> Run | None:
        """Its owner, if that was known."""
        orphan = self._by_pid.pop(pid, None)
        return next(iter(orphan.suspects)) if orphan and len(orphan.suspects) == 1 else None

    def assign(self, pid: int, run: Run) -> None:
        """The launcher started it for `run`, so it needs no evidence."""
        self._by_pid[pid] = Orphan(pid, {run}, 0.0)

    def update(self, pids: Iterable[int], runs: Collection[Run], now: float) -> None:
        """Take note of the current orphans. Their owners are among `runs`, or were released."""
        for pid in pids:
            orphan = self._by_pid.get(pid)
            if orphan is None:
                born = tree.born_before(pid)
                old_enough = {run for run in runs if run.born <= born}
                self._by_pid[pid] = Orphan(pid, _narrow(pid, old_enough), now + DOUBT_S)
            elif len(orphan.suspects) > 1 and not all(r.active() for r in orphan.suspects):
                orphan.suspects = _narrow(pid, orphan.suspects)

    def of(self, run: Run) -> list[int]:
        return [pid for pid, orphan in self._by_pid.items() if orphan.belongs_to(run)]

    def unowned(self) -> list[int]:
        return [pid for pid, orphan in self._by_pid.items() if not orphan.suspects]

    def doubted_until(self, run: Run) -> float:
        """When `run` stops waiting for orphans that could also be a running attempt's."""
        shared = (o for o in self._by_pid.values() if run in o.suspects and not o.belongs_to(run))
        return max((orphan.doubted_until for orphan in shared), default=0.0)

    def release(self, run: Run) -> None:
        """Leave the orphans that `run` could own to the other suspects."""
        for orphan in self._by_pid.values():
            orphan.suspects.discard(run)


def _narrow(pid: int, suspects: set[Run]) -> set[Run]:
    """The suspects that some evidence points to, or all but idle workers if none does.

    No kind of evidence outranks another. A session's id can be reused and a mark can be copied,
    and a conflict must not get a running attempt's process killed.
    """
    sessions = tree.sessions([pid])
    environment = tree.environment(pid)
    files = tree.open_files(pid)
    return {
        run
        for run in suspects
        if run.sessions & sessions
        or MARK + b"=" + run.mark in environment
        or any(capture.pipe_name() in files for capture in run.captures())
    } or {run for run in suspects if not run.idle}
