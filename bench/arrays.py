"""Large values, beside Dask's `distributed` and joblib's loky. Each side has two workers.

A comparison with `distributed` runs in a process that has only loopback: see `bench.peers`.
"""

import functools
import gc
import logging
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

import matrix
from bench.harness import RUNS, report, up, wait_until
from bench.peers import run_isolated

if TYPE_CHECKING:
    from bench.workloads import Work

SHAPES = {"1 node": (1, 2), "2 nodes": (2, 1)}
"""Nodes, and the cores of each."""
SHUFFLES = ("tasks", "p2p", "disk")
_KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": 4 << 30, "MALLOC_MMAP_THRESHOLD_": 32 << 20}
"""For the workers of both sides. Otherwise they give freed memory back, and pay in page faults."""
DISTRIBUTED = {
    "distributed.nanny.pre-spawn-environ": _KEEP_FREED_MEMORY
    | {"OMP_NUM_THREADS": 1, "MKL_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1},
    # By default it holds back a graph's first tasks, to save memory.
    "distributed.scheduler.worker-saturation": math.inf,
    "distributed.worker.profile.enabled": False,
}

Timed = Callable[[], float]
"""Does the work once, checks it, and returns its seconds."""


def on_loopback(benchmark: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(benchmark)
    def isolated() -> None:
        run_isolated(__name__, benchmark.__name__)

    return isolated


class Sides:
    """A client of `distributed`, and an executor on each shape of cluster."""

    def __init__(self, client: Any, pools: dict[str, matrix.Executor], dirs: list[Path]) -> None:
        self.client = client
        self.pools = pools
        self._dirs = dirs

    def settle(self) -> None:
        """Neither side is charged for the other's cleaning up, or finds its own last results."""
        gc.collect()
        wait_until(lambda: not self.client.cluster.scheduler.tasks)
        wait_until(lambda: not any(any(one.glob("values/*/*")) for one in self._dirs))

    def compare(self, theirs: dict[str, Timed], ours: dict[str, Timed], runs: int = RUNS) -> None:
        compare(theirs, ours, runs, self.settle)


def compare(
    theirs: dict[str, Timed], ours: dict[str, Timed], runs: int, settle: Callable[[], object]
) -> None:
    """Each ratio is to the peer's fastest way, in the same round. The first round warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in theirs | ours}
    for _ in range(1 + runs):
        for name, run in (theirs | ours).items():
            settle()
            seconds[name].append(run())
    for name, values in seconds.items():
        del values[0]
        report(f"{name}, s", values, 3)
    best = min(theirs, key=lambda name: statistics.median(seconds[name]))
    for name in ours:
        ratios = [a / b for a, b in zip(seconds[name], seconds[best], strict=True)]
        report(f"{name} over {best}", ratios)


@contextmanager
def _sides() -> Iterator[Sides]:
    import dask
    from distributed import Client

    with ExitStack() as stack:
        # Ours first: `distributed` puts its other variables in this process's environment.
        dirs = [stack.enter_context(up(*shape)).cwd / ".matrix" for shape in SHAPES.values()]
        os.environ.update({name: str(size) for name, size in _KEEP_FREED_MEMORY.items()})
        pools = [stack.enter_context(matrix.Executor(one)) for one in dirs]
        stack.enter_context(dask.config.set(DISTRIBUTED))
        client = Client(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=0,
            dashboard_address=None,
            local_directory=stack.enter_context(tempfile.TemporaryDirectory()),
            set_as_default=False,
            silence_logs=logging.ERROR,
        )
        stack.callback(client.close)
        yield Sides(client, dict(zip(SHAPES, pools, strict=True)), dirs)


def _checked(is_right: Callable[[Any], bool], run: Callable[[], object]) -> float:
    began = time.perf_counter()
    result = run()
    seconds = time.perf_counter() - began
    if not is_right(result):
        raise AssertionError(f"a wrong result: {result}")
    return seconds


def _submitted(work: "Work", submit: Callable[..., Any]) -> Timed:
    return partial(_checked, work.is_right, lambda: work.build(submit).result())


def _computed(work: "Work", get: Callable[..., Any], *options: object) -> Timed:
    """The time includes Dask's optimizing of the graph, and not the building of it."""
    return lambda: _checked(work.is_right, partial(work.build(*options).compute, scheduler=get))


def _through_get(sides: Sides, work: "Work") -> dict[str, Timed]:
    return {f"get, {shape}": _computed(work, pool.get) for shape, pool in sides.pools.items()}


def _both_ways(work: "Work") -> None:
    with _sides() as sides:
        theirs = {
            "distributed's submit": _submitted(work, partial(sides.client.submit, pure=False)),
            "distributed's get": _computed(work, sides.client.get),
        }
        ours = {f"submit, {to}": _submitted(work, pool.submit) for to, pool in sides.pools.items()}
        sides.compare(theirs, ours | _through_get(sides, work))


@on_loopback
def array_chain() -> None:
    """20 steps of `a + 1` on an array of 25 MB."""
    from bench.workloads import chain

    _both_ways(chain())


@on_loopback
def array_tree() -> None:
    """32 arrays of 25 MB, added in pairs."""
    from bench.workloads import tree

    _both_ways(tree())


@on_loopback
def call_chain() -> None:
    """300 calls that each add 1 to the result of the one before."""
    from bench.workloads import links

    _both_ways(links())


@on_loopback
def dask_array() -> None:
    """(x + x.T - x.mean(axis=0)).std() on 288 MB, in 36 blocks."""
    from bench.workloads import expression

    with _sides() as sides:
        work = expression()
        sides.compare({"distributed": _computed(work, sides.client.get)}, _through_get(sides, work))


@on_loopback
def dask_shuffle() -> None:
    """A shuffle of a dataframe of 200 MB, in 16 partitions."""
    from bench.workloads import shuffle

    with _sides() as sides:
        work, get = shuffle(), sides.client.get
        theirs = {f"distributed, {way}": _computed(work, get, way) for way in SHUFFLES}
        sides.compare(theirs, _through_get(sides, work), runs=3)


@on_loopback
def dask_tiny() -> None:
    """A graph of 10,000 delayed calls that add 1, and their sum."""
    from bench.workloads import tiny

    with _sides() as sides:
        work = tiny()
        theirs = {"distributed": _computed(work, sides.client.get)}
        sides.compare(theirs, _through_get(sides, work), runs=3)


@on_loopback
def unasked() -> None:
    """The client's memory while it keeps the futures of 25 MB results, and asks for none."""
    import distributed

    from bench.workloads import ARRAY_BYTES, filled

    def growth_mb(submit: Callable[..., Any], wait_for: Callable[..., Any], count: int) -> float:
        sides.settle()
        before = psutil.Process().memory_info().rss
        futures = [submit(filled, ARRAY_BYTES // 8, number) for number in range(count)]
        wait_for(futures)
        grown = psutil.Process().memory_info().rss - before
        assert futures[-1].result()[-1] == count - 1
        return grown / 1e6

    with _sides() as sides, sides.client.as_current():
        ways = {f"MATRIX, {shape}": (pool.submit, wait) for shape, pool in sides.pools.items()}
        ways["distributed"] = partial(sides.client.submit, pure=False), distributed.wait
        for name, way in ways.items():
            growth_mb(*way, 2)
            for count in (8, 80):
                report(f"{name}, {count} results, growth in MB", [growth_mb(*way, count)], 1)


def grid_search() -> None:
    """scikit-learn's GridSearchCV of Ridge on 100 MB: 8 settings and 3 folds, through joblib."""
    import joblib
    import numpy as np
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV

    rng = np.random.default_rng(1)
    x = rng.standard_normal((125_000, 100))
    y = x @ rng.standard_normal(100) + rng.standard_normal(len(x))

    def scores(backend: object) -> Any:
        search = GridSearchCV(Ridge(), {"alpha": np.logspace(-1, 6, 8)}, cv=3, refit=False)
        with joblib.parallel_config(backend=backend, n_jobs=2):
            return search.fit(x, y).cv_results_["mean_test_score"]

    def timed(backend: object) -> Timed:
        return partial(_checked, partial(np.allclose, expected), partial(scores, backend))

    expected = scores("sequential")
    with ExitStack() as stack:
        ours = {}
        for name, shape in SHAPES.items():
            cluster = stack.enter_context(up(*shape))
            pool = stack.enter_context(matrix.Executor(cluster.cwd / ".matrix"))
            ours[f"MATRIX, {name}"] = timed(pool.joblib_backend())
        compare({"loky": timed("loky")}, ours, RUNS, gc.collect)


if __name__ == "__main__":
    globals()[sys.argv[1]].__wrapped__()
