"""Seeing every run through to the death of its last process.

The launcher adopts orphans, so every process of a run descends from a leader or from an orphan.
A process's children are adopted before it can be reaped. So a run is over if, once its leaders are
reaped, one listing of the launcher's children shows no orphan that could be the run's.
Only the ranks that Slurm starts for a run descend from neither. They report themselves.
"""

import os
import signal
from collections.abc import Callable, Collection, Iterable

from matrix.launcher.loop import NEVER, Loop, Timer, clock
from matrix.launcher.process import linux, memory, tree
from matrix.launcher.process.orphans import Orphans
from matrix.launcher.process.runs import Phase, Run
from matrix.launcher.slurm.daemon_step import was_job_terminated
from matrix.model.outcome import Reason

LINGER_S = 1.0
"""For what a leader leaves behind, such as the gzip of `> >(gzip >file)`."""

_LISTING_BYTES = 2048
_ADOPTED_POLL_S = 0.02
"""No signal tells of the death of another process's child."""


class Supervisor:
    def __init__(self, loop: Loop, timer: Timer) -> None:
        """The handler of `timer` must call `reap` and `enforce_deadlines`."""
        self.runs: dict[int, Run] = {}
        """The unfinished runs, by attempt."""
        self._leaders: dict[int, Run] = {}
        """By the pid of each leader that is not yet reaped."""
        self._ending: list[Run] = []
        """Those that are no longer active."""
        self._helpers: dict[int, Callable[[int], None]] = {}
        self._peaks = memory.Peaks()
        self._limits = memory.Limits(loop, self._members_of_each, self._on_excess)
        self._orphans = Orphans()
        self._timer = timer
        self._pid = os.getpid()
        self._listing = os.open(f"/proc/self/task/{self._pid}/children", os.O_RDONLY)

    def add(self, run: Run) -> None:
        """It has a leader, or is held."""
        self.runs[run.attempt.id] = run
        if run.spec.timeout_s is not None and run.phase is Phase.RUNNING:
            self._enter(run, Phase.RUNNING, run.born + run.spec.timeout_s)
        if run.spec.demand.memory_bytes:
            self._limits.watch(run)

    def lead(self, run: Run, pid: int) -> None:
        self._leaders[pid] = run
        run.leaders.append(pid)
        run.sessions.add(pid)

    def help(self, run: Run, pid: int, on_exit: Callable[[int], None]) -> None:
        """Take on a child that has no say in the outcome, and is treated as the run's orphan."""
        self._helpers[pid] = on_exit
        self._orphans.assign(pid, run)
        run.sessions.add(pid)

    def adopt(self, run: Run, process: tree.Identity) -> None:
        """Take on a process that is not our descendant."""
        run.adopted = [*filter(tree.is_alive, run.adopted), process]

    def find(self, mark: bytes) -> Run | None:
        return next((run for run in self.runs.values() if run.mark == mark), None)

    def release(self, run: Run) -> None:
        """From now on it ends with its leaders, or at once if it has none."""
        if run.held:
            run.held = False
            if not run.leaders:
                self._ending.append(run)
                # No child's death will prompt a look at it.
                self._timer.ring_by(clock())

    def fail(self, run: Run, reason: Reason, exit_code: int, remark: bytes) -> None:
        """Stop it with this outcome, unless it was ending already."""
        if run.phase is Phase.RUNNING:
            run.reason, run.exit_code, run.remark = reason, exit_code, remark
            self._find_orphans()
            self._terminate(run)

    def reap(self) -> list[Run]:
        """Collect dead children, and hand back the runs that are over."""
        self._collect()
        if self._has_orphans() or any(map(_adopted, self._ending)):
            over = self._settle()
        else:
            over, self._ending = self._ending, []
        for run in over:
            del self.runs[run.attempt.id]
            if run.spec.demand.memory_bytes:
                self._limits.forget(run)
        return over

    def enforce_deadlines(self) -> None:
        """Call it after `reap`, so that an exit which is noticed late is not a timeout."""
        now = clock()
        due = [run for run in self.runs.values() if run.deadline <= now]
        if due:
            self._find_orphans()
        for run in due:
            if run.phase is Phase.TERMINATED:
                self._kill(run)
            else:
                if run.phase is Phase.RUNNING:
                    run.reason = "timeout"
                self._terminate(run)
        for run in self.runs.values():
            self._timer.ring_by(run.deadline)

    def interrupt(self, attempts: Iterable[int], at_once: bool) -> None:
        """Stop whichever of these attempts are running, with their grace unless `at_once`."""
        runs = [self.runs[attempt] for attempt in attempts if attempt in self.runs]
        if runs:
            self._find_orphans()
        for run in runs:
            # A piece's own failure stands: the Kill may be its echo, by way of another piece.
            run.interrupted |= run.role is None or run.reason is None
            if at_once:
                self._kill(run)
            elif run.phase in (Phase.RUNNING, Phase.LINGERING):
                self._terminate(run)

    def abandon_all(self) -> None:
        """SIGKILL everything, without waiting."""
        adopted = [pid for run in self.runs.values() for pid in _adopted(run)]
        tree.kill(tree.trees(tree.children(self._pid) + adopted))
        for run in self.runs.values():
            run.interrupted = run.abandoned = True
            self._enter(run, Phase.KILLED, NEVER)

    def _collect(self) -> None:
        while child := linux.reap_child():
            pid, code, ru_maxrss = child
            if run := self._leaders.pop(pid, None):
                self._on_leader_exit(run, pid, code)
            else:
                run = self._orphans.reaped(pid)
                if on_exit := self._helpers.pop(pid, None):
                    on_exit(code)
            if run:
                self._peaks.record(run, ru_maxrss)

    def _on_leader_exit(self, run: Run, pid: int, code: int) -> None:
        run.leaders.remove(pid)
        if not run.active():
            self._ending.append(run)
        if run.role is not None:
            run.role.on_exit(pid, code)
        run.note_exit(code)

    def _on_excess(self, run: Run, remark: bytes) -> None:
        if run.reason is None:
            run.reason, run.exit_code, run.remark = "memory", 128 + signal.SIGKILL, remark
        # With a grace it could take the memory that the node has promised to other tasks.
        self._kill(run)

    def _has_orphans(self) -> bool:
        """One system call: every unreaped leader is listed, so any further entry is an orphan."""
        listing = os.pread(self._listing, _LISTING_BYTES, 0)
        return listing.count(b" ") > len(self._leaders) or len(listing) == _LISTING_BYTES

    def _find_orphans(self) -> None:
        adopted = [pid for pid in tree.children(self._pid) if pid not in self._leaders]
        self._orphans.update(adopted, self.runs.values(), clock())

    def _settle(self) -> list[Run]:
        """Sort the inactive runs into those that are over and those that orphans hold up."""
        self._find_orphans()
        tree.kill(tree.trees(self._orphans.unowned()))
        now = clock()
        over, waiting = [], []
        for run in self._ending:
            doubted_until = self._orphans.doubted_until(run)
            if now < doubted_until:
                self._timer.ring_by(doubted_until)
            elif _adopted(run):
                self._timer.ring_by(now + _ADOPTED_POLL_S)
            elif not self._orphans.of(run):
                self._orphans.release(run)
                over.append(run)
                continue
            waiting.append(run)
            if run.phase is Phase.RUNNING:
                self._enter(run, Phase.LINGERING, now + LINGER_S)
            elif run.phase is Phase.KILLED:
                # What was forked during the last round of signals has been adopted by now.
                self._kill(run)
        self._ending = waiting
        return over

    def _terminate(self, run: Run) -> None:
        members = self._members(run)
        if not was_job_terminated():  # A second one might cut a checkpoint short.
            tree.signal_groups(members, signal.SIGTERM)
        # A stopped process could not use its grace.
        tree.signal_groups(members, signal.SIGCONT)
        self._enter(run, Phase.TERMINATED, clock() + run.spec.grace_s)

    def _kill(self, run: Run) -> None:
        tree.kill(self._members(run))
        self._enter(run, Phase.KILLED, NEVER)

    def _members(self, run: Run) -> list[int]:
        members = self._trees(run)
        # A signal is about to cut the ancestry that ties some of them to the run.
        run.sessions |= tree.sessions(members)
        return members

    def _members_of_each(self, runs: Collection[Run]) -> list[list[int]]:
        self._find_orphans()
        return list(map(self._trees, runs))

    def _trees(self, run: Run) -> list[int]:
        return tree.trees(run.leaders + self._orphans.of(run) + _adopted(run))

    def _enter(self, run: Run, phase: Phase, deadline: float) -> None:
        run.phase, run.deadline = phase, deadline
        self._timer.ring_by(deadline)
        if phase is not Phase.RUNNING:
            self.release(run)


def _adopted(run: Run) -> list[int]:
    return [process.pid for process in run.adopted if tree.is_alive(process)]
