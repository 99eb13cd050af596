"""Data-aware stealing against blind stealing, on 64 simulated nodes with links of 1 GB/s.

The graphs have the tasks and edges of Dask's own, in the order of `dask.order`. Their times were
measured on the machine of docs/performance.md.
"""

import itertools
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from random import Random
from typing import NamedTuple

from dask.order import order
from dask.task_spec import List, Task, TaskRef

from bench.harness import real_cores
from matrix.model.job import CHUNK_TASKS
from matrix.model.states import StateCode
from matrix.simulation.fabric.chaos import node_of
from matrix.simulation.fabric.values.graph_run import GraphRun
from matrix.simulation.fabric.values.graphs import CallGraph, PlannedCall

NODES, CORES = 64, 4
MB = 1_000_000
SPEED_SIGMA = 0.15
SMALL = 1000
SEEDS = 3
"""For the four small graphs. Each of the large ones takes minutes, and gets one."""
KILLS = 2
"""A task fails for good if its node dies a third time."""


class GraphBuilder:
    def __init__(self) -> None:
        self._calls: list[PlannedCall] = []

    def add(self, parents: Iterable[int], ms: float, size: int) -> int:
        """Calls that take the same time have the same function."""
        call = PlannedCall(tuple(dict.fromkeys(parents)), ms / 1000, size, function=str(ms))
        self._calls.append(call)
        return len(self._calls) - 1

    def reduce(self, level: list[int], width: int, ms: float, size: int) -> int:
        while len(level) > 1:
            groups = (level[at : at + width] for at in range(0, len(level), width))
            level = [self.add(group, ms, size) for group in groups]
        return level[0]

    def ordered(self, random: Random) -> list[PlannedCall]:
        """As `pool.get` submits them: only the futures of the last calls are kept."""
        tasks = {
            n: Task(n, len, List(*map(TaskRef, call.parents))) for n, call in enumerate(self._calls)
        }
        place = order(tasks)
        read = {parent for call in self._calls for parent in call.parents}
        return [
            PlannedCall(
                tuple(place[parent] for parent in call.parents),
                call.seconds * random.lognormvariate(0, SPEED_SIGMA),
                call.size,
                is_kept=n not in read,
                function=call.function,
            )
            for n, call in sorted(enumerate(self._calls), key=lambda pair: place[pair[0]])
        ]


def _chains(count: int, graph: GraphBuilder) -> None:
    for _ in range(count):
        last = graph.add((), 10.0, 25 * MB)
        for _ in range(20):
            last = graph.add([last], 2.8, 25 * MB)


def _tree(leaves: int, graph: GraphBuilder) -> None:
    graph.reduce([graph.add((), 10.0, 25 * MB) for _ in range(leaves)], 2, 4.5, 25 * MB)


def _array(side: int, graph: GraphBuilder) -> None:
    """`(x + x.T - x.mean(axis=0)).std()`, in `side` by `side` chunks of 1,500 by 1,500."""
    span = range(side)
    x = {place: graph.add((), 7.1, 18 * MB) for place in itertools.product(span, span)}
    columns = ([graph.add([x[row, column]], 1.0, 24_000) for row in span] for column in span)
    means = [graph.reduce(column, 4, 0.2, 24_000) for column in columns]
    parts = [graph.add([x[i, j], x[j, i], means[j]], 17.2, SMALL) for i, j in x]
    graph.reduce(parts, 4, 0.3, SMALL)


def _shuffle(stages: int, graph: GraphBuilder) -> None:
    """Dask's shuffle by tasks, of 16 ** `stages` partitions of 12.5 MB."""
    size, digits = 12_500_000, range(16)
    parts = {
        key: graph.add([graph.add((), 12.5, size)], 6.4, size)
        for key in itertools.product(digits, repeat=stages)
    }
    for stage in range(stages):
        groups = {key: graph.add([part], 11.8, size) for key, part in parts.items()}
        for key in parts:
            sources = (groups[(*key[:stage], digit, *key[stage + 1 :])] for digit in digits)
            parts[key] = graph.add(
                [graph.add([one], 0.1, size // 16) for one in sources], 26.9, size
            )
    graph.reduce([graph.add([part], 1.3, SMALL) for part in parts.values()], 16, 0.2, SMALL)


GRAPHS: dict[str, Callable[[GraphBuilder], None]] = {
    "chain of 20": partial(_chains, 1),
    "tree of 32": partial(_tree, 32),
    "array, 288 MB": partial(_array, 4),
    "shuffle, 200 MB": partial(_shuffle, 1),
    "256 chains": partial(_chains, 256),
    "tree of 2,048": partial(_tree, 2048),
    "array, 18 GB": partial(_array, 32),
    "shuffle, 3.2 GB": partial(_shuffle, 2),
}


class Scheduler(NamedTuple):
    pipelines: bool
    hides_files: bool


SCHEDULERS = {
    "blind": Scheduler(pipelines=False, hides_files=True),
    "blind, pipelined": Scheduler(pipelines=True, hides_files=True),
    "data-aware": Scheduler(pipelines=True, hides_files=False),
}


class Figures(NamedTuple):
    seconds: float
    read: float
    persisted: float


def _begin(name: str, scheduler: Scheduler, is_shared: bool, seed: int) -> GraphRun:
    GRAPHS[name](builder := GraphBuilder())
    graph = CallGraph(builder.ordered(Random(seed)), [CHUNK_TASKS], pipelines=scheduler.pipelines)
    nodes = [node_of(CORES)] * NODES
    return GraphRun(graph, nodes, seed=seed, is_shared=is_shared, hides_files=scheduler.hides_files)


def _measure(name: str, scheduler: Scheduler, is_shared: bool, seed: int) -> Figures:
    run = _begin(name, scheduler, is_shared, seed)
    seconds, moved = run.finish(), run.fabric.network.links.moved
    return Figures(seconds, moved["read"], moved["persist"])


def moved() -> None:
    """Bytes moved by blind and by data-aware stealing, in virtual time."""
    for is_shared in (False, True):
        print(f"\n  {'A shared directory' if is_shared else 'Two copies, on the nodes'}")
        columns = "graph", "scheduler", "seconds", "MB read", "MB persisted", "time, bytes of ours"
        print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
        with ProcessPoolExecutor(real_cores()) as pool:
            for name in GRAPHS:
                runs = {
                    label: pool.map(partial(_measure, name, scheduler, is_shared), _seeds(name))
                    for label, scheduler in SCHEDULERS.items()
                }
                medians = {label: _median(each) for label, each in runs.items()}
                for label, one in medians.items():
                    print(f"| {name} | {label} | {_row(one, medians['data-aware'])} |", flush=True)


def _seeds(name: str) -> range:
    return range(SEEDS if name in list(GRAPHS)[:4] else 1)


def _median(runs: Iterable[Figures]) -> Figures:
    return Figures(*map(statistics.median, zip(*runs, strict=True)))


def _row(one: Figures, ours: Figures) -> str:
    read = f"{ours.read / one.read:.2f}" if one.read else "-"
    ratios = "" if one is ours else f"{ours.seconds / one.seconds:.2f}, {read}"
    return f"{one.seconds:.2f} | {one.read / MB:,.0f} | {one.persisted / MB:,.0f} | {ratios}"


def _survive(name: str, is_shared: bool, seed: int) -> tuple[int, int]:
    """Returns how many nodes were killed, and how many calls ran again."""
    run = _begin(name, SCHEDULERS["data-aware"], is_shared, seed)
    world, fabric, ledger = run.world, run.fabric, run.ledger
    random, calls, killed = world.random, len(ledger.graph.calls), 0
    for progress in sorted(random.sample(range(1, calls), KILLS)):
        world.run_while(lambda: ledger.starts.total() < progress)  # noqa: B023
        # The promise is for one disk at a time, once everything has its two copies again.
        world.run_until("the copies are whole", lambda: not killed or run.is_whole, 60)  # noqa: B023
        if busy := sorted({process.node for process in run.checker.running}):
            fabric.kill(fabric.hosts[random.choice(busy)], loses_disk=True)
            killed += 1
    run.finish()
    if set(ledger.codes.values()) != {StateCode.SUCCEEDED}:
        raise AssertionError(f"some future of {name} has no value, with the seed {seed}")
    return killed, ledger.starts.total() - calls


def survived() -> None:
    """The same graphs, while busy nodes die with their disks. Every value is checked."""
    with ProcessPoolExecutor(real_cores()) as pool:
        for name in GRAPHS:
            seeds = range(2 * len(_seeds(name)))
            runs = list(pool.map(partial(_survive, name), itertools.cycle((False, True)), seeds))
            killed, repeated = map(sum, zip(*runs, strict=True))
            print(f"  {name}: all right in {len(runs)} runs; {killed} deaths, {repeated} reruns")
