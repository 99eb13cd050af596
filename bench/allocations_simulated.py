"""A policy's allocations on a simulated batch system, in virtual time."""

import itertools
import math
from collections.abc import Sequence

from bench.harness import report
from matrix.model.policies import Policy
from matrix.simulation.fabric.allocations.batch_system import Allocation, Pool
from matrix.simulation.fabric.allocations.campaign import Campaign
from matrix.simulation.fabric.allocations.jobs import PlannedJob, node_with, spec_with
from matrix.simulation.fabric.allocations.site import Supplier
from matrix.simulation.fabric.fault_free import MEASURED
from matrix.simulation.fabric.world import World

HOUR_S = 3600.0
MAX_NODES, CORES = 50, 4
WAITS_S = (120.0, 2 * HOUR_S)
"""Each job's wait in the queue is drawn from between these, uniformly in its logarithm."""
WORK_H = 100
"""In node-hours."""
TASK_S = 80.0
"""Tasks take from half of this to all of it. They have no timeout, and no history."""
SETUP_S = 10.0
LEASE_S = 60.0
"""Pings would otherwise be nearly all of the events. A long lease only slows the policy down."""
PARTITIONS = 16
SEED = 1


def held() -> None:
    """the share of held core time that does work, with up to 50 simulated allocations of 1 h"""
    for what, wait_s, budget_h in (
        ("waits of 2 min to 2 h", WAITS_S, None),
        ("waits of 2 to 20 min, and a budget that runs out", (120.0, 1200.0), 60),
    ):
        print(f" {WORK_H} node-hours of tasks; {what}", flush=True)
        _measure(wait_s, budget_h)


def _measure(waits_s: tuple[float, float], budget_h: float | None) -> None:
    world = World(SEED, MEASURED)
    campaign = Campaign(
        world,
        lambda: math.exp(world.random.uniform(*map(math.log, waits_s))),
        lease_s=LEASE_S,
        setup_s=SETUP_S,
        partitions=PARTITIONS,
        is_thorough=False,
    )
    policy = Policy(
        name="cpu",
        token="t",
        system="slurm",
        time_s=HOUR_S,
        max_nodes=MAX_NODES,
        budget_s=budget_h and budget_h * HOUR_S,
    )
    campaign.add(supplier := Supplier(policy, Pool(node_with(CORES), 2 * MAX_NODES)))
    tasks = round(WORK_H * HOUR_S * CORES / (0.75 * TASK_S))
    campaign.submit(job := PlannedJob(spec_with(), tasks, TASK_S))
    campaign.wait()
    runs, summary = supplier.runs, campaign.records.summary(job.id)
    assert summary is not None
    held_s = sum(run.ended_at - run.began for run in runs)
    report(f"tasks that succeeded, of {tasks:,}", [summary.succeeded], 0)
    report("held core time that did work, %", [100 * campaign.tasks.worked_s / held_s / CORES], 1)
    report(f"most nodes at once, of {MAX_NODES} allowed", [_peak(runs)], 0)
    report("node-hours" + f", of {budget_h} allowed" * bool(budget_h), [held_s / HOUR_S], 1)
    report("allocations that ran", [len(runs)], 0)
    report("calls of sbatch", [len(supplier.requests)], 0)
    report("hours until the batch queue was empty", [world.now / HOUR_S], 1)


def _peak(runs: Sequence[Allocation]) -> int:
    changes = [(run.began, run.request.nodes) for run in runs]
    changes += [(run.ended_at, -run.request.nodes) for run in runs]
    return max(itertools.accumulate(change for _, change in sorted(changes)))
