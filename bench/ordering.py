"""Order and distribution: the experiment of Weinert et al. in virtual time, and one live run."""

import itertools
import random
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, get_args

from msgspec.structs import replace

from bench.harness import RUNS, real_cores, report, save_plot, up
from matrix.formats.chunking import chunk_indexes
from matrix.model.command import Command
from matrix.model.job import Distribution, JobSpec, Order
from matrix.planning.ordering import largest_first, start_orders_of
from matrix.report.advice import longest_first
from matrix.report.attempts import TimedAttempt
from matrix.report.balance import Balance
from matrix.report.charts import Band, Box, timeline
from matrix.simulation.fabric.fault_free import FaultFreeRun, lease_for
from matrix.simulation.fabric.launcher import Process

SEED = 1
FILES, MEAN_MB, SECONDS_PER_MB = 2425, 294, 4.0
"""The paper's 714 GB, at the speed that gives its workers about 5,500 s each."""
SIZE_SIGMA, SPEED_SIGMA = 0.5, 0.1
LARGEST_MB = 4 * MEAN_MB
"""No worker of the paper's best run took over 6,042 s, so no file did."""


@dataclass(frozen=True)
class Files:
    sizes: Sequence[float]
    seconds: Sequence[float]
    by_name: Sequence[int]

    def places(self, order: Order) -> Sequence[int]:
        given = range(len(self.sizes))
        return {
            "given": given,
            "name": self.by_name,
            "size": largest_first(self.sizes),
            "random": random.Random(SEED).sample(given, len(given)),
            "longest": largest_first(self.seconds),
        }[order]


def mondays(count: int = FILES, seed: int = SEED) -> Files:
    """Log-normal sizes, and a speed that varies. By name, the largest tenth are neighbours."""
    draw = random.Random(seed).lognormvariate
    drawn = (MEAN_MB * draw(-(SIZE_SIGMA**2) / 2, SIZE_SIGMA) for _ in itertools.count())
    sizes = list(itertools.islice((size for size in drawn if size <= LARGEST_MB), count))
    seconds = [size * SECONDS_PER_MB * draw(0, SPEED_SIGMA) for size in sizes]
    ranked = largest_first(sizes)
    large, small = sorted(ranked[: count // 10]), sorted(ranked[count // 10 :])
    return Files(sizes, seconds, [*small[: count // 2], *large, *small[count // 2 :]])


def archives() -> Files:
    """As in the paper's archiving, 2% of the tasks are 95% of the work. They are neighbours."""
    files = mondays()
    large = range(FILES // 2, FILES // 2 + FILES // 50)
    seconds = [each if n in large else each / 931 for n, each in enumerate(files.seconds)]
    return Files(seconds, seconds, range(FILES))


class Run(NamedTuple):
    order: Order
    distribution: Distribution
    batch: int = 1
    nodes: int = 64
    cores: int = 8


def simulate(files: Files, run: Run) -> Balance:
    """The production scheduler, on simulated nodes."""
    order, distribution, batch, nodes, cores = run
    chunks = list(chunk_indexes([range(1, len(files.seconds) + 1)]))
    if order != "given" or distribution in ("block", "cyclic"):
        start_orders = start_orders_of(files.places(order))
        chunks = [
            replace(one, start_orders=[start_orders[n - 1] for n in one.all_indexes()])
            for one in chunks
        ]
    spec = JobSpec(command=Command((b"organise",)), directory=b"/")
    attempts = []

    def on_ended(process: Process, ended: float) -> None:
        attempts.append(TimedAttempt(0, (process.node,), (1,), process.started, ended))

    lease_s = lease_for(longest_first(files.seconds, nodes * cores))
    rehearsal = FaultFreeRun(
        nodes, cores, lambda n: files.seconds[n - 1], on_ended, lease_s=lease_s
    )
    rehearsal.submit([replace(spec, order=order, distribution=distribution, batch=batch)], chunks)
    rehearsal.finish()
    return Balance(attempts, dict.fromkeys(rehearsal.fabric.hosts, cores))


def paper() -> None:
    """2,425 files on 64 nodes of 8 in virtual time. Redraws docs/ordering.svg. 3 CPU minutes."""
    files = mondays()
    print(f"  sizes: {min(files.sizes):,.0f} to {max(files.sizes):,.0f} MB")
    print(f"  the longest task: {max(files.seconds):,.0f} s")
    print(f"  ideal longest-first schedule: {longest_first(files.seconds, 512):,.0f} s")
    every = [Run(*pair) for pair in itertools.product(get_args(Order), get_args(Distribution))]
    found = _table("Order and distribution", files, every)
    _draw(found)
    cyclic = found[Run("size", "cyclic")]
    for distribution in ("self", "steal"):
        best = found[Run("size", distribution)]
        shorter, above = 1 - best.seconds / cyclic.seconds, 1 / (best.utilisation or 1) - 1
        print(f"  {distribution} by size: {shorter:.1%} below cyclic, {above:.1%} above the mean")
    batches = [Run(order, "self", batch) for order in ("given", "size") for batch in (2, 4, 8)]
    _table("Tasks per message", files, batches)
    shapes = ((8, 32), (32, 8), (16, 32), (32, 16), (32, 32), (64, 16), (64, 32))
    triples = [Run("size", how, 1, *shape) for shape in shapes for how in ("self", "steal")]
    _table("Processes per node", files, triples)
    static = [Run("name", how, 1, nodes) for nodes in (64, 8) for how in ("block", "cyclic")]
    _table("2% of the tasks, neighbours by name, are 95% of the work", archives(), static)


def _table(title: str, files: Files, runs: list[Run]) -> dict[Run, Balance]:
    columns = [*Run._fields, "job time", "minimum", "mean", "median", "maximum", "span"]
    print(f"\n  {title}\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    found = {}
    with ProcessPoolExecutor(real_cores()) as pool:
        for run, one in zip(runs, pool.map(simulate, itertools.repeat(files), runs), strict=True):
            times = (f"{each:,.0f}" for each in (one.seconds, *(one.lane_time or ())))
            print(f"| {' | '.join([*map(str, run), *times])} |", flush=True)
            found[run] = one
    return found


def _draw(found: dict[Run, Balance]) -> None:
    bands, boxes = [], []
    for row, (run, balance) in enumerate(sorted(found.items(), key=lambda pair: pair[1].seconds)):
        times = balance.lane_time
        assert times is not None
        bands.append(Band(f"{run.order}, {run.distribution}"))
        boxes.append(Box(row, 0, times.minimum))
        boxes.append(Box(row, times.minimum, times.maximum, tone=1))
    chart = timeline(
        bands,
        boxes,
        max(box.end for box in boxes),
        marks=[(times.mean, "mean worker time")],
        legend=[("the least busy worker", 0), ("the span to the busiest, which ends the job", 1)],
    )
    save_plot("ordering.svg", chart)


def by_size() -> None:
    """--order size with stealing, live on 4 nodes of 16 cores. Six runs of 20 s."""
    jobs, commands = [], []
    with up(4, 16) as cluster:
        for seed in range(RUNS):
            # As many tasks to a worker as in the paper. Each sleeps for as long as its name says.
            sizes = mondays(FILES // 8, seed).sizes
            seconds = [20 * 64 * size / sum(sizes) for size in sizes]
            (folder := cluster.cwd / str(seed)).mkdir()
            for number, each in enumerate(seconds):
                (folder / f"{number:03}_{each:.3f}").write_bytes(bytes(round(each * 1000)))
            ideal = longest_first(seconds, 64)
            task = ("--files", folder, 'f={}; exec sleep "${f##*_}"')
            commands.append(cluster.seconds("run", "--order", "size", *task) / ideal)
            jobs.append(cluster.json("report", "last")[0]["seconds"] / ideal)
        cluster.run("run", *task)
        unordered = cluster.json("report", "last")[0]["seconds"] / ideal
    report("job time over the ideal largest-first schedule's", jobs, 3)
    report("the same for the whole command", commands, 3)
    report("the last job's, without --order", [unordered], 3)
