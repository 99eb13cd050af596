"""novht's two engines under the same work."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar
from unittest import mock

import matrix
from bench.functions import CALLS, map_rate, round_trip_ms, submit_rate
from bench.harness import Cluster, cpu_s, report, spawn_rate, up
from novht.engines import of_store

T = TypeVar("T")

ENGINES = ("LevelDB", "SQLite")
ROUNDS = 10
"""Even, as each engine goes first in half of them."""
SHORT_ROUNDS = 30
"""For work that takes under a second, and so varies more."""


def engines() -> None:
    """MATRIX's part of `spawn` and `functions`, on a cluster of each engine, taking turns."""
    if not find_spec("plyvel"):
        print("  skipped: plyvel is not installed")
        return
    with _clusters(2, 2) as clusters:
        _compare("spawn, tasks/s", 0, spawn_rate, clusters, clusters)
    with _clusters(2, 1) as clusters, ExitStack() as opened:
        pools = [opened.enter_context(matrix.Executor(one.cwd / ".matrix")) for one in clusters]
        for pool in pools:
            submit_rate(pool, 1000)
        _compare("submit, calls/s", 0, lambda pool: submit_rate(pool, CALLS), pools, clusters)
        _compare("map, items/s", 0, map_rate, pools, clusters, SHORT_ROUNDS)
        _compare("one call, round trip, ms", 2, round_trip_ms, pools, clusters, SHORT_ROUNDS)


def _compare(
    what: str,
    digits: int,
    measure: Callable[[T], float],
    subjects: Sequence[T],
    clusters: Sequence[Cluster],
    rounds: int = ROUNDS,
) -> None:
    """A ratio is of two figures from the same round."""
    daemons = [cluster.daemons() for cluster in clusters]
    figures: list[list[float]] = [[], []]
    cpu: list[list[float]] = [[], []]
    for number in range(rounds):
        for side in (1, 0) if number % 2 else (0, 1):
            before = cpu_s(daemons[side])
            figures[side].append(measure(subjects[side]))
            cpu[side].append(cpu_s(daemons[side]) - before)
    for name, values, seconds in zip(ENGINES, figures, cpu, strict=True):
        report(f"{what}, {name}", values, digits)
        report("  CPU seconds of its daemons", seconds)
    report(f"{what}, SQLite over LevelDB", [b / a for a, b in zip(*figures, strict=True)])


@contextmanager
def _clusters(nodes: int, cores: int) -> Iterator[list[Cluster]]:
    with tempfile.TemporaryDirectory() as hiding, ExitStack() as opened:
        clusters = [opened.enter_context(up(nodes, cores))]
        Path(hiding, "plyvel.py").write_text("raise ImportError")
        path = os.pathsep.join(filter(None, [hiding, os.environ.get("PYTHONPATH")]))
        with mock.patch.dict(os.environ, PYTHONPATH=path):
            clusters.append(opened.enter_context(up(nodes, cores)))
        for name, cluster in zip(ENGINES, clusters, strict=True):
            for node in cluster.json("nodes"):
                assert of_store(Path(node["state_dir"])).__name__ == name
        yield clusters
