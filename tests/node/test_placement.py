"""Which pilot gets a task: one that may run it, is large enough, and has the time."""

import pytest

from matrix.model.estimate import Estimate
from matrix.model.records import Eligibility
from matrix.model.requests import ClientPresent, Widen
from matrix.model.settings import NO_EARLIER_JOB, ClusterSettings, Walltime
from matrix.model.states import StateCode
from matrix.node.queues.run_queues import UNPLACEABLE_LEASES

FIRST = "1/n0"
GRACE_S = UNPLACEABLE_LEASES * 5
QUEUED = {"is_queued": True}
TOO_LONG = {"estimates": [Estimate(1, 30, 60)]}
NEEDS = pytest.mark.parametrize("needs", [{"timeout_s": 60}, TOO_LONG], ids=["timeout", "estimate"])


def ending(simulated, *cores, left_s=50, whole_s=1000):
    return simulated(*cores, allocation="first", walltime=Walltime(left_s, whole_s))


def keep(cluster, pilot):
    """A temporary pilot stays while its client is present."""

    def repeat():
        while True:
            yield from cluster.client.insist(0, ClientPresent(pilot=pilot))
            yield 1.0

    cluster.client.run(repeat())


@NEEDS
@pytest.mark.parametrize("nodes", [2, 40])
def test_deferred_tasks_move_to_the_node_with_time_for_them(simulated, needs, nodes):
    cluster = ending(simulated, *[1] * nodes)
    cluster.add_pilot("too short", 1, left_s=55)
    cluster.add_pilot("long", 2, left_s=500)
    job = cluster.submit(5, 1, entry="n1", **needs)
    assert cluster.finish(job, within_s=6).succeeded == 5
    assert cluster.pilots(job) == {"long"}


def test_deferred_tasks_say_that_no_node_has_time_and_go_to_one_that_comes(simulated):
    cluster = ending(simulated, 1, 1)
    cluster.add_pilot("too short", 1, left_s=55)
    job = cluster.submit(3, 1, timeout_s=60)
    cluster.world.run(3)
    queued = cluster.queued(job)
    assert sum(len(tasks) for one in queued for tasks in one.ranges) == 3
    assert all(one.is_out_of_time and "no node has that much" in one.reason for one in queued)
    cluster.add_pilot("long", 1, left_s=500)
    assert cluster.finish(job, within_s=6).succeeded == 3


@pytest.mark.parametrize("demand", [{}, {"ranks": 2}], ids=["one core", "two nodes"])
def test_tasks_that_are_only_guessed_too_long_start_on_idle_cores(simulated, demand):
    cluster = ending(simulated, 1, 1, left_s=17)
    job = cluster.submit(40, 0.1, demand=demand, entry="n0", **TOO_LONG)
    assert cluster.finish(job, within_s=8).succeeded == 40
    assert {process.node for process in cluster.processes(job)} == {"n0", "n1"}


def test_a_timeout_is_not_overruled_for_idle_cores(simulated):
    cluster = ending(simulated, 1, left_s=17)
    job = cluster.submit(1, 0.1, timeout_s=100, **TOO_LONG)
    cluster.world.run(10)
    assert not cluster.processes(job)


def test_a_guess_is_called_one_and_is_no_reason_to_give_up(simulated):
    cluster = ending(simulated, 1)
    cluster.submit(1, 10, timeout_s=20)
    cluster.world.run(1)
    job = cluster.submit(1, 1, priority=1, **TOO_LONG)
    cluster.world.run(3)
    [queued] = cluster.queued(job)
    assert "history guesses" in queued.reason
    assert not queued.is_out_of_time
    assert cluster.finish(job, within_s=10).succeeded == 1


def test_tasks_that_fit_go_before_those_that_are_guessed_not_to(simulated):
    cluster = ending(simulated, 1)
    doubtful = cluster.submit(5, 3, priority=1, **TOO_LONG)
    cluster.world.run(2)
    sure = cluster.submit(4, 1, timeout_s=2)
    assert cluster.finish(sure).succeeded == 4
    assert len(cluster.processes(doubtful)) == 1
    assert cluster.finish(doubtful).succeeded == 5


def test_a_task_that_was_rightly_guessed_too_long_runs_again_at_no_cost(simulated):
    cluster = ending(simulated, 1, left_s=17)
    job = cluster.submit(1, 30, **TOO_LONG)
    cluster.world.run_until("the cluster stops", lambda: not cluster.fabric.up, 30)
    assert len(cluster.processes(job)) == 1
    cluster.fabric.restart([cluster.fabric.hosts["n0"].settings], ClusterSettings())
    assert cluster.finish(job).succeeded == 1


@pytest.mark.parametrize("batch_job", [None, "matrix-p-1"], ids=["by hand", "by the policy"])
def test_a_guess_stands_where_a_policy_brings_the_next_allocation(simulated, batch_job):
    cluster = simulated(1, allocation="first", walltime=Walltime(50, 1000), batch_job=batch_job)
    cluster.add_policy(time_s=600)
    cluster.world.run(5)
    job = cluster.submit(1, 1, **TOO_LONG)
    cluster.world.run(20)
    assert not cluster.processes(job)


def test_a_deferred_multi_node_task_moves_to_the_pilot_with_time_for_it(simulated):
    cluster = ending(simulated, 1, 1)
    cluster.add_pilot("long", 1, 1, left_s=500)
    job = cluster.submit(3, 1, demand={"ranks": 2}, timeout_s=60)
    assert cluster.finish(job, within_s=8).succeeded == 3
    assert cluster.pilots(job) == {"long"}


def test_a_task_predicted_to_outlast_a_short_allocation_goes_to_a_long_one(simulated):
    cluster = ending(simulated, 1, left_s=100, whole_s=100)
    cluster.add_pilot("long", 1, left_s=1000)
    job = cluster.submit(2, 1, estimates=[Estimate(1, 150, 200)])
    assert cluster.finish(job, within_s=5).succeeded == 2
    assert cluster.pilots(job) == {"long"}


def test_such_a_task_is_tried_anyway_once_the_long_allocation_has_gone(simulated):
    cluster = ending(simulated, 1, left_s=100, whole_s=100)
    [long] = cluster.add_pilot("long", 1, left_s=1000)
    job = cluster.submit(2, 20, estimates=[Estimate(1, 150, 200)])
    cluster.world.run(2)
    assert cluster.pilots(job) == {"long"}
    long.signal(0.002)
    assert cluster.finish(job, within_s=45).succeeded == 2


def test_multi_node_tasks_spread_over_pilots_and_each_stays_within_one(simulated):
    cluster = simulated(1, 1, allocation="first")
    cluster.add_pilot("second", 1, 1)
    cluster.add_pilot("third", 1, 1)
    cluster.add_pilot("too small", 1)
    job = cluster.submit(6, 10, demand={"ranks": 2})
    assert cluster.finish(job, within_s=25).succeeded == 6
    assert cluster.pilots(job) == {FIRST, "second", "third"}
    for process in cluster.processes(job):
        hosts = (cluster.fabric.hosts[piece.node] for piece in process.attempt.rank_map.pieces)
        assert len({host.node.peers.pilot for host in hosts}) == 1


def test_a_task_that_only_two_pilots_together_could_run_is_unplaceable(simulated):
    cluster = simulated(1, allocation="first")
    cluster.add_pilot("second", 1)
    job = cluster.submit(1, 1, demand={"ranks": 2})
    cluster.finish(job, within_s=GRACE_S + 2)
    assert cluster.codes(job) == [StateCode.UNPLACEABLE]


@pytest.mark.parametrize(
    ("eligibility", "pilots"),
    [
        ({}, {FIRST}),
        (QUEUED, {FIRST}),
        ({"owner": "run"}, {"run"}),
        ({"owner": "run", "helpers": ("other run",)}, {"run", "other run"}),
        ({"owner": "gone"}, {FIRST}),
        (QUEUED | {"helpers": ("run",)}, {FIRST, "run"}),
    ],
)
def test_a_job_runs_on_all_the_pilots_that_may_run_it_and_no_other(simulated, eligibility, pilots):
    cluster = simulated(1)
    for name in ("run", "other run"):
        keep(cluster, name)
        cluster.add_pilot(name, 1, is_temporary=True, paused_below=NO_EARLIER_JOB)
    job = cluster.submit(9, 1, eligibility=eligibility)
    assert cluster.finish(job, within_s=11).succeeded == 9
    assert cluster.pilots(job) == pilots


def test_the_job_of_a_pilot_that_has_left_goes_to_the_others(simulated):
    cluster = simulated(1)
    cluster.add_pilot("run", 1, left_s=3.5, is_temporary=True, paused_below=NO_EARLIER_JOB)
    job = cluster.submit(6, 1, eligibility={"owner": "run"})
    cluster.world.run(3)
    assert cluster.pilots(job) == {"run"}
    assert cluster.finish(job, within_s=6).succeeded == 6


@pytest.mark.parametrize(
    ("settings", "eligibility", "reason"),
    [({"paused_below": 2}, {}, "is paused"), ({}, QUEUED, "an allocation that can run it")],
)
def test_a_temporary_cluster_leaves_a_job_alone_until_it_is_widened(
    simulated, settings, eligibility, reason
):
    cluster = simulated(1, 1, is_temporary=True, **settings)
    keep(cluster, None)
    job = cluster.submit(4, 1, eligibility=eligibility)
    cluster.world.run(GRACE_S + 5)
    [queued] = cluster.queued(job)
    assert reason in queued.reason
    assert not cluster.pilots(job)
    widen = Widen(job, Eligibility(helpers=(FIRST,)))
    cluster.do(cluster.client.ask(cluster.client.home_of(job), widen))
    assert cluster.finish(job, within_s=3).succeeded == 4


def test_a_queued_task_waits_for_a_larger_node_where_another_fails(simulated):
    cluster = simulated(1)
    plain = cluster.submit(1, 1, demand={"cpus": 4})
    queued = cluster.submit(1, 1, demand={"cpus": 4}, eligibility=QUEUED)
    cluster.world.run(2 * GRACE_S)
    assert cluster.codes(plain) == [StateCode.UNPLACEABLE]
    assert cluster.codes(queued) == [StateCode.PROCESSING]
    cluster.add_pilot("large", 4)
    assert cluster.finish(queued, within_s=3).succeeded == 1


@pytest.mark.parametrize(
    ("needs", "is_hopeless"),
    [
        ({"demand": {"cpus": 4}}, False),
        ({"demand": {"cpus": 5}}, True),
        ({"timeout_s": 400}, False),
        ({"timeout_s": 600}, True),
    ],
)
def test_a_task_that_no_policy_can_run_fails_before_an_idle_allocation_leaves(
    simulated, needs, is_hopeless
):
    cluster = simulated(0)
    cluster.add_policy(600, cores=4)
    job = cluster.submit(2, 1, eligibility=QUEUED, **needs)
    cluster.world.run(GRACE_S + 5)
    assert cluster.codes(job) == [StateCode.PROCESSING] * 2
    [host] = cluster.add_pilot("asked for", 1, left_s=100, idle_s=5, batch_job="matrix-q-t-1")
    cluster.world.run_until("it leaves", lambda: not host.is_up, 8)
    cluster.world.run(1)
    code = StateCode.UNPLACEABLE if is_hopeless else StateCode.PROCESSING
    assert cluster.codes(job) == [code] * 2
