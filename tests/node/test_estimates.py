"""What a node does with its walltime, and with the estimates that come with tasks."""

from functools import partial

from matrix.model.estimate import Estimate
from matrix.model.states import StateCode
from matrix.simulation.fabric.launcher import Behaviour

GIB = 1 << 30


def end_in(cluster, left_s, whole_s):
    for host in cluster.fabric.up:
        host.shell.event(partial(host.node.lifecycle.set_walltime, left_s, whole_s))


def widths(cluster, job):
    return {process.attempt.index: process.slot.cores for process in cluster.processes(job)}


def test_no_task_starts_that_its_timeout_says_cannot_finish(simulated):
    cluster = simulated(1, 1)
    end_in(cluster, 10, 100)
    job = cluster.submit(50, 1, timeout_s=6.5)
    short = cluster.submit(4, 1, timeout_s=2)
    cluster.world.run(9)
    assert cluster.codes(job).count(StateCode.SUCCEEDED) == len(cluster.processes(job)) == 8
    assert cluster.finish(short, within_s=0.5).succeeded == 4
    assert cluster.count("steals") < 10
    cluster.world.run(4)
    assert not cluster.fabric.up


def test_a_restartable_task_starts_and_is_neither_a_success_nor_a_failure(simulated):
    cluster = simulated(1)
    end_in(cluster, 3, 100)
    job = cluster.submit(1, 20, timeout_s=50, restartable=True)
    cluster.world.run(6)
    assert len(cluster.processes(job)) == 1
    cluster.fabric.restart([host.settings for host in cluster.fabric.hosts.values()])
    assert cluster.codes(job) == [StateCode.PROCESSING]
    assert cluster.finish(job).succeeded == 1


def test_tasks_predicted_to_overrun_give_way_unless_no_walltime_would_do(simulated):
    cluster = simulated(1)
    end_in(cluster, 10, 100)
    estimates = [Estimate(1, upper_s=seconds) for seconds in (2, 50, 2, 500, 2)]
    job = cluster.submit(5, 1, estimates=estimates)
    cluster.world.run(8)
    assert cluster.starts(job) == [1, 3, 4, 5]


def test_a_task_that_outlasts_its_estimate_runs_on(simulated):
    cluster = simulated(1)
    assert cluster.finish(cluster.submit(1, 30, estimates=[Estimate(1, 1, 1)])).succeeded == 1


def test_only_tasks_predicted_to_end_in_time_are_backfilled(simulated):
    cluster = simulated(2)
    cluster.submit(1, 10, estimates=[Estimate(1, 10, 10)])
    wide = cluster.submit(1, 1, demand={"cpus": 2})
    small = cluster.submit(5, 3, estimates=[Estimate(1, 3, 3)])
    cluster.finish(small)
    began = cluster.span(wide)[0]
    assert sum(process.started < began for process in cluster.processes(small)) == 3
    assert began < cluster.span(small)[0] + 10


def test_a_retry_after_running_out_of_memory_gets_more_within_the_node(simulated):
    cluster = simulated({"cores": 4, "memory": 12 * GIB})
    for estimates, expected in (
        ((), [1, 2, 4, 8, 12]),
        ([Estimate(1, upper_bytes=5 * GIB)], [1, 5, 5, 8, 12]),
    ):
        job = cluster.submit(
            1,
            lambda _: Behaviour(1, 137, reason="memory"),
            demand={"memory_bytes": GIB},
            retries=4,
            estimates=estimates,
        )
        cluster.finish(job)
        assert [process.slot.memory_bytes // GIB for process in cluster.processes(job)] == expected


def test_moldable_tasks_are_narrow_while_the_queue_is_long_and_wide_when_cores_would_idle(
    simulated,
):
    cluster = simulated(8)
    job = cluster.submit(18, 1, demand={"max_cpus": 8})
    cluster.finish(job)
    assert [widths(cluster, job)[index] for index in range(1, 17)] == [1] * 16
    few = cluster.submit(2, 1, demand={"max_cpus": 8})
    cluster.finish(few)
    assert widths(cluster, few) == {1: 4, 2: 4}


def test_a_moldable_task_is_as_wide_as_planned_and_as_its_memory_demands(simulated):
    cluster = simulated({"cores": 8, "memory": 16 * GIB})
    estimates = [Estimate(5), *[Estimate(1)] * 19]
    job = cluster.submit(
        20, 1, demand={"max_cpus": 8, "memory_bytes": 5 * GIB}, estimates=estimates
    )
    cluster.finish(job)
    assert [widths(cluster, job)[index] for index in range(1, 5)] == [5, 3, 3, 3]


def test_a_moldable_task_stays_narrow_while_another_job_waits(simulated):
    cluster = simulated(4)
    cluster.submit(1, 1, demand={"cpus": 4})
    job = cluster.submit(1, 1, demand={"max_cpus": 4}, estimates=[Estimate(4)])
    cluster.finish(cluster.submit(9, 1))
    assert widths(cluster, job) == {1: 1}


def test_a_task_that_waits_for_more_than_its_job_asks_is_stolen_by_a_node_that_has_it(simulated):
    cluster = simulated(*[{"cores": 2, "memory": 4 * GIB}] * 2)
    cluster.submit(1, 100, demand={"memory_bytes": 2 * GIB})
    job = cluster.submit(
        1,
        lambda p: Behaviour(1, 137 * (p.attempt.number == 1), reason="memory"),
        demand={"memory_bytes": 2 * GIB},
        retries=1,
    )
    assert cluster.finish(job, within_s=5).succeeded == 1
    assert [process.node for process in cluster.processes(job)] == ["n0", "n1"]
