"""Random policies, and random jobs for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal

from msgspec.structs import replace

from matrix.formats.chunking import chunk_indexes
from matrix.model.command import Command
from matrix.model.estimate import Estimate
from matrix.model.job import CHUNK_TASKS, Chunk, JobSpec
from matrix.model.policies import Policy, Prospect, default_margin_s
from matrix.model.records import Eligibility, Job
from matrix.model.resources import CORES, GPUS, Amount, Demand
from matrix.model.settings import NodeSettings
from matrix.planning.ordering import largest_first, start_orders_of
from matrix.simulation.fabric.allocations.batch_system import Pool
from matrix.simulation.fabric.allocations.site import Supplier
from matrix.simulation.fabric.client import Script, SimulatedClient


@dataclass
class PlannedJob:
    spec: JobSpec
    tasks: int
    seconds: float
    """No task takes longer."""
    estimate: Estimate | None = None
    flaw: Literal["too large", "endless"] | None = None
    eligibility: Eligibility = Eligibility(is_queued=True)  # noqa: RUF009 - it is immutable
    id: int = 0
    is_early: bool = False
    """It came before any policy that can run it, and so may have been given up."""
    estimates: Sequence[Estimate] = field(default=(), repr=False)
    """One for each task, in place of `estimate`. A task then takes just as long as its own says."""

    @property
    def chunks(self) -> list[Chunk]:
        found = chunk_indexes([range(1, self.tasks + 1)])
        if not self.estimates:
            estimates = [self.estimate] if self.estimate else None
            return [replace(chunk, estimates=estimates) for chunk in found]
        is_ordered = self.spec.order == "longest"
        orders = start_orders_of(largest_first([one.seconds or 0 for one in self.estimates]))
        parts = (slice(at, at + CHUNK_TASKS) for at in range(0, self.tasks, CHUNK_TASKS))
        return [
            replace(
                chunk,
                estimates=list(self.estimates[part]),
                start_orders=orders[part] if is_ordered else None,
            )
            for chunk, part in zip(found, parts, strict=True)
        ]

    def fits(self, supplier: Supplier) -> bool:
        policy = supplier.policy
        usable_s = policy.time_s - default_margin_s(policy.time_s)
        truth = Prospect("", (supplier.pool.node.capacity,), policy.nodes_each, usable_s)
        return truth.may_run(self.spec.demand, self.spec.timeout_s)

    def submit(self, client: SimulatedClient, planned: dict[int, "PlannedJob"]) -> Script[None]:
        self.id = yield from client.new_job()
        planned[self.id], chunks = self, self.chunks
        record = Job(
            id=self.id,
            spec=self.spec,
            chunks=len(chunks),
            submitted=0,
            eligibility=self.eligibility,
        )
        yield from client.submit(record, chunks)


def node_with(cores: int, gpus: int = 0) -> NodeSettings:
    return NodeSettings(
        capacity=Amount({CORES: cores, GPUS: gpus}),
        cpu_ids=tuple(range(cores)),
        gpu_ids=tuple(map(str, range(gpus))),
    )


def spec_with(demand: Demand = Demand()) -> JobSpec:  # noqa: B008 - it is immutable
    return JobSpec(command=Command((b"task",)), directory=b"/", demand=demand)


def draw_supplier(random: Random, name: str, *, gpus: int) -> Supplier:
    nodes_each = random.choice((1, 1, 1, 2, 2, 3))
    chains = random.randint(1, 4 if nodes_each == 1 else 2)
    node, time_s = node_with(random.randint(1, 3), gpus), random.choice((120.0, 240.0, 360.0))
    policy = Policy(
        name=name,
        token="t",
        system="slurm",
        time_s=time_s,
        max_nodes=chains * nodes_each + random.randrange(nodes_each),
        nodes_each=nodes_each,
        idle_s=random.choice((10.0, 30.0, 60.0)),
        budget_s=random.uniform(1, 8) * nodes_each * time_s if random.random() < 0.25 else None,
        declared=node.capacity if random.random() < 0.3 else Amount(),
        arguments=(b"--gpus-per-node=1",) if gpus else (),
    )
    machine = random.choice((nodes_each, policy.max_nodes, 20, 20))
    return Supplier(policy, Pool(node, machine))


def draw_job(random: Random, supplier: Supplier, earlier: Sequence[PlannedJob]) -> PlannedJob:
    """Unless it has a flaw, an allocation of this supplier can run any of its tasks."""
    policy, node = supplier.policy, supplier.pool.node.capacity
    usable_s = policy.time_s - default_margin_s(policy.time_s)
    demand = Demand(per_node=Amount({GPUS: 1})) if node[GPUS] else Demand()
    if (chance := random.random()) < 0.08:
        return PlannedJob(spec_with(replace(demand, cpus=64)), 2, 1.0, flaw="too large")
    if chance < 0.14:
        return PlannedJob(spec_with(demand), 1, 1e6, flaw="endless")
    if policy.nodes_each > 1 and random.random() < 0.4:
        demand = replace(demand, ranks=2, whole_nodes=2)
    elif random.random() < 0.2:
        demand = replace(demand, cpus=node[CORES])
    seconds = usable_s * random.choice((0.04, 0.1, 0.1, 0.3, 0.55))
    parents = [job.id for job in earlier if job.flaw is None and job.id]
    spec = replace(
        spec_with(demand),
        timeout_s=random.choice((None, None, 1.2 * seconds)),
        max_running=random.choice((None, None, None, None, 2)),
        priority=random.choice((0, 0, 1)),
        after=(random.choice(parents),) if parents and random.random() < 0.25 else (),
    )
    at_once = demand.at_once([node] * policy.nodes_each) * policy.chains
    at_once = min(at_once, spec.max_running or at_once)
    tasks = min(1 + int(random.uniform(0, 2) * at_once * usable_s / seconds), 150)
    estimate = random.choice((None, Estimate(demand.cpus, 0.75 * seconds, 1.1 * seconds)))
    return PlannedJob(spec, tasks, seconds, estimate)
