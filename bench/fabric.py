"""Plain tasks: start-up, submission, and the size of a daemon."""

import time
from concurrent.futures import wait
from pathlib import Path

import matrix
from bench.harness import RUNS, cpu_s, own_bytes, peak_bytes, report, scratch, up

MB = 1e6


def submit() -> None:
    """matrix submit --array 1-1000000 true, on 2 nodes of 2 cores."""
    seconds, growth = [], []
    for _ in range(RUNS):
        with up(2, 2) as cluster:
            daemons = cluster.daemons()
            before = [daemon.memory_info().rss for daemon in daemons]
            seconds.append(cluster.seconds("submit", "--array", "1-1000000", "true"))
            time.sleep(3)
            growth.append(
                max(peak_bytes(d) - rss for d, rss in zip(daemons, before, strict=True)) / MB
            )
    report("seconds", seconds)
    report("most that a daemon grew by 3 s later, MB", growth, 1)


def start() -> None:
    """matrix run true with no cluster up, and what an idle cluster of 4 nodes costs."""
    seconds = []
    for _ in range(RUNS):
        with scratch() as cluster:
            seconds.append(cluster.seconds("run", "true"))
    report("seconds", seconds)
    with up(4, 2) as cluster:
        cluster.run("run", "--array", "1-100", "true")
        nodes = [[daemon, *daemon.children()] for daemon in cluster.daemons()]
        time.sleep(3)
        before = list(map(cpu_s, nodes))
        time.sleep(20)
        used = [100 * (cpu_s(node) - then) / 20 for node, then in zip(nodes, before, strict=True)]
    report("idle daemon with its launcher, % of a core", used)


def memory() -> None:
    """A daemon's memory as work accumulates, on 2 nodes of 2 cores."""
    with up(2, 2) as cluster:
        daemons = cluster.daemons()
        report("peak at the start, MB", [max(map(peak_bytes, daemons)) / MB], 0)
        cluster.run("run", "--quiet", "head", "-c", "1G", "/dev/zero")
        report("peak after a task printed 1 GiB, MB", [max(map(peak_bytes, daemons)) / MB], 0)
        for millions in (1, 2, 3):
            with matrix.Executor(cluster.cwd / ".matrix") as pool:
                for _ in range(50):
                    wait([pool.submit(abs, number) for number in range(20_000)])
            report(
                f"heap after {millions} million calls, MB", [max(map(own_bytes, daemons)) / MB], 0
            )
        report("peak, with mapped files, MB", [max(map(peak_bytes, daemons)) / MB], 0)
        report("the cluster directory, MB", [_disk(cluster.cwd) / MB], 0)
        for job in cluster.json("status"):
            cluster.run("forget", job["job"])
        time.sleep(5)
        report("5 s after `matrix forget`, MB", [_disk(cluster.cwd) / MB], 1)


def _disk(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
