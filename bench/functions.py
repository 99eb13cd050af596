"""Python functions, beside the standard library's process pool."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager

import matrix
from bench.harness import RUNS, report, up
from bench.peers import measure

CALLS = 50_000
POOL_CALLS = 10_000
LEAVES = 4096
ITEMS = 1_000_000


def nothing(*_: object) -> None:
    pass


def functions() -> None:
    """No-op calls on 2 nodes of 1 core, against ProcessPoolExecutor(2)."""
    runs = []
    with _pools() as (theirs, ours):
        for _ in range(RUNS):
            began = time.process_time()
            rate = submit_rate(ours, CALLS)
            cpu_us = 1e6 * (time.process_time() - began) / CALLS
            rates = submit_rate(theirs, POOL_CALLS), rate, _tree_rate(ours), map_rate(ours)
            trips = round_trip_ms(theirs), round_trip_ms(ours), _status_ms(ours)
            runs.append((*rates, cpu_us, *trips))
    pool, submit, tree, mapped, cpu, pool_ms, our_ms, status_ms = zip(*runs, strict=True)
    report("pool, calls/s", pool, 0)
    report("submit, calls/s", submit, 0)
    report("ratio", _ratios(submit, pool))
    report("client CPU per submit, microseconds", cpu, 0)
    report("a tree, calls/s", tree, 0)
    report("ratio to independent calls", _ratios(tree, submit))
    report("map, items/s", mapped, 0)
    report("ratio to the pool's calls", _ratios(mapped, pool), 0)
    report("pool, round trip, ms", pool_ms)
    report("one call, round trip, ms", our_ms)
    report("ratio", _ratios(our_ms, pool_ms))
    report("an empty request to a daemon, over the pool's round trip", _ratios(status_ms, pool_ms))
    for peer in ("Parsl", "Dask"):
        report(f"{peer}, calls/s", [2000 / measure(peer, "noop", 2, 1, 2000) for _ in range(3)], 0)


def spread() -> None:
    """map over 100,000 items of no time with 20 of 0.2 s side by side, on 2 nodes of 1 core."""
    items = [0.0] * 50_000 + [0.2] * 20 + [0.0] * 50_000
    seconds = []
    with _pools() as (_, ours):
        for _ in range(RUNS):
            began = time.perf_counter()
            list(ours.map(pause, items))
            seconds.append(time.perf_counter() - began)
    report("seconds (2.0 if perfectly even, 4.0 on one worker)", seconds)


def pause(seconds: float) -> None:
    if seconds:
        time.sleep(seconds)


@contextmanager
def _pools() -> Iterator[tuple[Executor, Executor]]:
    with ProcessPoolExecutor(2) as theirs:
        submit_rate(theirs, 1000)  # It forks now, before this process has our threads.
        with up(2, 1) as cluster, matrix.Executor(cluster.cwd / ".matrix") as ours:
            submit_rate(ours, 1000)
            yield theirs, ours


def submit_rate(pool: Executor, calls: int) -> float:
    began = time.perf_counter()
    for future in [pool.submit(nothing, number) for number in range(calls)]:
        future.result()
    return calls / (time.perf_counter() - began)


def _tree_rate(pool: Executor) -> float:
    began = time.perf_counter()
    level = [pool.submit(nothing, number) for number in range(LEAVES)]
    while len(level) > 1:
        level = [pool.submit(nothing, *level[at : at + 2]) for at in range(0, len(level), 2)]
    level[0].result()
    return (2 * LEAVES - 1) / (time.perf_counter() - began)


def map_rate(pool: Executor) -> float:
    began = time.perf_counter()
    return len(list(pool.map(nothing, range(ITEMS)))) / (time.perf_counter() - began)


def round_trip_ms(pool: Executor) -> float:
    return _idle_ms(lambda: pool.submit(nothing, 0).result())


def _status_ms(pool: matrix.Executor) -> float:
    """The part of a call's way that leads to no task: through ZeroMQ to a daemon, and back."""
    # Only here, as `release` runs the rest of this module with the first release, which lacks it.
    from matrix.model.node_requests import GetStatus

    session = pool._job.session
    node = session.view.members[0].name
    return _idle_ms(lambda: session.send(node, GetStatus()).result())


def _idle_ms(trip: Callable[[], object]) -> float:
    """Each trip finds the pool idle."""
    trips = []
    for _ in range(100):
        time.sleep(0.005)
        began = time.perf_counter()
        trip()
        trips.append(time.perf_counter() - began)
    return 1000 * statistics.median(trips)


def _ratios(ours: tuple[float, ...], theirs: tuple[float, ...]) -> list[float]:
    return [one / other for one, other in zip(ours, theirs, strict=True)]
