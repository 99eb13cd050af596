"""Harm to the allocations, and to their users, at seeded moments."""

import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from random import Random

import psutil

from bench.soak.bed import Bed, Command, allocation_of, role_of
from tests.faults.support import kill

GAP_S = (15, 45)
"""Between faults. Many allocations of a minute reach their limit all the same."""


class Faults:
    def __init__(self, bed: Bed, seed: int) -> None:
        self._bed, self._random = bed, Random(seed)
        self.counts: Counter[str] = Counter()
        self.commands: set[Command] = set()
        """Those that users are waiting for."""
        self._killed: set[Command] = set()
        self._outage_at = -math.inf

    def excuses(self, command: Command) -> bool:
        """Whether the command was killed, or the whole cluster died under it."""
        return command in self._killed or self._outage_at > command.began

    def strike(self, until: float, stop: threading.Event, *, has_outages: bool) -> None:
        faults = [self._cancel_one, self._cancel_all, self._kill_one, self._kill_all]
        faults += [self._kill_node, self._kill_user]
        faults += [self._kill_cluster, self._kill_everything] * has_outages
        for fault in self._in_turn(faults):
            gap_s, left_s = self._random.uniform(*GAP_S), until - time.monotonic()
            if stop.wait(min(gap_s, left_s)) or gap_s > left_s:
                return
            while not (victims := fault()):
                if stop.wait(1) or time.monotonic() > until:
                    return
            self.counts[name := fault.__name__[1:].replace("_", " ")] += 1
            self._bed.say(f"{name}: {', '.join(victims)}")

    def _in_turn(self, faults: Sequence[Callable[[], list[str]]]) -> Iterator[Callable]:
        """Each fault comes once before any comes again."""
        rounds = (self._random.sample(faults, len(faults)) for _ in itertools.count())
        return itertools.chain.from_iterable(rounds)

    def _running(self) -> list[str]:
        return sorted(j.id for j in self._bed.queue() if j.state == "RUNNING" and not j.is_spared)

    def _any_of(self, found: Sequence) -> list:
        """It draws as often whatever there is to choose from, so that a seed keeps its faults."""
        return [found[int(self._random.random() * len(found))]] if found else []

    def _cancel_one(self) -> list[str]:
        return self._cancel(self._any_of(self._running()))

    def _cancel_all(self) -> list[str]:
        return self._cancel(self._running())

    def _cancel(self, jobs: list[str]) -> list[str]:
        if jobs:
            self._bed.slurm.run(f"scancel {' '.join(jobs)}")
        return jobs

    def _kill_one(self) -> list[str]:
        return self._kill_jobs(self._any_of(self._running()))

    def _kill_all(self) -> list[str]:
        return self._kill_jobs(self._running())

    def _kill_jobs(self, jobs: list[str]) -> list[str]:
        self._kill(lambda process: allocation_of(process) in jobs)
        return jobs

    def _kill_node(self) -> list[str]:
        """One of an allocation's two."""
        jobs = self._running()
        daemons = [one for one in self._bed.processes() if role_of(one) == "daemon"]
        for daemon in self._any_of([one for one in daemons if allocation_of(one) in jobs]):
            job = allocation_of(daemon)
            self._kill(daemon.__eq__)
            return [f"a node of {job}"]
        return []

    def _kill_user(self) -> list[str]:
        """The program alone, as by `kill -9`."""
        for command in self._any_of(sorted(self.commands.copy(), key=lambda one: one.name)):
            self._killed.add(command)
            _kill_programs(command.processes())
            return [command.name]
        return []

    def _kill_cluster(self) -> list[str]:
        """The allocations, and the executors' daemons on the login node. Their programs live."""
        jobs = self._running()
        self._outage_at = math.inf
        self._kill(lambda process: allocation_of(process) in jobs or role_of(process) == "daemon")
        self._outage_at = time.monotonic()
        return jobs or ["the login node"]

    def _kill_everything(self) -> list[str]:
        """All but Slurm itself."""
        jobs, commands = self._running(), self.commands.copy()
        programs = [process for command in commands for process in command.processes()]
        self._outage_at = math.inf
        pids = {program.pid for program in programs}
        self._kill(
            lambda one: _parent_of(one) in pids or allocation_of(one) in jobs or role_of(one),
            programs,
        )
        self._outage_at = time.monotonic()
        return [*jobs, *(command.name for command in commands)]

    def _kill(
        self, is_doomed: Callable[[psutil.Process], object], programs: Sequence[psutil.Process] = ()
    ) -> None:
        """With their descendants. All are suspended first, so that none reacts or forks."""
        doomed: set[psutil.Process] = set()
        found = set(filter(is_doomed, self._bed.processes()))
        while found:
            for process in found:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            doomed |= found
            pids = {process.pid for process in doomed}
            others = set(self._bed.processes()) - doomed
            found = {one for one in others if _parent_of(one) in pids}
        _kill_programs(programs)
        kill(*doomed)


def _kill_programs(programs: Sequence[psutil.Process]) -> None:
    """If one were suspended first, its nsenter would stop too."""
    for program in programs:
        with suppress(psutil.NoSuchProcess):
            program.kill()


def _parent_of(process: psutil.Process) -> int | None:
    with suppress(psutil.NoSuchProcess):
        return process.ppid()
    return None
