"""Plain tasks: overhead, balance, and the size of a daemon."""

import time
from concurrent.futures import wait
from pathlib import Path

import psutil

import matrix
from bench.harness import RUNS, real_cores, report, scratch, up
from bench.references import spawn_rate

MB = 1e6


def spawn() -> None:
    """10,000 /bin/true on 2 nodes of 2 cores, against a bare posix_spawn loop."""
    tasks = 10_000
    rates, limits = [], []
    with up(2, 2) as cluster:
        for _ in range(RUNS):
            limits.append(max(spawn_rate(tasks, loops) for loops in {min(4, real_cores()), 4}))
            rates.append(tasks / cluster.seconds("run", "--array", f"1-{tasks}", "/bin/true"))
    report("bare loop, tasks/s", limits, 0)
    report("matrix run, tasks/s", rates, 0)
    report("ratio", [rate / limit for rate, limit in zip(rates, limits, strict=True)])


def balance() -> None:
    """6,400 sleep 0.1, all handed to one of 4 nodes of 16 cores."""
    with up(4, 16) as cluster:
        runs = [
            cluster.json("bench", "sleep", "--tasks", 6400, "--seconds", 0.1)[0]
            for _ in range(RUNS)
        ]
    report("efficiency", [run["efficiency"] for run in runs], 3)


def submit() -> None:
    """matrix submit --array 1-1000000 true, on 2 nodes of 2 cores."""
    seconds, growth = [], []
    for _ in range(RUNS):
        with up(2, 2) as cluster:
            daemons = cluster.daemons()
            before = [daemon.memory_info().rss for daemon in daemons]
            seconds.append(cluster.seconds("submit", "--array", "1-1000000", "true"))
            time.sleep(3)
            growth.append(max(_peak(d) - rss for d, rss in zip(daemons, before, strict=True)) / MB)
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
        before = list(map(_cpu_s, nodes))
        time.sleep(20)
        used = [100 * (_cpu_s(node) - then) / 20 for node, then in zip(nodes, before, strict=True)]
    report("idle daemon with its launcher, % of a core", used)


def memory() -> None:
    """A daemon's memory as work accumulates, on 2 nodes of 2 cores."""
    with up(2, 2) as cluster:
        daemons = cluster.daemons()
        report("peak at the start, MB", [max(map(_peak, daemons)) / MB], 0)
        cluster.run("run", "--quiet", "head", "-c", "1G", "/dev/zero")
        report("peak after a task printed 1 GiB, MB", [max(map(_peak, daemons)) / MB], 0)
        for millions in (1, 2, 3):
            with matrix.Executor(cluster.cwd / ".matrix") as pool:
                for _ in range(50):
                    wait([pool.submit(abs, number) for number in range(20_000)])
            report(f"heap after {millions} million calls, MB", [max(map(_own, daemons)) / MB], 0)
        report("peak, with mapped files, MB", [max(map(_peak, daemons)) / MB], 0)
        report("the cluster directory, MB", [_disk(cluster.cwd) / MB], 0)
        for job in cluster.json("status"):
            cluster.run("forget", job["job"])
        time.sleep(5)
        report("5 s after `matrix forget`, MB", [_disk(cluster.cwd) / MB], 1)


def _disk(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def _own(process: psutil.Process) -> int:
    """Without the store's files, which LevelDB maps and the kernel may drop."""
    return _status(process, "RssAnon")


def _peak(process: psutil.Process) -> int:
    return _status(process, "VmHWM")


def _status(process: psutil.Process, field: str) -> int:
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def _cpu_s(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
