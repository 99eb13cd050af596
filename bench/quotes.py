"""`python -m bench.quotes [FIRST_SEED [COUNT]]`: quotes against the runs that follow them.

Tasks sleep, and hold real memory meanwhile. Seeds 1 to 20 are for this benchmark alone: the
constants of the quote were chosen on seeds from 1,000.
"""

import json
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import NamedTuple

from bench.harness import report, up

WORKLOADS, TASKS, SAMPLE = 20, 1000, 100
AT_ONCE = 4
"""Each has a cluster of its own, whose tasks mostly sleep."""
SHAPES = ((1, 16), (4, 8), (8, 12))
BUSY_S = 30.0
"""Lengths are scaled so that a workload would keep its cluster full for about so long."""
LONGEST = 25
"""No task is longer than so many times the mean, which bounds the benchmark's own time."""
LENGTHS: dict[str, Callable[[Random], float]] = {
    "lognormal": lambda random: random.lognormvariate(0, 0.9),
    "exponential": lambda random: random.expovariate(1),
    "Weibull": lambda random: random.weibullvariate(1, 0.8),
    "Pareto": lambda random: random.paretovariate(3),
    "two modes": lambda random: random.lognormvariate(0, 0.25) * random.choice((1,) * 6 + (5,)),
}
TASK_MB = 128


class Demand(NamedTuple):
    options: tuple[str, ...]
    cores_each: int
    """A node runs one task for so many of its cores."""


DEMANDS = (
    Demand((), 1),
    Demand(("--order", "longest"), 1),
    Demand(("--cpus", "1-4"), 1),
    Demand(("--cpus", "2"), 2),
    Demand(("--mem", f"{TASK_MB}M"), 2),
    Demand(("--gpus", "0.5"), 2),
    Demand((), 1),
)
_COMMAND = (
    "dd if=/dev/zero bs={mb}M count=1 status=none | "
    "sleep $(( {us} * ({serial} * MATRIX_CPUS + 100 - {serial}) / (100 * MATRIX_CPUS) ))e-6"
)
"""dd holds its block until the sleep ends. Amdahl's law sets the time."""


class Workload(NamedTuple):
    nodes: int
    cores: int
    lengths: str
    demand: Demand
    serial: int
    """In percent."""
    seconds: list[float]
    sizes: list[float] | None
    """A noisy feature, if there is one."""

    @classmethod
    def of(cls, seed: int) -> "Workload":
        """The periods 2, 3, 5 and 7 share no factor, so neighbouring seeds mix the choices."""
        random, (nodes, cores) = Random(seed), SHAPES[seed % 3]
        lengths, demand = list(LENGTHS)[seed % 5], DEMANDS[seed % 7]
        drawn = [LENGTHS[lengths](random) for _ in range(TASKS)]
        mean = statistics.fmean(drawn)
        mean_s = BUSY_S * nodes * (cores // demand.cores_each) / TASKS
        seconds = [mean_s * min(one / mean, LONGEST) for one in drawn]
        noise = random.uniform(0.15, 0.4)
        sizes = [1000 * one * random.lognormvariate(0, noise) for one in drawn]
        serial = random.randint(2, 25)
        return cls(nodes, cores, lengths, demand, serial, seconds, sizes if seed % 2 else None)

    def sheet(self) -> str:
        rows = zip(self.seconds, self.sizes or [0] * TASKS, strict=True)
        return "us,size,mb,serial\n" + "".join(
            f"{seconds * 1e6:.0f},{size:.1f},{2 + number % 7},{self.serial}\n"
            for number, (seconds, size) in enumerate(rows)
        )

    def __str__(self) -> str:
        words = (self.lengths, "a feature" if self.sizes else "", " ".join(self.demand.options))
        return ", ".join(filter(None, (f"{self.nodes} x {self.cores} cores", *words)))


class Outcome(NamedTuple):
    quoted_s: float
    upper_s: float
    true_s: float


def quotes(first_seed: int = 1, count: int = WORKLOADS) -> None:
    """20 skewed workloads on three cluster shapes, each quoted from a tenth and then run."""
    with ThreadPoolExecutor(AT_ONCE) as pool:
        outcomes = list(pool.map(_quote_and_run, range(first_seed, first_seed + count)))
    report("error of the quote, %", [100 * abs(o.quoted_s / o.true_s - 1) for o in outcomes], 1)
    report(f"runs within the bound, of {count}", [sum(o.true_s <= o.upper_s for o in outcomes)], 0)
    report("bound over the truth", [one.upper_s / one.true_s for one in outcomes])
    _large()


def _quote_and_run(seed: int) -> Outcome:
    """The truth is from the submission of the rest of the job to its last task's end."""
    work = Workload.of(seed)
    node = "--mem", f"{work.cores // 2 * TASK_MB}M", "--gpus", work.cores // 4
    feature = ("--feature", "size={size}") if work.sizes else ()
    job = "--csv", "tasks.csv", "--no-pipefail", *feature, *work.demand.options, _COMMAND
    with up(work.nodes, work.cores, *node) as cluster:
        (cluster.cwd / "tasks.csv").write_text(work.sheet())
        shape = "--cores", work.cores, "--cluster-nodes", work.nodes
        quote = json.loads(cluster.run("quote", "--json", "--sample", SAMPLE, *shape, *job))
        cluster.run("run", "--quiet", "--resume", *job)
        submitted = cluster.json("status", "last")[0]["submitted"]
        true_s = max(task["ended"] for task in cluster.json("tasks", "last")) - submitted
    outcome = Outcome(quote["makespan_s"], quote["upper_makespan_s"], true_s)
    figures = f"quoted {outcome.quoted_s:.1f} s, at most {outcome.upper_s:.1f}; took {true_s:.1f}"
    print(f"  seed {seed} ({work}): {figures}", flush=True)
    return outcome


def _large() -> None:
    """The whole command, with history and without a sample."""
    random = Random(0)
    sizes = [random.lognormvariate(0, 1) for _ in range(10_000)]
    job = "--csv", "tasks.csv", "--feature", "size={size}", "sleep", "{seconds}"
    with up(1, 32) as cluster:
        rows = (f"{one:.4f},{one * random.lognormvariate(0, 0.3):.6f}\n" for one in sizes)
        (cluster.cwd / "tasks.csv").write_text("size,seconds\n" + "".join(rows))
        cluster.run("quote", "--sample", 64, "--cores", 32, "--cluster-nodes", 1, *job)
        for options in ("--cluster-nodes 16", "", "--deadline 2m", "--resume", "--cpus 1-8"):
            seconds = cluster.seconds("quote", "--cores", 32, *options.split(), *job)
            report(f"a quote for 10,000 tasks, {options or 'several sizes'}, s", [seconds], 1)


if __name__ == "__main__":
    quotes(*map(int, sys.argv[1:]))
