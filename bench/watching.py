"""How soon a running task's lines reach the user."""

import statistics
import subprocess
import sys
import time

from bench.harness import RUNS, Cluster, command, report, spawn_rate, up

LINES = 100
_PRINTER = f"""
import random, time
for _ in range({LINES}):
    time.sleep(random.uniform(0, 0.3))
    print(time.monotonic(), flush=True)
"""
_TASKS = ("--array", "1-4", sys.executable, "-c", _PRINTER)


def tail() -> None:
    """From a task's `print` to the reader of `tail --follow`, with a task on each of 4 nodes."""
    with up(4, 1, "--no-pin") as cluster:
        for what, options in (("kept output", ()), ("--stdout", ("--stdout", "out.{}"))):
            cluster.run("submit", "--after-any", _gate(cluster), *options, *_TASKS)
            _report_delays(f"tail --follow, {what}", cluster, "tail", "last", "--follow")
        _report_delays("run --line-buffer", cluster, "run", "--line-buffer", *_TASKS)
    with up(2, 2) as cluster:
        ratios = [spawn_rate(cluster, "--line-buffer") / spawn_rate(cluster) for _ in range(RUNS)]
        report("/bin/true under --line-buffer, over the rate without", ratios)


def _gate(cluster: Cluster) -> str:
    """A job that gives `tail` the time to start, which is no part of a line's delay."""
    return cluster.run("submit", "sleep", 2).strip()


def _report_delays(what: str, cluster: Cluster, *arguments: object) -> None:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command(*arguments), cwd=cluster.cwd, **pipes) as reader:
        delays = [time.monotonic() - float(line.split()[-1]) for line in reader.stdout]
    assert (reader.returncode, len(delays)) == (0, 4 * LINES)
    assert len({task["nodes"][0] for task in cluster.json("tasks", "last")}) == 4
    print(f"  {what}: median {statistics.median(delays):.2f} s, longest {max(delays):.2f} s")
