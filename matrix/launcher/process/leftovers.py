"""The processes that a task's command leaves running when it exits."""

from collections.abc import Collection

from matrix.launcher.process import tree
from matrix.model.outcome import COMMAND_BYTES, COMMANDS_NAMED, KilledProcesses

LINGER_S = 1.0
"""Leftovers may go on for this long, and for as long again whenever they are found at work."""
_WORKING_S = 0.05
"""A loop that only sleeps and looks uses less of the CPU in LINGER_S."""


class LeftoverProcesses:
    """Tells a helper that is finishing, as in `> >(gzip >file)`, from one that only waits."""

    def __init__(self, pids: Collection[int], until: float) -> None:
        self.until = until
        """A reading of the boot clock, at which they are stopped even if they are at work."""
        self._cpu_s = {pid: tree.cpu_seconds(pid) for pid in pids}

    def are_working(self, pids: Collection[int]) -> bool:
        """Whether they have computed since the last look, or are waiting for a CPU or a disk."""
        before, self._cpu_s = self._cpu_s, {pid: tree.cpu_seconds(pid) for pid in pids}
        used_s = sum(seconds - before.get(pid, 0.0) for pid, seconds in self._cpu_s.items())
        return used_s >= _WORKING_S or any(map(tree.is_busy, pids))


def describe(pids: Collection[int]) -> KilledProcesses | None:
    """None if all are exiting. Only the innermost are named: a subshell has its parent's words."""
    alive = {pid: words for pid in pids if (words := tree.command_line(pid))}
    if not alive:
        return None
    innermost = [pid for pid in alive if alive.keys().isdisjoint(tree.children(pid))]
    commands = dict.fromkeys(alive[pid][:COMMAND_BYTES] for pid in innermost)
    return KilledProcesses(len(alive), tuple(commands)[:COMMANDS_NAMED])
