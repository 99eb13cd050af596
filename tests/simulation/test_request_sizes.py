"""How many nodes a policy gets in a whole campaign, for tasks that take as long as predicted."""

from random import Random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from matrix.client.history.samples import KindHistory
from matrix.client.submit.start_order import OrderingOptions, StartOrderPlanner
from matrix.home.allocations.demand import WORTHWHILE_S
from matrix.model.estimate import Estimate
from matrix.model.job import Chunk
from matrix.model.pattern import Pattern, Placeholder
from matrix.model.policies import Policy
from matrix.model.resources import CORES, GPUS, MEMORY, Amount, Demand
from matrix.planning.prediction import Sample
from matrix.quote.quoter import Quoter
from matrix.quote.run_times import look_up
from matrix.quote.tasks import ListedTasks
from matrix.simulation.fabric.allocations.batch_system import Pool
from matrix.simulation.fabric.allocations.campaign import Campaign
from matrix.simulation.fabric.allocations.jobs import PlannedJob, node_with, spec_with
from matrix.simulation.fabric.allocations.site import Supplier
from matrix.simulation.fabric.world import Costs, World

GIB = 1 << 30
MAX_NODES = 12
NODE = replace(node_with(4, gpus=2), capacity=Amount({CORES: 4, GPUS: 2, MEMORY: 8 * GIB}))
RIGID, MOLDABLE, AUTO = Demand(), Demand(max_cpus=4), Demand(is_memory_auto=True)
ONE_GPU = Demand(per_node=Amount({GPUS: 1}))
pytestmark = pytest.mark.slow


def tasks(count, seconds, cpus=1, gib=None):
    return [Estimate(cpus, seconds, 1.1 * seconds, gib and gib * GIB)] * count


def skewed(count, seed):
    random = Random(seed)
    return [one for _ in range(count) for one in tasks(1, random.lognormvariate(3.5, 1.2))]


def campaign_of(estimates, demand, order):
    """Returns the most nodes that ran at once, and the job's time from its submission."""
    campaign = Campaign(World(1, Costs()), lambda: 5, lease_s=60, setup_s=1, is_thorough=False)
    policy = Policy(
        name="p",
        token="t",
        system="slurm",
        time_s=14_400,
        max_nodes=MAX_NODES,
        declared=NODE.capacity,
    )
    campaign.add(supplier := Supplier(policy, Pool(NODE, 20)))
    spec = replace(spec_with(demand), order=order)
    campaign.submit(job := PlannedJob(spec, len(estimates), 10_000, estimates=estimates))
    began = campaign.world.now
    campaign.finish()
    runs = supplier.runs
    nodes = max(sum(other.began <= run.began < other.ending_at for other in runs) for run in runs)
    return nodes, campaign.tasks.ended_at[job.id] - began


@pytest.mark.parametrize(
    ("estimates", "demand", "order", "nodes", "within_s"),
    [
        pytest.param(tasks(1, 1800) + tasks(180, 60), RIGID, "longest", 2, 1850, id="long first"),
        pytest.param(tasks(180, 60) + tasks(1, 1800), RIGID, "given", 5, 2400, id="long last"),
        pytest.param(skewed(200, 1), RIGID, "longest", 6, 660, id="skewed"),
        pytest.param(tasks(10, 290, cpus=4), MOLDABLE, "given", 5, 660, id="wide"),
        pytest.param(tasks(10, 290, gib=7), AUTO, "given", 5, 660, id="much memory"),
        pytest.param(tasks(10, 290, gib=99), AUTO, "given", 5, 660, id="more than a node has"),
        pytest.param(tasks(10, 290, gib=7), RIGID, "given", 2, 660, id="memory not reserved"),
        pytest.param(tasks(1, 5) + tasks(12, 290), ONE_GPU, "given", 3, 660, id="GPUs"),
    ],
)
def test_a_policy_gets_the_nodes_that_the_whole_work_needs(
    estimates, demand, order, nodes, within_s
):
    got, makespan_s = campaign_of(estimates, demand, order)
    assert got == nodes
    assert WORTHWHILE_S * 0.9 < makespan_s < within_s


def history_of(sizes, gib):
    """A task takes as many seconds as its size, give or take a few percent."""
    random = Random(2)
    samples = [
        Sample(size * random.uniform(0.97, 1.03), {"size": size}, memory_bytes=int(gib * GIB))
        for size in sizes
    ]
    return SimpleNamespace(
        recall=lambda kind: KindHistory(list(samples), [1], counts=[len(samples)])
    )


SIZES = [one.seconds for one in skewed(200, 3)]


@pytest.mark.parametrize(
    ("sizes", "demand", "gib", "has_feature"),
    [
        pytest.param(SIZES, RIGID, 0.1, True, id="skewed"),
        pytest.param(SIZES, RIGID, 0.1, False, id="skewed, with nothing to tell tasks apart"),
        pytest.param([1500, *SIZES], RIGID, 0.1, True, id="one long task"),
        pytest.param([1500, *SIZES], MOLDABLE, 0.1, True, id="moldable"),
        pytest.param(SIZES[:100], AUTO, 3, True, id="memory"),
        pytest.param(SIZES[:100], ONE_GPU, 0.1, True, id="GPUs"),
    ],
)
def test_a_policy_gets_as_many_nodes_as_a_quote_needs(sizes, demand, gib, has_feature):
    """It aims at ten minutes, or at what the job takes on many more nodes.

    A quote also has the ragged end of the schedule, which a policy leaves out.
    """
    features = {"size": Pattern((Placeholder(1),))} if has_feature else {}
    ordering, history = (
        OrderingOptions([spec_with(demand)], "longest", features),
        history_of(sizes, gib),
    )
    listed = ListedTasks([Chunk([(1, len(sizes) + 1, 1)], [[b"%f" % size] for size in sizes])])
    planner = StartOrderPlanner(ordering, history, [NODE.capacity] * MAX_NODES, print)
    [chunk] = planner.arrange(iter(listed.chunks))
    got, _ = campaign_of(chunk.estimates, demand, "longest")

    known = look_up(ordering, listed, history)
    quote = Quoter(ordering, listed, known, history, NODE.capacity, len(sizes)).quote
    aim_s = max(WORTHWHILE_S, quote(MAX_NODES).makespan_s)
    assert aim_s < quote(got - 1).makespan_s
    assert quote(got).makespan_s < 1.5 * aim_s
