"""Pilots end one by one, and the others go on."""

from functools import partial

import pytest
from msgspec import msgpack

from matrix.home import keys
from matrix.model.compression import inflated
from matrix.model.records import Result
from matrix.model.requests import Scan
from matrix.model.settings import ClusterSettings, Walltime
from matrix.model.states import StateCode
from matrix.simulation.fabric.launcher import Behaviour

END = 20.0


def with_ending_pilot(simulated, how, *cores):
    walltime = Walltime(END, END) if how == "walltime" else None
    cluster = simulated(*cores, allocation="first", walltime=walltime, is_shared=True)
    if how == "signal":
        end_by_signal(cluster, cluster.fabric.up)
    return cluster


def end_by_signal(cluster, hosts):
    for host in hosts:
        cluster.world.after(END - cluster.world.now, lambda host=host: host.signal(0.002))


def has_left_in_order(view):
    return not view.failovers and not any(gone.lost for gone in view.departed)


@pytest.mark.parametrize("how", ["walltime", "signal"])
@pytest.mark.parametrize("nodes", [1, 5, 8])
def test_a_pilot_leaves_and_only_its_own_tasks_restart(simulated, how, nodes):
    cluster = with_ending_pilot(simulated, how, *[1] * nodes)
    [heir] = cluster.add_pilot("heir", 2)
    job = cluster.submit(nodes + 2, 30)
    cluster.world.run(END - 1 - cluster.world.now)
    theirs = {one.attempt.index for one in cluster.checker.running if one.node == heir.name}
    cluster.world.run(3)
    assert cluster.fabric.up == [heir]
    assert list(cluster.fabric.view.by_name) == [heir.name]
    assert has_left_in_order(cluster.fabric.view)
    assert cluster.finish(job).succeeded == nodes + 2
    once = {index for (_, index), starts in cluster.checker.starts.items() if starts == 1}
    assert once == theirs
    assert len(theirs) == 2


@pytest.mark.parametrize("how", ["walltime", "signal"])
def test_two_pilots_that_end_at_once_leave_the_table_to_a_third(simulated, how):
    cluster = with_ending_pilot(simulated, how, 1, 1)
    end_by_signal(cluster, cluster.add_pilot("second", 1, 1))
    [heir] = cluster.add_pilot("heir", 1)
    job = cluster.submit(30, 4)
    assert cluster.finish(job).succeeded == 30
    assert cluster.fabric.up == [heir]
    assert has_left_in_order(cluster.fabric.view)
    assert cluster.checker.starts.total() == 30 + 4


@pytest.mark.parametrize("lag_s", [0.0, 0.0003, 0.001, 0.003, 0.01])
def test_the_last_two_pilots_end_at_once_and_stop_with_every_result(simulated, lag_s):
    cluster = with_ending_pilot(simulated, "walltime", 1, 1)
    cluster.add_pilot("second", 1, 1, left_s=END + lag_s - cluster.world.now)
    job = cluster.submit(100, 1.7)
    cluster.world.run(END + 3 - cluster.world.now)
    assert not cluster.fabric.up
    nodes = [cluster.fabric.hosts["n0"].settings]
    cluster.fabric.restart(nodes, ClusterSettings())
    assert cluster.codes(job).count(StateCode.SUCCEEDED) == len(cluster.checker.succeeded) > 30


def results(cluster, job):
    page = cluster.do(cluster.client.ask(cluster.client.home_of(job), Scan(keys.results(job, 0))))
    batches = (msgpack.decode(inflated(stored), type=list[Result]) for _, stored in page.items)
    return [result for batch in batches for result in batch]


def run_to_the_end(
    simulated, *, nodes=1, delay_s=0.0, lingers_s=0.0, job=None, policies=(), **settings
):
    """An endless task in an allocation of 100 s. Returns the next cluster, and the job."""
    cluster = simulated(*[1] * nodes, allocation="first", walltime=Walltime(100, 100), **settings)
    cluster.world.run(delay_s)
    number = cluster.submit(1, lambda _: Behaviour(1000, lingers_s=lingers_s), **job or {})
    for policy in policies:
        cluster.add_policy(**policy)
    cluster.world.run_until("the cluster stops", lambda: not cluster.fabric.up, 110)
    nodes = [cluster.fabric.hosts["n0"].settings]
    cluster.fabric.restart(nodes, ClusterSettings())
    return cluster, number


@pytest.mark.parametrize("lingers_s", [0.0, 5.0])
@pytest.mark.parametrize(("nodes", "demand"), [(1, {}), (3, {}), (2, {"ranks": 2})])
def test_a_task_that_outlasts_a_policys_whole_allocation_times_out(
    simulated, nodes, demand, lingers_s
):
    cluster, job = run_to_the_end(
        simulated, nodes=nodes, lingers_s=lingers_s, job={"demand": demand}, batch_job="matrix-p-1"
    )
    assert cluster.codes(job) == [StateCode.FAILED]
    assert [result.outcome.reason for result in results(cluster, job)] == ["timeout"]


def test_it_does_so_too_if_only_a_policy_for_gpus_has_longer_allocations(simulated):
    policies = [{"time_s": 120}, {"time_s": 600, "gpus": 1}]
    cluster, job = run_to_the_end(simulated, policies=policies, batch_job="matrix-q-1")
    assert cluster.codes(job) == [StateCode.FAILED]


@pytest.mark.parametrize(
    "unlike",
    [
        {"batch_job": None},
        {"delay_s": 20},
        {"job": {"restartable": True}},
        {"policies": [{"time_s": 600}]},
    ],
    ids=["no policy asked", "it began late", "it is restartable", "a policy has longer"],
)
def test_a_task_that_may_fare_better_in_the_next_allocation_stays_queued(simulated, unlike):
    cluster, job = run_to_the_end(simulated, **{"batch_job": "matrix-p-1"} | unlike)
    assert cluster.codes(job) == [StateCode.PROCESSING]


def slow_to_die(_):
    return Behaviour(30, lingers_s=5)


@pytest.mark.parametrize("how", ["signal", "drain"])
def test_an_idle_pilot_stays_for_one_that_is_leaving_with_tasks(simulated, how):
    cluster = simulated(1, allocation="first", idle_s=60)
    job = cluster.submit(1, slow_to_die)
    [first], [idle] = cluster.fabric.up, cluster.add_pilot("idle", 1, idle_s=4)
    cluster.world.run(2)
    if how == "drain":
        first.shell.event(first.node.lifecycle.drain)
    else:
        first.shell.event(partial(first.node.stop, "signal"))
    assert cluster.finish(job, within_s=40).succeeded == 1
    cluster.world.run_until("the idle pilot stops", lambda: not idle.is_up, 10)
