import pytest

from matrix.model.requests import ExcludeNode
from matrix.simulation.fabric.launcher import Behaviour


def broken_on(*nodes, since=0.0):
    def behave(process):
        is_broken = process.node in nodes and process.started >= since
        return Behaviour(0.001, 127) if is_broken else Behaviour(1.0)

    return behave


@pytest.mark.parametrize("broken", [("n0",), ("n2",), ("n0", "n1")])
@pytest.mark.slow
def test_a_node_that_fails_every_task_at_once_is_excluded(simulated, broken):
    cluster = simulated(4, 4, 4, 4)
    job = cluster.submit(2000, broken_on(*broken))
    # Two may try each other first: each then fails 16 + 32 tasks and three samples of 10.
    assert cluster.finish(job).failed < (40 if len(broken) == 1 else 170)
    assert sorted(cluster.record(job).excluded_nodes) == list(broken)
    assert set(cluster.checker.starts.values()) == {1}


@pytest.mark.slow
def test_a_node_that_breaks_during_a_job_is_excluded_for_that_job_only(simulated):
    cluster = simulated(2, 2, 2)
    job = cluster.submit(600, broken_on("n1", since=cluster.world.now + 10))
    assert cluster.finish(job).failed < 50
    assert cluster.record(job).excluded_nodes == ("n1",)
    later = cluster.submit(12, 1)
    cluster.finish(later)
    assert "n1" in {process.node for process in cluster.processes(later)}


def test_a_name_is_excluded_again_on_another_host(simulated):
    cluster = simulated(2, 2, 2)
    job = cluster.submit(300, broken_on("n1"))
    # As earlier epochs would have left them, the first without a host.
    for earlier in (
        ExcludeNode(job, "n0"),
        ExcludeNode(job, "n1", "c3"),
        ExcludeNode(job, "n1", "c3"),
    ):
        cluster.do(cluster.client.ask(cluster.client.home_of(job), earlier))
    cluster.finish(job)
    record = cluster.record(job)
    # A simulated host has its node's name.
    assert (record.excluded_nodes, record.excluded_hosts) == (("n0", "n1", "n1"), ("", "c3", "n1"))


def test_a_broken_node_does_not_use_up_a_task_s_retries(simulated):
    cluster = simulated(2, 2, 2)
    assert cluster.finish(cluster.submit(300, broken_on("n0"), retries=1)).succeeded == 300


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "bad", [range(1, 17), range(1, 300), range(300, 601), range(1, 601), range(1, 601, 2)]
)
@pytest.mark.slow
def test_bad_inputs_exclude_no_node(simulated, bad, seed):
    cluster = simulated(2, 2, 2, seed=seed)
    job = cluster.submit(
        600, lambda p: Behaviour(0.001, 1) if p.attempt.index in bad else Behaviour(0.2)
    )
    assert cluster.finish(job).failed == len(bad)
    assert cluster.record(job).excluded_nodes == ()
    assert cluster.makespan(job) < (600 - len(bad)) * 0.2 / 6 + 2


def test_a_node_that_was_excluded_gets_the_rest_when_no_other_is_left(simulated):
    cluster = simulated(2, 2)
    job = cluster.submit(300, broken_on("n0"))
    cluster.world.run(15)
    assert cluster.record(job).excluded_nodes == ("n0",)
    cluster.fabric.hosts["n1"].crash()
    assert cluster.finish(job, within_s=30).done == 300


@pytest.mark.slow
def test_nodes_that_break_in_turn_are_not_all_excluded(simulated):
    cluster = simulated(2, 2)
    change = cluster.world.now + 20

    def behave(process):
        return broken_on("n0" if process.started < change else "n1")(process)

    job = cluster.submit(300, behave)
    assert cluster.finish(job, within_s=200).failed < 100
    assert cluster.record(job).excluded_nodes == ("n0", "n1")


def test_a_sample_does_not_wait_for_a_busy_peer_once_the_check_is_over(simulated):
    cluster = simulated(1, 1)
    cluster.submit(1, 1000, entry="n1")
    job = cluster.submit(100, lambda p: Behaviour(0.01, int(p.attempt.index <= 16)))
    assert cluster.finish(job, within_s=5).failed == 16
