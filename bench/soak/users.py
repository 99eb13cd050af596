"""The users. Each does its work round after round, checks it, and forgets its jobs."""

import itertools
import json
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from bench.soak import evidence
from bench.soak.bed import Bed, Command, Failed
from bench.soak.faults import Faults
from bench.soak.programs import graph
from tests.faults.support import lines

PROGRAMS = Path(__file__).with_name("programs")
COMMANDS, GANGS, RANKS, SAMPLES = 120, 24, 3, 3
THINK_S = 5
_TASK = 'line="{key} $SRANDOM"; echo $line >> {starts}; sleep {seconds}; echo $line'
_STOPPED = "has stopped. Finished work is kept"
_PAUSED = "allocations in a row came to nothing"
_POISON = "its node or launcher died under it, repeatedly"


def _has_only_poison(said: str) -> bool:
    """Faults this dense may strike one task twice. It then fails, and `run` says to resume."""
    failures = [line for line in said.splitlines() if line.startswith("  task")]
    return bool(failures) and all(_POISON in line for line in failures)


class User:
    def __init__(self, bed: Bed, faults: Faults, work: Callable[["User"], None]) -> None:
        self.bed, self._faults, self._work = bed, faults, work
        self.kind = work.__name__
        self.counts: Counter[str] = Counter()
        self._numbers = itertools.count(1)

    def repeat(self, stop: threading.Event) -> None:
        while True:
            self.name = f"{self.kind}-{self.counts['rounds'] + 1}"
            self.starts = self.bed.evidence / self.name
            self._work(self)
            self.counts["rounds"] += 1
            if stop.wait(THINK_S):
                return

    def run(self, *words: object) -> list[str]:
        """Runs Python again after each fault that fails it. Returns what each try printed."""
        printed = []
        while True:
            command = Command(self.bed, f"{self.name}.{next(self._numbers)}", words)
            self._faults.commands.add(command)
            status = command.wait()
            self._faults.commands.remove(command)
            printed.append(command.printed)
            if not status:
                return printed
            if _has_only_poison(command.said):
                self.counts["jobs resumed after a task lost its nodes twice"] += 1
            elif not (self._faults.excuses(command) or _PAUSED in command.said):
                raise command.failure()
            self.counts["commands repeated"] += 1

    def matrix(self, *arguments: object) -> list[str]:
        return self.run("-m", "matrix", *arguments)

    def check(self, claims: Iterable[str], keys: Collection[str]) -> None:
        self.counts["starts repeated"] += evidence.check(self.starts, claims, keys)
        self.counts["results"] += len(keys)

    def forget(self, name: str) -> None:
        """Every job of that name. If the last allocation ends under it, it must be repeated."""
        while jobs := self._jobs_named(name):
            listed = ",".join(str(job["job"]) for job in jobs)
            for verb in ("cancel", "forget")[len(jobs) == 1 :]:
                command = Command(self.bed, f"{self.name}.{verb}", ("-m", "matrix", verb, listed))
                if command.wait():
                    if not (self._faults.excuses(command) or _STOPPED in command.said):
                        raise command.failure()
                    self.counts["commands repeated"] += 1

    def _jobs_named(self, name: str) -> list[dict]:
        jobs = map(json.loads, self.matrix("status", "--json")[-1].splitlines())
        return [job for job in jobs if job["name"] == name]


def commands(user: User) -> None:
    task = _TASK.format(key="$MATRIX_TASK", starts=user.starts, seconds=0.5)
    _run(user, [str(n) for n in range(1, COMMANDS + 1)], "--array", f"1-{COMMANDS}", task)


def ranks(user: User) -> None:
    """Each task spans the two nodes of an allocation, so only the policy's can run it.

    There is work enough for it to ask for two at once.
    """
    task = _TASK.format(key="$MATRIX_TASK.$MATRIX_RANK", starts=user.starts, seconds=3)
    keys = [f"{n}.{rank}" for n in range(1, GANGS + 1) for rank in range(RANKS)]
    _run(user, keys, "--array", f"1-{GANGS}", "--ranks", RANKS, task)


def _run(user: User, keys: list[str], *arguments: object) -> None:
    tries = user.matrix("run", "--resume", "--name", user.name, *arguments)
    printed = [line for each in tries for line in each.splitlines()]
    logged = user.matrix("logs", user.name)[-1].splitlines()
    if len(set(printed)) < len(printed) or (len(tries) == 1 and len(printed) < len(keys)):
        raise Failed(f"{user.name}: `run` did not print each result once")
    if len(logged) != len(keys):
        raise Failed(f"{user.name}: `logs` has {len(logged)} lines for {len(keys)} results")
    user.check(printed + logged, keys)
    user.forget(user.name)


def graphs(user: User) -> None:
    tries = user.run(PROGRAMS / "graph.py", user.name, user.starts)
    user.check((line for each in tries for line in each.splitlines()), graph.KEYS)
    user.forget(user.name)


def snakefile(user: User) -> None:
    """Each `count` copies its input, so a result that was replaced under it would show."""
    folder = user.bed.shared / user.name
    user.run(
        *("-m", "snakemake", "--executor", "matrix", "--jobs", "unlimited"),
        *("--snakefile", PROGRAMS / "Snakefile", "--directory", folder),
        *("--nolock", "--rerun-incomplete", "--config", f"starts={user.starts}"),
        f"samples={SAMPLES}",
    )
    keys = [f"{rule}.{sample}" for rule in ("align", "count") for sample in range(SAMPLES)]
    user.check((line for path in folder.glob("counts/*") for line in lines(path)), keys)
    shutil.rmtree(folder)
    user.forget("snakemake")


KINDS = commands, ranks, graphs, snakefile
