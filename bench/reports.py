"""What a report of a very large job costs."""

import subprocess
import sys
import time

import matrix
from bench.harness import Cluster, report, up

TASKS = 1_000_000
_USAGE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(*resource.getrusage(resource.RUSAGE_CHILDREN)[:3])
"""
"""A process inherits its parent's peak memory, so a small one starts the command."""


def million() -> None:
    """matrix report of a million calls on 2 nodes of 2 cores, up and then down. About 2 minutes."""
    with up(2, 2) as cluster:
        with matrix.Executor(cluster.cwd / ".matrix") as pool:
            for _ in range(TASKS // 20_000):
                for future in [pool.submit(abs, number) for number in range(20_000)]:
                    future.result()
        _measure(cluster, "up", "--html", "page.html")
        cluster.run("down")
        _measure(cluster, "down", "--html", "page.html")
        _measure(cluster, "down", "--csv")
        report("the page, kB", [(cluster.cwd / "page.html").stat().st_size / 1e3], 0)


def _measure(cluster: Cluster, state: str, *options: str) -> None:
    command = [sys.executable, "-m", "matrix", "--dir", ".matrix", "report", "last", *options]
    began = time.perf_counter()
    said = subprocess.check_output([sys.executable, "-c", _USAGE, *command], cwd=cluster.cwd)
    user_s, system_s, kilobytes = map(float, said.split())
    print(
        f"  {options[0]}, cluster {state}: {time.perf_counter() - began:.1f} s, "
        f"{user_s + system_s:.1f} s of CPU, {kilobytes / 1e3:.0f} MB"
    )
