"""`python -m bench.moldable`: real tasks that sleep according to a speedup curve."""

import random
import statistics

from bench.harness import Cluster, report, up

CORES = 8
SERIAL = 0.1
LONG_S, SHORT_S = (12.0, 10.0), (0.4,) * 40
RUNS = 3
_SLEEP = (
    "sleep $(awk -v t={work} -v n=$MATRIX_CPUS "
    f"'BEGIN {{ print t * ({SERIAL} + {1 - SERIAL} / n) }}')"
)


def moldable() -> None:
    """2 long tasks among 40 short ones on 8 cores: --cpus 1-8 against 1 and 8."""
    with up(1, CORES) as cluster:
        report("--cpus 1-8 with no history, s", [_run(cluster, "1-8", 0)])
        seconds: dict[str, list[float]] = {"1-8": [], "1": [], "8": []}
        for seed in range(1, RUNS + 1):
            for cpus, values in seconds.items():
                values.append(_run(cluster, cpus, seed))
    for cpus, values in seconds.items():
        report(f"--cpus {cpus}, s", values)
    medians = {cpus: statistics.median(values) for cpus, values in seconds.items()}
    for rival in ("1", "8"):
        report(f"shorter than --cpus {rival}, %", [100 * (1 - medians["1-8"] / medians[rival])], 0)


def _run(cluster: Cluster, cpus: str, seed: int) -> float:
    """No task is ever repeated, and each width has a history of its own."""
    draw = random.Random(seed)
    works = [work * draw.uniform(0.9, 1.1) for work in (*LONG_S, *SHORT_S)]
    draw.shuffle(works)
    (cluster.cwd / "tasks.csv").write_text("work\n" + "".join(f"{work:.4f}\n" for work in works))
    options = "--csv", "tasks.csv", "--feature", "work={work}", "--cpus", cpus
    return cluster.seconds("run", *options, f"{_SLEEP} # {cpus}")


if __name__ == "__main__":
    moldable()
