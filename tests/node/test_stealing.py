import pytest

from matrix.model.requests import Retry
from matrix.model.resources import Amount
from matrix.node.queues import run_queues
from matrix.simulation.fabric.launcher import Behaviour


@pytest.mark.parametrize("nodes", [2, 4, 16])
def test_work_handed_to_one_node_keeps_every_core_busy(simulated, nodes):
    cluster = simulated(*[4] * nodes)
    tasks = nodes * 4 * 40
    job = cluster.submit(tasks, 0.1)
    assert cluster.finish(job).succeeded == tasks
    assert cluster.makespan(job) < 40 * 0.1 / 0.92
    assert set(cluster.checker.starts.values()) == {1}


def test_a_lone_queued_task_does_not_wait_while_a_node_idles(simulated):
    cluster = simulated(1, 1)
    job = cluster.submit(2, 10)
    cluster.finish(job)
    assert cluster.makespan(job) < 10.1


def test_new_work_wakes_nodes_that_have_backed_off(simulated):
    cluster = simulated(*[1] * 9)
    cluster.world.run(20)
    job = cluster.submit(9, 5)
    cluster.finish(job)
    starts = sorted(process.started for process in cluster.processes(job))
    assert starts[7] - starts[0] < 0.1


@pytest.mark.parametrize("seed", range(6))
def test_the_last_task_finds_an_idle_node_though_those_woken_stole_elsewhere(simulated, seed):
    cluster = simulated(*[1] * 24, seed=seed)
    cluster.submit(23, 100)
    cluster.world.run(0.6)
    assert len(cluster.checker.running) == 23


def test_an_idle_cluster_backs_off_but_never_stops_asking(simulated):
    cluster = simulated(1, 1, 1, 1)
    before = cluster.count("messages")
    cluster.world.run(30)
    probes_and_answers_per_node_second = (cluster.count("messages") - before) / 4 / 30
    assert 2 < probes_and_answers_per_node_second < 8


def test_busy_nodes_do_not_pass_a_task_back_and_forth(simulated):
    cluster = simulated(1, 1, 1)
    cluster.finish(cluster.submit(4, 20))
    assert cluster.count("steals") <= 4


def test_a_backlog_of_tasks_that_start_order_out_long_is_given_back_and_stolen(simulated):
    cluster = simulated(1, 1)
    job = cluster.submit(1000, lambda p: Behaviour(5 if 400 <= p.attempt.index < 410 else 0.001))
    cluster.finish(job)
    assert cluster.makespan(job) < 5 * 5 + 2


def test_thieves_take_only_what_they_can_run(simulated):
    cluster = simulated(2, {"cores": 8, "licence": 1}, 8, 2)
    wide = cluster.submit(8, 1, demand={"cpus": 4})
    licensed = cluster.submit(3, 1, demand={"per_node": Amount({"licence": 1})})
    assert cluster.finish(wide).succeeded == 8
    assert cluster.finish(licensed).succeeded == 3
    assert {process.node for process in cluster.processes(wide)} == {"n1", "n2"}
    assert {process.node for process in cluster.processes(licensed)} == {"n1"}


def test_a_higher_priority_spreads_to_nodes_that_have_plenty_to_do(simulated):
    cluster = simulated(2, 2, 2, 2)
    cluster.submit(4000, 0.5)
    cluster.world.run(3)
    urgent = cluster.submit(80, 0.5, priority=1)
    cluster.finish(urgent)
    assert cluster.makespan(urgent) < 80 * 0.5 / 8 + 1.5


def test_one_node_runs_its_tasks_in_input_order(simulated):
    cluster = simulated(1)
    job = cluster.submit(2100, 0.001)
    cluster.finish(job)
    assert [process.attempt.index for process in cluster.processes(job)] == list(range(1, 2101))


@pytest.mark.parametrize("limit", [1, 4, 6])
def test_a_limit_on_running_tasks_is_reached_and_leaves_the_other_cores_to_others(simulated, limit):
    cluster = simulated(2, 2, 2, 2)
    limited = cluster.submit(12 * limit, 1, max_running=limit)
    other = cluster.submit(4, 1)
    cluster.finish(limited)
    assert 12 <= cluster.makespan(limited) < 14.5
    assert cluster.span(other)[1] < cluster.span(limited)[0] + 4


def test_max_fails_cancels_what_has_not_started(simulated):
    cluster = simulated(2, 2)
    summary = cluster.finish(cluster.submit(3000, lambda _: Behaviour(0.01, 1), max_fails=5))
    assert 5 <= summary.failed < 15
    assert summary.failed + summary.cancelled == 3000


def test_a_later_job_does_not_keep_an_earlier_one_off_the_only_nodes_that_fit_it(simulated):
    cluster = simulated(2, {"cores": 2, "gpus": 1}, {"cores": 2, "gpus": 1})
    blocker = cluster.submit(6, 5)
    gpu = cluster.submit(20, 1, demand={"per_node": Amount({"gpus": 1})})
    cluster.submit(3000, 0.5, entry="n1")
    cluster.finish(gpu, within_s=60)
    assert cluster.span(gpu)[1] - cluster.span(blocker)[1] < 20 / 2 + 3


def test_a_busy_node_does_not_sit_on_the_permits_of_a_limited_job(simulated):
    cluster = simulated(2, 2, 2)
    cluster.submit(1, 300, demand={"cpus": 2})
    cluster.world.run(1)
    job = cluster.submit(20, 1, max_running=2, entry=cluster.checker.running[0].node)
    assert cluster.finish(job, within_s=15).succeeded == 20


def test_failures_before_a_retry_do_not_count_against_max_fails(simulated):
    cluster = simulated(1)
    fails = {(1, 1), (2, 1), (8, 1)}
    job = cluster.submit(
        20, lambda p: Behaviour(1, int((p.attempt.index, p.attempt.number) in fails)), max_fails=3
    )
    cluster.world.run(3)
    cluster.do(cluster.client.ask(cluster.client.home_of(job), Retry(job)))
    assert cluster.finish(job).succeeded == 19


def test_a_node_full_of_one_task_jobs_can_still_be_stolen_from(simulated, monkeypatch):
    monkeypatch.setattr(run_queues, "QUEUES_CONSIDERED", 4)
    cluster = simulated({"cores": 4, "licence": 4}, 4)
    for _ in range(4):
        cluster.submit(1, 300, demand={"per_node": Amount({"licence": 1})})
    assert cluster.finish(cluster.submit(8, 1), within_s=10).succeeded == 8
