"""Parsl's apps on MATRIX, on Parsl's high-throughput executor (HTEX), and on its threads."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness import RUNS, real_cores, report, up, wait_until
from bench.peers import run_isolated, timed

APPS = 10_000
PREFETCH = (0, 32, 1024)
"""HTEX runs with each `prefetch_capacity`, and is compared at its best."""


def parsl_apps(apps: int = APPS, runs: int = RUNS) -> None:
    """No-op Python apps, with a warm worker for each core and no logging."""
    run_isolated(__name__, apps, runs)


class Pace(NamedTuple):
    apps_per_s: float
    client_cpu_us: float


def _nothing(number: int) -> None:
    pass


@contextmanager
def _kernel(executor: Any) -> Iterator[Any]:
    import parsl
    from parsl.logconfigs.noop import NoopLogging

    # With initialize_logging=False, HTEX's other processes would still write their logs.
    with tempfile.TemporaryDirectory() as scratch:
        config = parsl.Config(
            [executor], run_dir=scratch, strategy="none", initialize_logging=NoopLogging()
        )
        with parsl.load(config):
            yield parsl.python_app(_nothing)


@contextmanager
def _on_matrix() -> Iterator[Any]:
    from matrix.integrations.parsl import MatrixExecutor

    with (
        up(1, real_cores()) as cluster,
        _kernel(MatrixExecutor(dir=cluster.cwd / ".matrix")) as app,
    ):
        yield app


@contextmanager
def _on_htex(prefetch: int) -> Iterator[Any]:
    from parsl import HighThroughputExecutor
    from parsl.providers import LocalProvider

    htex = HighThroughputExecutor(
        address="127.0.0.1",
        max_workers_per_node=real_cores(),
        cores_per_worker=0.01,
        prefetch_capacity=prefetch,
        encrypted=False,
        provider=LocalProvider(init_blocks=1, max_blocks=1),
    )
    with _kernel(htex) as app:
        wait_until(htex.connected_managers, every_s=0.1)
        yield app


def _on_threads() -> AbstractContextManager[Any]:
    from parsl import ThreadPoolExecutor

    return _kernel(ThreadPoolExecutor(max_threads=real_cores()))


def _pace(setting: AbstractContextManager[Any], apps: int) -> Pace:
    """Only one executor is up at a time, so none pays for another's polling."""
    with setting as app:

        def run(count: int) -> None:
            for future in [app(number) for number in range(count)]:
                future.result()

        # HTEX reports its workers before they have imported Parsl.
        warm_at = time.monotonic() + 2
        while time.monotonic() < warm_at:
            run(200)
        began = time.process_time()
        seconds = timed(lambda: run(apps))
        return Pace(apps / seconds, 1e6 * (time.process_time() - began) / apps)


def _compare(apps: int, runs: int) -> None:
    # HTEX starts its processes by the names of their scripts.
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    htexes = {f"HTEX with prefetch {prefetch}": prefetch for prefetch in PREFETCH}
    paces: dict[str, list[Pace]] = {name: [] for name in ("MATRIX", *htexes, "threads")}
    for _ in range(runs):
        paces["MATRIX"].append(_pace(_on_matrix(), apps))
        for name, prefetch in htexes.items():
            paces[name].append(_pace(_on_htex(prefetch), apps))
        paces["threads"].append(_pace(_on_threads(), apps))
    rates = {name: [pace.apps_per_s for pace in each] for name, each in paces.items()}
    for name, each in paces.items():
        report(f"{name}, apps/s", rates[name], 0)
        report(f"{name}, client CPU per app, microseconds", [one.client_cpu_us for one in each], 0)
    for peer in max(htexes, key=lambda name: statistics.median(rates[name])), "threads":
        ratios = [ours / theirs for ours, theirs in zip(rates["MATRIX"], rates[peer], strict=True)]
        report(f"ratio to {peer}", ratios)


if __name__ == "__main__":
    _compare(*map(int, sys.argv[1:]))
