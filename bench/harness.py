"""The real command on a cluster in a scratch directory."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from matrix.report.page import stylesheet

SPAWNS = 10_000
RUNS = 5
"""Interleaved with their references. Figures are medians, with the range."""


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "matrix", "--dir", ".matrix", *map(str, arguments)]


class Cluster:
    def __init__(self, cwd: Path, under: Sequence[str] = ()) -> None:
        self.cwd = cwd
        self._under = under

    def run(self, *arguments: object, status: int = 0) -> str:
        done = subprocess.run(
            [*self._under, *command(*arguments)],
            cwd=self.cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if done.returncode != status:
            raise RuntimeError(f"{arguments} failed: {done.stderr}")
        return done.stdout

    def json(self, *arguments: object) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.run(*arguments, "--json").splitlines()]

    def seconds(self, *arguments: object, status: int = 0) -> float:
        """From starting the command's interpreter to its exit."""
        began = time.perf_counter()
        self.run(*arguments, status=status)
        return time.perf_counter() - began

    def daemons(self) -> list[psutil.Process]:
        return [psutil.Process(node["pid"]) for node in self.json("nodes") if node["state"] == "up"]


@contextmanager
def scratch() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="matrix-bench-") as path:
        cluster = Cluster(Path(path))
        try:
            yield cluster
        finally:
            cluster.run("down")


@contextmanager
def up(nodes: int, cores: int, *options: object) -> Iterator[Cluster]:
    with scratch() as cluster:
        cluster.run("up", "--local-nodes", nodes, "--cores", cores, *options)
        yield cluster


def wait_until(
    condition: Callable[[], object], within_s: float = 120, every_s: float = 0.02
) -> None:
    deadline = time.monotonic() + within_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(every_s)


def report(what: str, values: Sequence[float], digits: int = 2) -> None:
    spread = f" ({min(values):,.{digits}f} to {max(values):,.{digits}f})" if values[1:] else ""
    print(f"  {what}: {statistics.median(values):,.{digits}f}{spread}", flush=True)


def save_plot(name: str, chart: str) -> None:
    """Into docs/, with the styles that a page would give it."""
    styled = chart.replace("</svg>", f"{stylesheet()}</svg>\n")
    (Path(__file__).parents[1] / "docs" / name).write_text(styled)


def real_cores() -> int:
    return len(os.sched_getaffinity(0))


def cpu_s(processes: Sequence[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def own_bytes(process: psutil.Process) -> int:
    """Without the store's files, which LevelDB maps and the kernel may drop."""
    return _status(process, "RssAnon")


def peak_bytes(process: psutil.Process) -> int:
    return _status(process, "VmHWM")


def _status(process: psutil.Process, field: str) -> int:
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def spawn_rate(cluster: Cluster, *options: object) -> float:
    return SPAWNS / cluster.seconds("run", *options, "--array", f"1-{SPAWNS}", "/bin/true")


def wide_rate(cluster: Cluster) -> float:
    bench = ("bench", "sleep", "--tasks", 1000, "--ranks", 10, "--launch", "node")
    return cluster.json(*bench)[0]["tasks_per_second"]
