"""Multi-node tasks: 10 cores each, on nodes of 8."""

import itertools
from typing import Any

from bench.harness import Cluster, report, up

RUNS = 3
_WIDE = ("--ranks", 10, "--launch", "node")


def _bench(cluster: Cluster, seconds: float = 0) -> dict[str, Any]:
    return cluster.json("bench", "sleep", "--tasks", 1000, "--seconds", seconds, *_WIDE)[0]


def mixed() -> None:
    """1,000 sleep 0.5 on 6 nodes, submitted behind an endless job of one-core sleep 0.5."""
    with up(6, 8) as cluster:
        cluster.run("submit", "--name", "small", "--array", "1-20000", "sleep", "0.5")
        cluster.run("run", "--name", "wide", *_WIDE, "--array", "1-1000", "sleep", "0.5")
        cluster.run("cancel", "small")
        wide = cluster.json("tasks", "wide")
        small = [task for task in cluster.json("tasks", "small") if task["started"]]
    # From the moment that the small tasks have filled the cluster, which is before any wide one.
    begin = sorted(task["started"] for task in small)[47]
    end = max(task["started"] for task in wide)
    busy = sum(
        t["cpus"] * max(0, min(t["ended"], end) - max(t["started"], begin)) for t in wide + small
    )
    report("cores busy until the last wide task starts", [busy / (48 * (end - begin))], 3)
    for kind, tasks in (("wide", wide), ("small", small)):
        starts = sorted([begin, *(t["started"] for t in tasks if begin < t["started"] <= end), end])
        report(f"{kind} tasks started meanwhile", [len(starts) - 2], 0)
        report(
            f"longest time with no {kind} start, s",
            [max(b - a for a, b in itertools.pairwise(starts))],
        )


def many() -> None:
    """1,000 sleep 0 on 64 daemons with a 60 s lease: idle, and with 60% of their cores taken."""
    for neighbours in ("random", "free"):
        with up(64, 8, "--lease", "60s", "--neighbours", neighbours) as cluster:
            for load in ("idle", "busy"):
                if load == "busy":
                    cluster.run("submit", "--cpus", 8, "--array", "1-38", "sleep", "3600")
                runs = [_bench(cluster) for _ in range(RUNS)]
                for figure in ("tasks_per_second", "messages_per_task", "backoffs"):
                    report(f"{neighbours}, {load}: {figure}", [run[figure] for run in runs], 1)
