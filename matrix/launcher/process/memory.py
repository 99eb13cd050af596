"""Enforcing the memory limits of attempts."""

from collections.abc import Callable, Collection, Iterable

from matrix.launcher.errors import stderr_line
from matrix.launcher.loop import Loop, Timer, clock
from matrix.launcher.process import tree
from matrix.launcher.process.execution import Execution, ExecutionState

POLL_S = 0.2
_CONFIRM_S = 0.02
_REST_PER_WORK = 10
"""Polling takes at most about a tenth of the launcher's time, however large the tasks are."""


class MemoryLimits:
    """Polls the executions that have a memory limit. While there are none it costs nothing."""

    def __init__(
        self,
        loop: Loop,
        members: Callable[[Collection[Execution]], Iterable[list[int]]],
        on_excess: Callable[[Execution, bytes], None],
    ) -> None:
        """`members` lists the processes of each execution. `on_excess` is given an explanation."""
        self._timer = Timer(loop, self._poll)
        self._members = members
        self._on_excess = on_excess
        self._watched: set[Execution] = set()
        self._over_limit: set[Execution] = set()

    def watch(self, execution: Execution) -> None:
        if not self._watched:
            self._timer.fire_by(clock() + POLL_S)
        self._watched.add(execution)

    def forget(self, execution: Execution) -> None:
        self._watched.remove(execution)

    def _poll(self) -> None:
        if not self._watched:
            return
        began = clock()
        executions = [
            execution for execution in self._watched if execution.state is not ExecutionState.KILLED
        ]
        was_over_limit, self._over_limit = self._over_limit, set()
        for execution, pids in zip(executions, self._members(executions), strict=True):
            ranks = execution.ranks_here
            limit = _limit(execution, ranks)
            # The cheap figure counts a shared page once for each process, so it is an upper bound.
            if sum(map(tree.resident_bytes, pids)) <= limit:
                continue
            used = sum(map(tree.proportional_bytes, pids))
            if used <= limit:
                continue
            if execution in was_over_limit:
                execution.note_memory(used)
                self._on_excess(execution, _explanation(used, limit, ranks))
            else:
                # One reading is not proof: a process that forks or exits during it moves shared
                # pages between the processes already counted and the rest.
                self._over_limit.add(execution)
        now = clock()
        rest = _CONFIRM_S if self._over_limit else POLL_S
        self._timer.fire_by(now + max(rest, (now - began) * _REST_PER_WORK))


def host_memory() -> tuple[int, int]:
    """How much there is, and how much is available."""
    with open("/proc/meminfo", "rb") as file:
        kib = {row[0]: int(row[1]) for row in map(bytes.split, file)}
    return kib[b"MemTotal:"] << 10, kib[b"MemAvailable:"] << 10


def _limit(execution: Execution, ranks: int) -> int:
    """A slot has more than the spec asks for only after an earlier attempt ran out."""
    asked, own = execution.spec.demand.memory_bytes, execution.attempt.limits
    if execution.slot.memory_bytes > asked * ranks:
        return execution.slot.memory_bytes
    return ((own and own.memory_bytes) or asked) * ranks


def _explanation(used: int, limit: int, ranks: int) -> bytes:
    scope = f" for its {ranks} ranks on this node" if ranks > 1 else ""
    return stderr_line(
        f"killed for using {used / 2**20:.1f} MiB of memory, over its limit of"
        f" {limit / 2**20:.1f} MiB{scope}; ask for more with --mem"
    )
