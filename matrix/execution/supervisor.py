"""Seeing every run through to the death of its last process.

The launcher adopts orphans, so every process of a run descends from its leader or from an orphan.
A process's children are adopted before it can be reaped. So a run is over if, after its leader was
reaped, one listing of the launcher's children shows no orphan that could be the run's.
"""

import os
import signal
from collections.abc import Iterable

from matrix.execution import processes
from matrix.execution.loop import NEVER, Alarm, clock
from matrix.execution.orphans import Orphans
from matrix.execution.runs import Phase, Run

LINGER_S = 1.0
"""For what a leader leaves behind, such as the gzip of `> >(gzip >file)`."""

_LISTING_BYTES = 2048


class Supervisor:
    def __init__(self, alarm: Alarm) -> None:
        self.runs: dict[int, Run] = {}
        """The unfinished runs, by attempt."""
        self._leaders: dict[int, Run] = {}
        """Those whose leader is not yet reaped, by its pid."""
        self._ending: list[Run] = []
        """The others."""
        self._orphans = Orphans()
        self._alarm = alarm
        self._pid = os.getpid()
        self._listing = os.open(f"/proc/self/task/{self._pid}/children", os.O_RDONLY)

    def add(self, run: Run) -> None:
        self.runs[run.attempt.id] = self._leaders[run.leader] = run
        if run.spec.timeout_s is not None:
            self._enter(run, Phase.RUNNING, run.born + run.spec.timeout_s)

    def reap(self) -> list[Run]:
        """Collect dead children, and hand back the runs that are over."""
        self._collect()
        if self._has_orphans():
            over = self._settle()
        else:
            over, self._ending = self._ending, []
        for run in over:
            del self.runs[run.attempt.id]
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
                run.timed_out = run.phase is Phase.RUNNING
                self._terminate(run)
        for run in self.runs.values():
            self._alarm.ring_by(run.deadline)

    def interrupt(self, attempts: Iterable[int], at_once: bool) -> None:
        """Stop whichever of these attempts are running, with their grace unless `at_once`."""
        runs = [self.runs[attempt] for attempt in attempts if attempt in self.runs]
        if runs:
            self._find_orphans()
        for run in runs:
            run.interrupted = True
            if at_once:
                self._kill(run)
            elif run.phase in (Phase.RUNNING, Phase.LINGERING):
                self._terminate(run)

    def abandon_all(self) -> None:
        """SIGKILL everything, without waiting."""
        processes.kill(processes.trees(processes.children(self._pid)))
        for run in self.runs.values():
            run.interrupted = run.abandoned = True
            self._enter(run, Phase.KILLED, NEVER)

    def _collect(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if run := self._leaders.pop(pid, None):
                run.status = status
                self._ending.append(run)
            else:
                self._orphans.reaped(pid)

    def _has_orphans(self) -> bool:
        """One system call: every unreaped leader is listed, so any further entry is an orphan."""
        listing = os.pread(self._listing, _LISTING_BYTES, 0)
        return listing.count(b" ") > len(self._leaders) or len(listing) == _LISTING_BYTES

    def _find_orphans(self) -> None:
        adopted = [pid for pid in processes.children(self._pid) if pid not in self._leaders]
        self._orphans.update(adopted, self.runs.values(), clock())

    def _settle(self) -> list[Run]:
        """Sort the leaderless runs into those that are over and those that orphans hold up."""
        self._find_orphans()
        processes.kill(processes.trees(self._orphans.unowned()))
        now = clock()
        over, waiting = [], []
        for run in self._ending:
            doubted_until = self._orphans.doubted_until(run)
            if now < doubted_until:
                self._alarm.ring_by(doubted_until)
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
        processes.signal_groups(members, signal.SIGTERM)
        # A stopped process could not use its grace.
        processes.signal_groups(members, signal.SIGCONT)
        self._enter(run, Phase.TERMINATED, clock() + run.spec.grace_s)

    def _kill(self, run: Run) -> None:
        processes.kill(self._members(run))
        self._enter(run, Phase.KILLED, NEVER)

    def _members(self, run: Run) -> list[int]:
        leader = [run.leader] if run.status is None else []
        members = processes.trees(leader + self._orphans.of(run))
        # A signal is about to cut the ancestry that ties some of them to the run.
        run.sessions |= processes.sessions(members)
        return members

    def _enter(self, run: Run, phase: Phase, deadline: float) -> None:
        run.phase, run.deadline = phase, deadline
        self._alarm.ring_by(deadline)
