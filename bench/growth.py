"""What more nodes, more cores and more tasks cost."""

import time

import matrix
from bench.functions import nothing
from bench.harness import RUNS, cpu_s, peak_bytes, report, up

MB = 1e6
WARM_UP = 10_000
IDLE_S = 10


def nodes() -> None:
    """The daemons' CPU per task on nodes of 2 cores, with all the tasks handed to one."""
    for what, seconds, tasks_at in (
        ("sleep 0.1, 300 for each node", 0.1, lambda count: 300 * count),
        ("sleep 0, 20,000 in all", 0, lambda count: 20_000),
    ):
        each = {}
        for count in (2, 32):
            with up(count, 2) as cluster:
                daemons = cluster.daemons()
                before = cpu_s(daemons)
                bench = ("bench", "sleep", "--tasks", tasks_at(count), "--seconds", seconds)
                [run] = cluster.json(*bench)
                after = cpu_s(daemons)
                time.sleep(IDLE_S)
                idle = (cpu_s(daemons) - after) / IDLE_S
            each[count] = 1e6 * (after - before) / tasks_at(count)
            report(f"{what}: {count} nodes, microseconds a task", [each[count]], 0)
            report("tasks a second on each node", [run["tasks_per_second"] / count], 0)
            report("a daemon's core, %", [100 * (after - before) / run["seconds"] / count], 1)
            report("the same when idle", [100 * idle / count], 1)
        report("ratio", [each[32] / each[2]])


def cores() -> None:
    """One node of 256 cores: how its launchers share 7,680 sleep 0.3."""
    with up(1, 256) as cluster:
        launchers = cluster.daemons()[0].children()
        before = [cpu_s([launcher]) for launcher in launchers]
        [run] = cluster.json("bench", "sleep", "--tasks", 7680, "--seconds", 0.3)
        used = [cpu_s([one]) - then for one, then in zip(launchers, before, strict=True)]
    report("launchers", [len(launchers)], 0)
    report("the busiest one's part of their CPU", [max(used) / sum(used)])
    report("efficiency", [run["efficiency"]], 3)


def items() -> None:
    """No-op calls through `map`, on 2 nodes of 1 core, in the groups that it chooses."""
    _map_more_and_more(None)


def tasks() -> None:
    """The same with chunksize=1, so that each call is a task with a record. 11 minutes."""
    _map_more_and_more(1)


def _map_more_and_more(chunksize: int | None) -> None:
    # The shortest is repeated, as the machine's speed varies over its few seconds.
    for count, runs in ((100_000, RUNS), (1_000_000, 1), (10_000_000, 1)):
        each_us, peak, status_s, restart_s = zip(
            *(_map_and_restart(count, chunksize) for _ in range(runs)), strict=True
        )
        report(f"{count:,} calls, microseconds each", each_us)
        report("a daemon's peak, MB", peak, 0)
        report("status, s", status_s)
        report("a restart, s", restart_s, 1)


def _map_and_restart(count: int, chunksize: int | None) -> tuple[float, float, float, float]:
    with up(2, 1) as cluster:
        with matrix.Executor(cluster.cwd / ".matrix") as pool:
            list(pool.map(nothing, range(WARM_UP), chunksize=chunksize))
            began = time.perf_counter()
            for _ in pool.map(nothing, range(count), chunksize=chunksize):
                pass
            each_us = 1e6 * (time.perf_counter() - began) / count
        peak = max(map(peak_bytes, cluster.daemons())) / MB
        status_s = cluster.seconds("status", "last")
        before = cluster.json("status")
        cluster.run("down")
        restart_s = cluster.seconds("up", "--local-nodes", 2, "--cores", 1)
        assert cluster.json("status") == before
    return each_us, peak, status_s, restart_s


def lines() -> None:
    """matrix submit --file, with a million lines, on 2 nodes of 2 cores."""
    seconds = []
    for _ in range(RUNS):
        with up(2, 2) as cluster:
            text = "".join(f"sleep 1000; echo sample-{number}\n" for number in range(1_000_000))
            (cluster.cwd / "commands").write_text(text)
            seconds.append(cluster.seconds("submit", "--file", "commands"))
    report("seconds", seconds)
