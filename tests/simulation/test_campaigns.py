"""Policies on a simulated batch system. A campaign raises as soon as a promise is broken."""

from functools import partial

import pytest
from msgspec.structs import replace

from matrix.model.policies import Policy
from matrix.model.requests import CATALOGUE, Cancel, Get
from matrix.simulation.fabric.allocations.batch_system import Pool
from matrix.simulation.fabric.allocations.campaign import Campaign, run_seed
from matrix.simulation.fabric.allocations.jobs import PlannedJob, node_with, spec_with
from matrix.simulation.fabric.allocations.site import Supplier
from matrix.simulation.fabric.world import Costs, World

SEEDS = [0, 2, 3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, *range(4, 20), 140))]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_hold(seed):
    story = []
    run_seed(seed, story.append)
    assert any("is submitted" in line for line in story)


@pytest.mark.slow
def test_a_seed_replays_exactly():
    stories = [], []
    for story in stories:
        run_seed(3, story.append)
    assert stories[0] == stories[1]


def queued(tasks, seconds, *, wait_s=100.0, setup_s=1.0):
    """Allocations of one core have 90 s, and run one at a time."""
    campaign = Campaign(World(1, Costs()), lambda: wait_s, lease_s=10.0, setup_s=setup_s)
    policy = Policy(name="p", token="t", system="slurm", time_s=120, max_nodes=1, idle_s=10)
    campaign.add(supplier := Supplier(policy, Pool(node_with(1), 2)))
    campaign.submit(job := PlannedJob(spec_with(), tasks, seconds))
    return campaign, supplier, job


def look(command):
    return command.ask(CATALOGUE, Get(b""))


def test_any_two_allocations_in_a_row_may_fail_with_nobody_typing():
    campaign, supplier, job = queued(50, 10)
    supplier.does_setup_fail = lambda: len(supplier.runs) in (4, 5)
    campaign.wait()
    assert campaign.records.summary(job.id).succeeded == 50
    assert len(supplier.runs) > 5


def test_three_that_fail_after_a_good_one_pause_the_policy():
    campaign, supplier, _ = queued(50, 10)
    supplier.does_setup_fail = lambda: len(supplier.runs) > 1
    campaign.wait()
    campaign.type(look)
    assert len(supplier.requests) == 4
    assert "3 allocations in a row" in campaign.records.state(supplier.policy).reason


def test_an_allocation_that_finds_nothing_to_do_asks_for_no_successor():
    campaign, supplier, job = queued(20, 10, wait_s=5, setup_s=20)
    campaign.wait(10)
    campaign.type(lambda command: command.ask(command.home_of(job.id), Cancel(job.id)))
    campaign.wait()
    assert [campaign.site.scripts[run].joined_at is not None for run in supplier.runs] == [True]
    assert len(supplier.requests) == 3


def test_a_command_lists_the_jobs_again_although_one_was_last_seen_running():
    campaign, supplier, _ = queued(20, 10, wait_s=5, setup_s=100)
    supplier.does_setup_fail = lambda: True
    campaign.wait(20)
    campaign.type(look)
    assert campaign.records.state(supplier.policy).jobs[0].is_running
    campaign.wait()
    campaign.type(look)
    assert campaign.records.state(supplier.policy).is_paused


def test_successors_stay_for_tasks_that_are_slow_to_die_on_a_leaving_node():
    campaign, supplier, _ = queued(1, 80, wait_s=5)
    campaign.tasks.lingers_s = (8.0,)
    campaign.wait(10)
    campaign.site.sbatch_work(supplier.pool, 1, 300, idle_s=60)
    campaign.wait(20)
    [_, *successors], host = supplier.requests, campaign.site.epochs.cluster.hosts["n0"]
    host.shell.event(partial(host.node.stop, "signal"))
    campaign.world.run(4)
    assert [process.node for process in campaign.tasks.checker.running] == ["n0"]
    assert [request.state for request in successors] == ["pending"] * 3


def test_a_job_that_follows_a_finished_one_gets_an_allocation():
    campaign, _, job = queued(1, 1)
    for _ in range(6):
        campaign.wait()
        campaign.submit(job := PlannedJob(replace(spec_with(), after=(job.id,)), 1, 1))
        assert campaign.site.batch.queue
