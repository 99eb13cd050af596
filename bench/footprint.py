"""The space that value files take, against the values that a graph needs.

A value is *alive* from the start of the call that makes it to the end of the last call that takes
it. Those times, and the size of each value's pickle, are noted by the calls themselves.
"""

import contextlib
import itertools
import pickle
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import matrix
from bench.arrays import SHAPES
from bench.harness import Cluster, up, wait_until

SAMPLE_S = 0.005


def noted(log: str, number: int, function: Callable[..., object], *args: object) -> object:
    began = time.monotonic()
    value = function(*args)
    ended = time.monotonic()
    buffers: list[pickle.PickleBuffer] = []
    size = len(pickle.dumps(value, 5, buffer_callback=buffers.append))
    with open(log, "a") as file:
        file.write(f"{number} {began} {ended} {size + sum(one.raw().nbytes for one in buffers)}\n")
    return value


def _evaluated(task: Any, keys: list[Hashable], *values: object) -> object:
    return task(dict(zip(keys, values, strict=True)))


class Trace:
    """Runs one graph, with every call noted."""

    def __init__(self, pool: matrix.Executor, log: Path) -> None:
        self._pool = pool
        self._log = log
        self._parents: list[list[int]] = []
        self._numbers: dict[int, int] = {}
        """By the identity of a future, which must not be kept here."""
        log.write_text("")

    def submit(self, function: Callable[..., object], *args: object) -> Any:
        number = len(self._parents)
        self._parents.append([self._numbers[id(one)] for one in args if isinstance(one, Future)])
        future = self._pool.submit(noted, str(self._log), number, function, *args)
        self._numbers[id(future)] = number
        return future

    def get(self, graph: Any, keys: Any, **_: object) -> Any:
        from dask._task_spec import Alias, Task, TaskRef, convert_legacy_graph

        from matrix.futures.graphs.chains import fuse_chains
        from matrix.futures.graphs.shuffles import without_partd

        nodes = without_partd(convert_legacy_graph(graph.__dask_graph__()))
        fuse_chains(nodes, keys)  # Or values that never leave a worker would count as alive.
        tasks = [key for key, node in nodes.items() if isinstance(node, Task)]
        numbers = {key: number for number, key in enumerate(tasks)}

        def source(key: Hashable) -> Hashable:
            return source(nodes[key].target) if isinstance(nodes[key], Alias) else key

        for key, number in numbers.items():
            parents = list(nodes[key].dependencies)
            self._parents.append([numbers[one] for one in map(source, parents) if one in numbers])
            call = partial(_evaluated, nodes[key], parents)
            nodes[key] = Task(key, noted, str(self._log), number, call, *map(TaskRef, parents))
        return self._pool.get(nodes, keys)

    def most_alive(self) -> int:
        notes = {int(at): rest for at, *rest in map(str.split, self._log.read_text().splitlines())}
        until = {number: float(ended) for number, (_, ended, _) in notes.items()}
        for number, (_, ended, _) in notes.items():
            for parent in self._parents[number]:
                until[parent] = max(until[parent], float(ended))
        changes = [(float(began), int(size)) for began, _, size in notes.values()]
        changes += [(until[number], -int(size)) for number, (_, _, size) in notes.items()]
        return max(itertools.accumulate(change for _, change in sorted(changes)))


def _used_bytes(folder: Path, workers: list[int]) -> int:
    """A file that is deleted keeps its space for as long as it is mapped."""
    sizes = {}
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            sizes[str(path)] = 512 * path.stat().st_blocks
    for pid in workers:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps") as maps:
            for line in maps:
                if line.endswith(" (deleted)\n") and str(folder) in line:
                    span, *_, path, _ = line.split()
                    start, stop = (int(address, 16) for address in span.split("-"))
                    sizes[path] = max(sizes.get(path, 0), stop - start)
    return sum(sizes.values())


@contextlib.contextmanager
def _sampled(folder: Path, daemons: list[psutil.Process]) -> Iterator[list[int]]:
    samples, is_over = [0], threading.Event()

    def sample() -> None:
        workers: list[int] = []
        while not is_over.wait(SAMPLE_S):
            if len(samples) % 20 == 1:
                workers = [child.pid for one in daemons for child in one.children(recursive=True)]
            samples.append(_used_bytes(folder, workers))

    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(sample)
        try:
            yield samples
        finally:
            is_over.set()
        sampling.result()


def _measure(cluster: Cluster, pool: matrix.Executor, what: str, work: Any, by_get: bool) -> None:
    folder = cluster.cwd.resolve() / ".matrix" / "values" / str(pool.job)
    trace = Trace(pool, cluster.cwd / "calls")
    with _sampled(folder, cluster.daemons()) as samples:
        if by_get:
            result = work.build().compute(scheduler=trace.get)
        else:
            result = work.build(trace.submit).result()
        assert work.is_right(result), result
        wait_until(lambda: not any(folder.glob("*")))
    used, alive = max(samples) / 1e6, trace.most_alive() / 1e6
    print(
        f"  {what}: {used:,.0f} MB on disk, {alive:,.0f} MB alive, {used / alive:.2f}", flush=True
    )


def _footprints(scale: int, shapes: list[str]) -> None:
    from bench.workloads import chain, expression, shuffle, tree

    works = [(make, make(scale)) for make in (chain, tree, expression, shuffle)]
    for shape in shapes:
        with up(*SHAPES[shape]) as cluster, matrix.Executor(cluster.cwd / ".matrix") as pool:
            for make, work in works:
                by_get = make not in (chain, tree)
                _measure(cluster, pool, f"{make.__name__}, {shape}", work, by_get)


def disk() -> None:
    """The peak of the value files, over the peak of the values that are alive."""
    _footprints(1, list(SHAPES))


def disk_tenfold() -> None:
    """The same with values ten times as large, on 2 nodes."""
    _footprints(10, ["2 nodes"])
