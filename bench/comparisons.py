"""MATRIX beside other executors, taking turns. Slower ones get fewer tasks: seconds' worth each."""

import multiprocessing
import os
import select
import statistics
from collections.abc import Callable
from pathlib import Path

import matrix
from bench.harness import (
    RUNS,
    SPAWNS,
    real_cores,
    report,
    save_plot,
    spawn_rate,
    up,
    wide_rate,
)
from bench.peers import measure, round_trip_s, timed
from matrix.report.charts import Band, Box, timeline


def take_turns(
    unit: str, digits: int, contenders: dict[str, Callable[[], float]], runs: int = RUNS
) -> dict[str, float]:
    """A ratio is of two figures from the same round."""
    rounds = [[run() for run in contenders.values()] for _ in range(runs)]
    figures = dict(zip(contenders, zip(*rounds, strict=True), strict=True))
    for name, values in figures.items():
        report(f"{name}, {unit}", values, digits)
    for name in [name for name in figures if name != "MATRIX"]:
        ratios = [a / b for a, b in zip(figures["MATRIX"], figures[name], strict=True)]
        report(f"MATRIX over {name}", ratios)
    return {name: statistics.median(values) for name, values in figures.items()}


def peer_rate(peer: str, work: str, nodes: int, cores: int, tasks: int) -> Callable[[], float]:
    return lambda: tasks / measure(peer, work, nodes, cores, tasks)


def spawn() -> None:
    """/bin/true on 2 nodes of 2 cores: 10,000 through `matrix run`, whole. Redraws the plot."""
    tasks = SPAWNS
    with up(2, 2) as cluster:
        contenders = {
            "MATRIX": lambda: spawn_rate(cluster),
            f"{real_cores()} bare loops": lambda: _bare_rate(tasks, real_cores()),
            "4 bare loops": lambda: _bare_rate(tasks, 4),
            "HyperQueue": peer_rate("HyperQueue", "true", 2, 2, 5000),
            "Parsl": peer_rate("Parsl", "true", 2, 2, 1000),
            "Dask": peer_rate("Dask", "true", 2, 2, 1000),
            "GNU parallel": peer_rate("GNU parallel", "true", 2, 2, 500),
        }
        draw(take_turns("tasks/s", 0, contenders), tasks)


def limit() -> None:
    """10,000 /bin/true, and as many /bin/false, on 2 nodes of 2 cores, against 4 bare loops."""
    array = ("run", "--array", f"1-{SPAWNS}")
    with up(2, 2) as cluster:
        rounds = [
            (
                spawn_rate(cluster),
                _bare_rate(SPAWNS, 4),
                SPAWNS / cluster.seconds(*array, "/bin/false", status=1),
                _bare_rate(SPAWNS, 4, setsid=True),
            )
            for _ in range(RUNS)
        ]
    report("the loops, tasks/s", [bare for _, bare, _, _ in rounds], 0)
    for at, name in ((0, "/bin/true"), (2, "/bin/false"), (3, "loops that give each a session")):
        report(f"{name} over those", [rates[at] / rates[1] for rates in rounds])


def draw(rates: dict[str, float], tasks: int) -> None:
    names = sorted(rates, key=rates.__getitem__, reverse=True)
    boxes = [
        Box(row, 0, tasks / rates[name], tone=0 if name == "MATRIX" else "muted")
        for row, name in enumerate(names)
    ]
    save_plot("performance.svg", timeline(list(map(Band, names)), boxes, boxes[-1].end))


def _bare_rate(tasks: int, processes: int, *, setsid: bool = False) -> float:
    """The limit: so many processes that do nothing but start /bin/true and wait for it."""
    loops = [
        multiprocessing.Process(target=_spawn, args=(tasks // processes, setsid))
        for _ in range(processes)
    ]
    return tasks / timed(lambda: ([one.start() for one in loops], [one.join() for one in loops]))


def _spawn(count: int, setsid: bool) -> None:
    environment = dict(os.environb)
    for _ in range(count):
        os.waitpid(os.posix_spawn("/bin/true", ["true"], environment, setsid=setsid), 0)


def one() -> None:
    """One /bin/true on an idle cluster of 2 nodes of 2 cores, from Python."""
    with up(2, 2) as cluster, matrix.Executor(cluster.cwd / ".matrix") as pool:
        contenders = {"MATRIX": lambda: round_trip_s(lambda: pool.shell("/bin/true").result())}
        for peer in ("HyperQueue", "Parsl", "Dask"):
            contenders[peer] = lambda peer=peer: measure(peer, "one", 2, 2, 1)
        take_turns("ms", 1, _in_ms(contenders))

        # HyperQueue can be timed only to the end of its task's output. This does so for both.
        fifo = cluster.cwd / "fifo"
        os.mkfifo(fifo)
        piped = pool.options(stdout=str(fifo))
        alike = {
            "MATRIX": lambda: round_trip_s(lambda: _until_output_ends(piped, fifo)),
            "HyperQueue": contenders["HyperQueue"],
        }
        take_turns("ms to the output's end", 1, _in_ms(alike))


def _until_output_ends(pool: matrix.Executor, fifo: Path) -> None:
    """The reader comes first, since a task cannot start on a FIFO that has none."""
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        pool.shell("/bin/true")
        if not select.select([reader], [], [], 60)[0]:
            raise TimeoutError


def _in_ms(contenders: dict[str, Callable[[], float]]) -> dict[str, Callable[[], float]]:
    return {name: lambda seconds=seconds: 1000 * seconds() for name, seconds in contenders.items()}


def balance() -> None:
    """sleep 0.1 on 4 nodes of 16 cores. MATRIX hands all its 6,400 to one node."""
    with up(4, 16) as cluster:
        bench = ("bench", "sleep", "--tasks", 6400, "--seconds", 0.1)
        contenders = {"MATRIX": lambda: cluster.json(*bench)[0]["efficiency"]}
        for peer, tasks in (("HyperQueue", 3200), ("Dask", 1920), ("GNU parallel", 1280)):
            rate = peer_rate(peer, "sleep", 4, 16, tasks)
            contenders[peer] = lambda rate=rate: rate() * 0.1 / 64
        take_turns("efficiency", 3, contenders, runs=3)


def wide() -> None:
    """1,000 sleep 0 of 10 cores on 6 nodes of 8, against HyperQueue's tasks of two nodes."""
    with up(6, 8) as cluster:
        contenders = {
            "MATRIX": lambda: wide_rate(cluster),
            "HyperQueue": peer_rate("HyperQueue", "wide", 6, 8, 250),
        }
        take_turns("tasks/s", 0, contenders)
