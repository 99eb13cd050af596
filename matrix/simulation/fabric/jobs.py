"""Random jobs of every shape."""

from dataclasses import dataclass, field
from random import Random
from typing import get_args

from msgspec.structs import replace

from matrix.model.command import Command
from matrix.model.estimate import Estimate
from matrix.model.job import Chunk, Distribution, JobSpec, Parent
from matrix.model.records import Job
from matrix.model.resources import Demand
from matrix.simulation.fabric.checker import TaskId
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.gpus import RandomGpus


@dataclass
class RandomJob:
    record: Job
    chunks: list[Chunk]
    specs: dict[int, JobSpec]
    seconds: float
    parents: dict[int, list[TaskId]] = field(default_factory=dict, repr=False)
    """By index: every task that must have succeeded before it starts."""
    broken: str | None = None
    """A node on which all of its tasks fail."""
    is_acknowledged: bool = False
    is_controlled: bool = False
    """A user has cancelled or retried some of it."""

    @property
    def id(self) -> int:
        return self.record.id

    @property
    def spec(self) -> JobSpec:
        return self.record.spec

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.chunks))

    def places(self) -> dict[int, tuple[int, int]]:
        """Each index's chunk and offset."""
        return {
            index: (number, offset)
            for number, chunk in enumerate(self.chunks)
            for offset, index in enumerate(chunk.all_indexes())
        }


def draw_job(
    cluster: SimulatedCluster, cores: int, gpus: RandomGpus, job: int, earlier: list[RandomJob]
) -> RandomJob:
    """`cores` is what every node has at least."""
    random, nodes = cluster.world.random, len(cluster.view.members)
    earlier = [plan for plan in earlier if plan.record.open_in_epoch is None]
    before = random.choice(earlier) if earlier and random.random() < 0.2 else None
    relation = random.choice(("after", "after-any", "after-each")) if before else None
    spec = JobSpec(
        command=Command((b"task",)),
        directory=b"/",
        demand=_demand(random, cores, nodes),
        retries=random.choice((0, 1)),
        priority=random.choice((0, 0, 1)),
        timeout_s=random.choice((None, 30.0)),
        max_running=random.choice((None, None, None, 2, 3)),
        max_fails=random.choice((None, None, None, None, 2)),
        entry=random.choice((None, "n0")),
        after=(before.id,) if before and relation == "after" else (),
        after_any=(before.id,) if before and relation == "after-any" else (),
    )
    specs = (
        {1: replace(spec, demand=_demand(random, cores, nodes))} if random.random() < 0.2 else {}
    )
    spec, specs = gpus.for_spec(spec), {key: gpus.for_spec(one) for key, one in specs.items()}
    seconds = random.choice((0.005, 0.005, 0.5, 0.5, 1.5, 1.5, 4.0, 9.0))
    most = 2 if spec.demand.ranks or specs or seconds > 2 else 8
    # A health check takes a streak of failures, and then two samples from one queue.
    broken = "n0" if seconds < 0.1 and most > 2 and random.random() < 0.2 else None
    spec = replace(spec, entry=broken or spec.entry)
    is_open = before is None and random.random() < 0.2
    chunks, first = [], 1
    for _ in range(random.randint(1, 2 if seconds > 2 else 3)):
        is_lone = is_open and random.random() < 0.5
        size = 200 if broken and first == 1 else 1 if is_lone else random.randint(1, most)
        spec_id, estimates = random.choice((0, *specs)), _estimates(random, size, seconds)
        chunks.append(Chunk([(first, first + size, 1)], spec_id=spec_id, estimates=estimates))
        first += size
    is_graph = seconds < 2 and not broken and random.random() < 0.3
    if not is_open and random.random() < 0.3:
        spec = _put_in_order(random, spec, chunks, may_use_lanes=not (specs or spec.demand.ranks))
    record = Job(
        id=job,
        spec=spec,
        chunks=0 if is_open else len(chunks),
        submitted=cluster.world.now,
        has_parents=is_graph or relation == "after-each",
        open_in_epoch=cluster.epoch if is_open else None,
    )
    plan = RandomJob(record, chunks, specs, seconds, broken=broken)
    _draw_edges(random, plan, is_graph=is_graph, before=before if relation != "after-any" else None)
    return plan


def _put_in_order(
    random: Random, spec: JobSpec, chunks: list[Chunk], *, may_use_lanes: bool
) -> JobSpec:
    total = sum(map(len, chunks))
    start_orders = random.sample(range(1, total + 1), total)
    for number, chunk in enumerate(chunks):
        chunks[number] = replace(
            chunk, start_orders=[start_orders.pop() for _ in range(len(chunk))]
        )
    distribution = random.choice(get_args(Distribution)) if may_use_lanes else "steal"
    return replace(spec, order="random", distribution=distribution, batch=random.randint(1, 3))


def _estimates(random: Random, tasks: int, seconds: float) -> list[Estimate] | None:
    """None, one for all or one each; and often wrong."""
    count = random.choice((0, 0, 1, tasks))
    return [
        Estimate(random.randint(1, 4), seconds, seconds * random.uniform(0.5, 4))
        for _ in range(count)
    ] or None


def _demand(random: Random, cores: int, nodes: int) -> Demand:
    return random.choice(
        [
            Demand(),
            Demand(),
            Demand(cpus=random.randint(1, cores)),
            Demand(max_cpus=4),
            Demand(ranks=random.randint(1, 2 * cores)),
            Demand(ranks=random.randint(cores, cores * nodes)),
            Demand(ranks=2, whole_nodes=2),
        ]
    )


def _draw_edges(
    random: Random, plan: RandomJob, *, is_graph: bool, before: RandomJob | None
) -> None:
    places, theirs = plan.places(), before.places() if before else {}
    order = random.sample(list(places), len(places))
    for count, index in enumerate(order):
        own = random.sample(order[:count], min(count, random.randint(0, 2))) if is_graph else []
        edges = [Parent(*places[parent]) for parent in own]
        plan.parents[index] = [(plan.id, parent) for parent in own]
        if before and plan.spec.after:
            plan.parents[index] += ((before.id, parent) for parent in theirs)
        elif before and index in theirs:
            edges.append(Parent(*theirs[index], job=before.id))
            plan.parents[index].append((before.id, index))
        if edges:
            chunk, offset = places[index]
            plan.chunks[chunk].parents[offset] = edges
