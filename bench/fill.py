"""`--fill` in a window of two minutes, with tasks that sleep by Amdahl's law and hold memory."""

import json
import math
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bench.harness import Cluster, command, real_cores, report, scratch

CORES, MEMORY_MB, WINDOW_S = 16, 1600, 120
OFFERED = 4 / 3
"""The serial work, as a multiple of the cores times the window."""
NOISE = 0.03
"""Of a task's time, which its input's size does not explain."""
MB_PER_S, MB_PER_CORE = 0.5, 10
BYTES_PER_S = 1000
RUNS, COMPARED = 10, 3
FIXED_WIDTHS = (1, 2, 3, 4, 8)
AT_ONCE, STAGGER_S = 9, 4
"""The tasks sleep, so several clusters share the machine. They do not start together."""
_PROGRAM = f"""#!{sys.executable} -S
import os, sys, time
began, cores = time.time(), int(os.environ["MATRIX_CPUS"])
name, serial_s, serial, megabytes = open(sys.argv[1]).readline().split()
open(name + ".began", "w").close()
held = b"x" * int((float(megabytes) + {MB_PER_CORE} * cores) * 2**20)
seconds = float(serial_s) * (float(serial) + (1 - float(serial)) / cores)
time.sleep(max(0, began + seconds - time.time()))
open(name + ".ended", "w").close()
"""


class TaskKind(NamedTuple):
    name: str
    median_s: float
    sigma: float
    """Its serial times are log-normal."""
    serial: float
    learnt_at: tuple[int, int]
    """The widths of the runs in its history."""


MIXED = (TaskKind("reco", 200, 0.5, 0.02, (4, 12)), TaskKind("merge", 15, 0.6, 0.4, (1, 4)))
ALIKE = (TaskKind("sim", 50, 1.0, 0.1, (4, 12)),)


class _Task(NamedTuple):
    name: str
    kind: TaskKind
    nominal_s: float
    serial_s: float

    @property
    def memory_mb(self) -> float:
        return MB_PER_S * self.nominal_s


class _Run(NamedTuple):
    done: float
    """The serial work that ended in the window, as a share of the cores times the window."""
    cut_off: int


def fill() -> None:
    """Long tasks that scale and short ones that do not: --cpus 1-16 --fill against fixed widths."""
    _compare(MIXED, RUNS, COMPARED)


def fill_alike() -> None:
    """The same for one kind of task, where one width suits nearly all."""
    _compare(ALIKE, 1, 1)


def _compare(kinds: Sequence[TaskKind], runs: int, compared: int) -> None:
    """A fixed width gets --fill too, so it also has its tasks and their order chosen."""
    workloads = [_workload(kinds, seed) for seed in range(1, runs + 1)]
    trials = [(seed, f"1-{CORES}") for seed in range(runs)]
    trials += [(seed, str(width)) for seed in range(compared) for width in FIXED_WIDTHS]
    with _history(kinds) as history, ThreadPoolExecutor(AT_ONCE) as pool:
        futures = {}
        for seed, cpus in trials:
            futures[seed, cpus] = pool.submit(_run, history, workloads[seed], cpus)
            time.sleep(STAGGER_S)
        results = {trial: future.result() for trial, future in futures.items()}
    with ThreadPoolExecutor(real_cores()) as pool:
        planned = list(pool.map(_planned, workloads))
    for cpus in dict.fromkeys(cpus for _, cpus in trials):
        done = [100 * run.done for (_, its), run in results.items() if its == cpus]
        report(f"--cpus {cpus}: serial work done, % of the window", done, 1)
    ours = [results[seed, f"1-{CORES}"] for seed in range(runs)]
    best = [max(results[seed, str(n)].done for n in FIXED_WIDTHS) for seed in range(compared)]
    gains = [100 * (run.done / rival - 1) for run, rival in zip(ours, best, strict=False)]
    report("more than the best fixed width, %", gains, 1)
    behind = [100 * (plan - run.done) for plan, run in zip(planned, ours, strict=True)]
    report("behind `matrix plan` with the true times, points", behind, 1)
    report(f"runs of {runs} in which nothing was cut off", [sum(not r.cut_off for r in ours)], 0)


def _draw(kind: TaskKind, draw: random.Random, name: str) -> _Task:
    nominal_s = kind.median_s * math.exp(draw.gauss(0, kind.sigma))
    nominal_s = min(nominal_s, 0.9 * WINDOW_S / (kind.serial + (1 - kind.serial) / CORES))
    return _Task(name, kind, nominal_s, nominal_s * math.exp(draw.gauss(0, NOISE)))


def _workload(kinds: Sequence[TaskKind], seed: int) -> list[_Task]:
    """Each kind has an equal part of the work."""
    draw, tasks = random.Random(seed), list[_Task]()
    for kind in kinds:
        left_s = OFFERED * CORES * WINDOW_S / len(kinds)
        while left_s > 0:
            tasks.append(_draw(kind, draw, f"t{len(tasks)}"))
            left_s -= tasks[-1].serial_s
    draw.shuffle(tasks)
    return tasks


def _write(cwd: Path, tasks: Sequence[_Task], file: str) -> None:
    for task in tasks:
        (program := cwd / task.kind.name).write_text(_PROGRAM)
        program.chmod(0o755)
        header = f"{task.name} {task.serial_s} {task.kind.serial} {task.memory_mb}\n"
        (cwd / f"{task.name}.in").write_text(header.ljust(round(task.nominal_s * BYTES_PER_S)))
    (cwd / file).write_text("".join(f"./{task.kind.name} {task.name}.in\n" for task in tasks))


@contextmanager
def _history(kinds: Sequence[TaskKind]) -> Iterator[Path]:
    """A stopped cluster's directory, with 40 runs of other tasks of each kind."""
    draw = random.Random(0)
    with scratch() as cluster:
        jobs = {
            f"{kind.name}{cpus}": (
                [_draw(kind, draw, f"{kind.name}{cpus}-{n}") for n in range(20)],
                cpus,
            )
            for kind in kinds
            for cpus in kind.learnt_at
        }
        for file, (tasks, _) in jobs.items():
            _write(cluster.cwd, tasks, file)
        cluster.run("up", "--local-nodes", 1, "--cores", 512)
        for file, (_, cpus) in jobs.items():
            cluster.run("submit", "--cpus", cpus, "--file", file)
        cluster.run("wait", ",".join(str(job) for job in range(1, len(jobs) + 1)))
        cluster.run("down")
        yield cluster.cwd / ".matrix"


def _run(history: Path, tasks: Sequence[_Task], cpus: str) -> _Run:
    with scratch() as cluster:
        shutil.copytree(history, cluster.cwd / ".matrix")
        _write(cluster.cwd, tasks, "tasks.txt")
        cluster.run("up", "--local-nodes", 1, "--cores", CORES, "--mem", f"{MEMORY_MB}M")
        options = "--cpus", cpus, "--mem", "auto", "--fill", f"{WINDOW_S}s", "--file", "tasks.txt"
        ran = subprocess.run(command("run", *options), cwd=cluster.cwd, capture_output=True)
        if ran.returncode != 4:
            raise RuntimeError(f"run exited with {ran.returncode}: {ran.stderr.decode()}")
        return _observe(cluster, tasks)


def _observe(cluster: Cluster, tasks: Sequence[_Task]) -> _Run:
    """By the files that the tasks have left, and not by what MATRIX says of them."""
    closed = cluster.json("status", "last")[0]["submitted"] + WINDOW_S
    begun = [task for task in tasks if (cluster.cwd / f"{task.name}.began").exists()]
    ends = [(task, cluster.cwd / f"{task.name}.ended") for task in begun]
    done = [task for task, end in ends if end.exists() and end.stat().st_mtime <= closed]
    return _Run(sum(task.serial_s for task in done) / CORES / WINDOW_S, len(begun) - len(done))


def _planned(tasks: Sequence[_Task]) -> float:
    entries = [
        {
            "name": task.name,
            "serial_s": task.serial_s,
            "serial_fraction": task.kind.serial,
            "max_cores": CORES,
            "memory_mb": task.memory_mb,
            "memory_per_core_mb": MB_PER_CORE,
        }
        for task in tasks
    ]
    problem = {"cores": CORES, "memory_mb": MEMORY_MB, "window_s": WINDOW_S, "tasks": entries}
    answer = subprocess.run(
        command("plan", "-", "--json"),
        input=json.dumps(problem).encode(),
        capture_output=True,
        check=True,
    )
    return 1 - float(json.loads(answer.stdout)["loss"])
