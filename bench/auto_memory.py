"""`python -m bench.auto_memory`: real tasks of 50 to 800 MB, with `--mem auto` and the worst case.

A task's memory follows its feature, with noise. No task is ever repeated.
"""

import contextlib
import math
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from bench.harness import Cluster, report, up

CORES, NODE_MB = 16, 3300
"""Four tasks of the worst case fill it, which is the best shape for them."""
LEAST_MB, MOST_MB = 50, 800
NOISE = 0.1
TASKS, HOLD_S = 60, 3.0
RUNS = 2
SAMPLE_S = 0.005
_PYTHON_MB = 4
_HOLD = "import sys, time; held = b'x' * (int(sys.argv[1]) << 20); time.sleep(float(sys.argv[2]))"
_PAGE_BYTES = os.sysconf("SC_PAGESIZE")

_Sizes = Callable[[random.Random], float]


class _Run(NamedTuple):
    seconds: float
    ran_again: int
    peak_mb: float


def auto_memory() -> None:
    """Tasks of 50 to 800 MB, each doubling as common as the next: --mem auto against 808M."""
    _compare(lambda draw: math.exp(draw.uniform(math.log(LEAST_MB), math.log(MOST_MB))))


def auto_memory_uniform() -> None:
    """The same, with all sizes equally common. No method can then gain more than 1.9 times."""
    _compare(lambda draw: draw.uniform(LEAST_MB, MOST_MB))


def _compare(size_mb: _Sizes) -> None:
    with up(1, CORES, "--mem", f"{NODE_MB}M") as cluster:
        run = partial(_run, cluster, size_mb)
        first = run("auto", 0)
        pairs = [
            # Under another kind, so that `auto` never learns from the very tasks that it runs.
            (run("auto", seed), run(f"{MOST_MB + 8}M", seed, "worst"))
            for seed in range(1, RUNS + 1)
        ]
        worst_first = run(f"{MOST_MB + 8}M", 0, "worst")
    for name, some in (("with history", pairs), ("with no history", [(first, worst_first)])):
        print(f" --mem auto {name}; no task failed")
        report("seconds", [auto.seconds for auto, _ in some], 1)
        report("seconds of the worst case", [worst.seconds for _, worst in some], 1)
        report("throughput, times that", [worst.seconds / auto.seconds for auto, worst in some])
        report("ran again for memory, %", [100 * auto.ran_again / TASKS for auto, _ in some], 1)
        report("the node's peak, % of its memory", [100 * a.peak_mb / NODE_MB for a, _ in some], 1)


def _run(cluster: Cluster, size_mb: _Sizes, memory: str, seed: int, kind: str = "auto") -> _Run:
    """Raises if a task fails."""
    (cluster.cwd / "tasks.csv").write_text(
        "events,mb\n" + "".join(_rows(size_mb, random.Random(seed)))
    )
    options = "--csv", "tasks.csv", "--feature", "events={events}", "--kind", kind, "--mem", memory
    with _peak_of_tasks(cluster.daemons()[0].pid) as peaks:
        seconds = cluster.seconds(
            "run", *options, sys.executable, "-S", "-c", _HOLD, "{mb}", HOLD_S
        )
    ran_again = sum(task["attempts"] > 1 for task in cluster.json("tasks", "last"))
    return _Run(seconds, ran_again, max(peaks) / 2**20)


def _rows(size_mb: _Sizes, draw: random.Random) -> Iterator[str]:
    for _ in range(TASKS):
        typical_mb = size_mb(draw)
        mb = min(max(typical_mb * draw.lognormvariate(0, NOISE), LEAST_MB), MOST_MB)
        yield f"{round(1000 * typical_mb)},{round(mb) - _PYTHON_MB}\n"


@contextlib.contextmanager
def _peak_of_tasks(daemon: int) -> Iterator[list[int]]:
    """Sums of the private memory of all that the daemon's launchers run, as /proc has it."""
    sums, is_over = [0], threading.Event()

    def sample() -> None:
        while not is_over.wait(SAMPLE_S):
            tasks = [task for launcher in _children(daemon) for task in _children(launcher)]
            for pid in tasks:
                tasks += _children(pid)
            sums.append(sum(map(_private_bytes, tasks)))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield sums
    finally:
        is_over.set()
        thread.join()


def _children(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children") as file:
                found += map(int, file.read().split())
    return found


def _private_bytes(pid: int) -> int:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/statm") as file:
        _, resident, shared, *_ = map(int, file.read().split())
        return (resident - shared) * _PAGE_BYTES
    return 0


if __name__ == "__main__":
    auto_memory()
