"""Measuring the memory of attempts, and holding them to their limits."""

import os
from collections.abc import Callable, Collection, Iterable

from matrix.launcher.errors import line
from matrix.launcher.loop import Loop, Timer, clock
from matrix.launcher.process import tree
from matrix.launcher.process.runs import Phase, Run

POLL_S = 0.2
_CONFIRM_S = 0.02
_REST_PER_WORK = 10
"""Polling takes at most about a tenth of the launcher's time, however large the tasks are."""
_COUNTING_ERROR_BYTES = 1 << 20
"""The kernel counts resident pages in batches."""


class Peaks:
    """Reads the ru_maxrss of children.

    A child shares the launcher's memory until it execs, and the kernel charges that to its peak.
    So a figure no higher than the launcher's own peak says nothing about the task.
    """

    def __init__(self) -> None:
        self._floor_bytes = 0

    def record(self, run: Run, ru_maxrss: int) -> None:
        peak = ru_maxrss * 1024
        # The floor only rises, so most small tasks are told by the last reading.
        if peak > self._floor_bytes:
            self._floor_bytes = tree.peak_bytes(os.getpid()) + _COUNTING_ERROR_BYTES
            if peak > self._floor_bytes:
                run.max_rss_bytes = max(run.max_rss_bytes, peak)


class Limits:
    """Polls the runs that have a limit. While there are none it costs nothing."""

    def __init__(
        self,
        loop: Loop,
        members: Callable[[Collection[Run]], Iterable[list[int]]],
        on_excess: Callable[[Run, bytes], None],
    ) -> None:
        """`members` lists the processes of each run. `on_excess` is given an explanation."""
        self._timer = Timer(loop, self._poll)
        self._members = members
        self._on_excess = on_excess
        self._watched: set[Run] = set()
        self._suspects: set[Run] = set()

    def watch(self, run: Run) -> None:
        if not self._watched:
            self._timer.ring_by(clock() + POLL_S)
        self._watched.add(run)

    def forget(self, run: Run) -> None:
        self._watched.remove(run)

    def _poll(self) -> None:
        if not self._watched:
            return
        began = clock()
        runs = [run for run in self._watched if run.phase is not Phase.KILLED]
        suspects, self._suspects = self._suspects, set()
        for run, pids in zip(runs, self._members(runs), strict=True):
            ranks = _ranks_here(run)
            limit = max(run.spec.demand.memory_bytes * ranks, run.slot.memory_bytes)
            # The cheap figure counts a shared page once for each process, so it can only acquit.
            if sum(map(tree.resident_bytes, pids)) <= limit:
                continue
            used = sum(map(tree.proportional_bytes, pids))
            if used <= limit:
                continue
            if run in suspects:
                run.max_rss_bytes = max(run.max_rss_bytes, used // ranks)
                self._on_excess(run, _explanation(used, limit, ranks))
            else:
                # One reading is not proof: a process that forks or exits during it moves shares
                # between those already counted and the rest.
                self._suspects.add(run)
        now = clock()
        rest = _CONFIRM_S if self._suspects else POLL_S
        self._timer.ring_by(now + max(rest, (now - began) * _REST_PER_WORK))


def _ranks_here(run: Run) -> int:
    rank_map = run.attempt.rank_map
    return rank_map.pieces[rank_map.here].ranks if rank_map else 1


def _explanation(used: int, limit: int, ranks: int) -> bytes:
    scope = f" for its {ranks} ranks on this node" if ranks > 1 else ""
    return line(
        f"killed for using {used / 2**20:.1f} MiB of memory, over its limit of"
        f" {limit / 2**20:.1f} MiB{scope}; ask for more with --mem"
    )
