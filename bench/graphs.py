"""Graphs of /bin/true on 3 nodes: the time per task as they grow, and when a node dies."""

import random
import shutil
import time
from collections.abc import Callable, Sequence

from bench.harness import Cluster, report, up
from matrix.client import access
from matrix.client.query.follow import follow
from matrix.client.submit.submission import submit
from matrix.cluster.directory import Directory
from matrix.formats.graphs import GraphTask, chunk_graph
from matrix.model.command import Command
from matrix.model.job import JobSpec

LAYERS = 100
PARENTS = 3

Graph = list[Sequence[int]]
"""Each task's parents."""


def layered(scale: float = 1.0) -> None:
    """100,000 tasks in 100 layers, each after 3 random tasks of the layer before."""
    _compare(_layered, round(100_000 * scale))


def chain(scale: float = 1.0) -> None:
    """A chain 10,000 deep."""
    _compare(lambda tasks: [(), *((at,) for at in range(tasks - 1))], round(10_000 * scale))


def fan_in(scale: float = 1.0) -> None:
    """One task after 10,000."""
    _compare(lambda tasks: [*[()] * tasks, range(tasks)], round(10_000 * scale))


def _layered(tasks: int) -> Graph:
    width = max(PARENTS, tasks // LAYERS)
    draw = random.Random(0)
    starts = (at - at % width for at in range(width, tasks))
    return [*[()] * width, *(draw.sample(range(start - width, start), PARENTS) for start in starts)]


def _compare(make: Callable[[int], Graph], tasks: int) -> None:
    """One run of each, for they are long."""
    with up(3, 2) as cluster:
        for size, has_death in ((tasks // 4, False), (tasks, False), (tasks, True)):
            seconds = _run(cluster, make(size), has_death=has_death)
            what = f"{size:,} tasks{', a node killed midway' * has_death}"
            report(f"{what}, in {seconds:.1f} s; ms per task", [1000 * seconds / size])


def _run(cluster: Cluster, graph: Graph, *, has_death: bool) -> float:
    """From the submission until every result is recorded."""
    spec = JobSpec(command=Command((b"/bin/true",)), directory=b"/")
    victim, its_store = cluster.daemons()[-1], cluster.json("nodes")[-1]["state_dir"]
    with access.require(Directory(cluster.cwd / ".matrix")) as session:
        began = time.perf_counter()
        reader = submit(session, spec, chunk_graph([GraphTask(each, []) for each in graph]))
        for summary, _ in follow(session, reader, "nothing"):
            if has_death and summary.total <= 2 * summary.done and not summary.is_finished:
                victim.kill()
                shutil.rmtree(its_store)
                has_death = False
        seconds = time.perf_counter() - began
    if summary.succeeded < len(graph):
        raise RuntimeError(f"the graph ended as {summary}")
    if has_death:
        raise RuntimeError("the graph ended before the node could be killed")
    return seconds
