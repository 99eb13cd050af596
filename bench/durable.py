"""Calls that a rerun finds again, and tasks that submit tasks."""

import threading
import time
from pathlib import Path

import matrix
from bench.functions import CALLS, nothing, submit_rate
from bench.harness import RUNS, report, up


def durable() -> None:
    """No-op calls on 2 nodes of 1 core: ordinary, with resume=True, and that again."""
    runs = []
    with up(2, 1) as cluster:
        directory = cluster.cwd / ".matrix"
        for run in range(RUNS):
            ordinary = _run(directory, None)
            first, again = (_run(directory, f"sweep{run}") for _ in range(2))
            runs.append((ordinary[0], first[0], first[0] / ordinary[0], again[1] / first[1]))
    ordinary_rates, rates, ratios, reruns = zip(*runs, strict=True)
    report("ordinary, calls/s", ordinary_rates, 0)
    report("resume=True, calls/s", rates, 0)
    report("ratio", ratios)
    report("a rerun's time over the first run's, from opening to closing", reruns)


def _run(directory: Path, name: str | None) -> tuple[float, float]:
    """The rate with warm workers, and the seconds in all."""
    began = time.perf_counter()
    with matrix.Executor(directory, name=name, resume=name is not None) as pool:
        for future in [pool.submit(nothing, -number) for number in range(1, 1000)]:
            future.result()
        rate = submit_rate(pool, CALLS)
    return rate, time.perf_counter() - began


def fibonacci(n: int) -> int:
    if n < 2:
        return n
    pool = matrix.current_executor()
    futures = [pool.submit(fibonacci, n - 1), pool.submit(fibonacci, n - 2)]
    return sum(future.result() for future in futures)


def nested() -> None:
    """Fibonacci of 15 as 1,973 tasks, of which 986 wait for two others, on two cores."""
    for nodes, cores in (1, 2), (2, 1):
        seconds, workers = zip(*(_fibonacci(nodes, cores) for _ in range(3)), strict=True)
        report(f"{nodes} x {cores}, seconds", seconds, 1)
        report(f"{nodes} x {cores}, the most workers at once", workers, 0)


def _fibonacci(nodes: int, cores: int) -> tuple[float, int]:
    with up(nodes, cores) as cluster, matrix.Executor(cluster.cwd / ".matrix") as pool:
        launchers = [one for daemon in cluster.daemons() for one in daemon.children()]
        most, is_done, began = 0, threading.Event(), time.perf_counter()
        future = pool.submit(fibonacci, 15)
        future.add_done_callback(lambda _: is_done.set())
        while not is_done.wait(0.25):
            most = max(most, sum(len(one.children()) for one in launchers))
        assert future.result() == 610
        return time.perf_counter() - began, most
