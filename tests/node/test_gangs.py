from collections import Counter

import pytest

from matrix.model.resources import Amount
from matrix.model.states import StateCode
from matrix.simulation.fabric.launcher import Behaviour


def layouts(cluster, job):
    teams = (process.attempt.rank_map for process in cluster.processes(job))
    return {tuple(piece.ranks for piece in rank_map.pieces) for rank_map in teams}


def test_ten_ranks_take_exactly_ten_cores_on_the_fewest_nodes(simulated):
    cluster = simulated(8, 8, 8)
    job = cluster.submit(1, 1, demand={"ranks": 10})
    assert cluster.finish(job).succeeded == 1
    first, second = cluster.processes(job)
    assert sorted([first.slot.cores, second.slot.cores]) == [2, 8]
    assert abs(first.started - second.started) < 0.01


def test_a_task_that_fits_one_node_waits_for_one_rather_than_spanning(simulated):
    cluster = simulated(4, 4)
    cluster.submit(2, 2, demand={"cpus": 3})
    job = cluster.submit(1, 1, demand={"ranks": 2})
    cluster.finish(job)
    assert layouts(cluster, job) == {(2,)}


@pytest.mark.parametrize(
    ("demand", "layout", "cores"),
    [
        ({"ranks": 5, "ranks_per_node": 2}, (2, 2, 1), 5),
        ({"ranks": 2, "whole_nodes": 2}, (1, 1), 16),
        ({"ranks": 7, "whole_nodes": 3}, (3, 2, 2), 24),
        ({"ranks": 5, "cpus": 3}, (2, 2, 1), 15),
    ],
)
def test_ranks_are_laid_out_as_asked(simulated, demand, layout, cores):
    cluster = simulated(8, 8, 8)
    job = cluster.submit(1, 1, demand=demand)
    cluster.finish(job)
    assert layouts(cluster, job) == {layout}
    assert sum(process.slot.cores for process in cluster.processes(job)) == cores


def test_memory_limits_how_many_ranks_a_node_takes(simulated):
    cluster = simulated(*[{"cores": 8, "memory": 100}] * 3)
    job = cluster.submit(1, 1, demand={"ranks": 6, "memory_bytes": 40})
    cluster.finish(job)
    assert layouts(cluster, job) == {(2, 2, 2)}


@pytest.mark.parametrize("neighbours", ["free", "random"])
@pytest.mark.parametrize("ranks", [10, 32])
def test_a_wide_task_starts_despite_an_endless_stream_of_small_ones(simulated, neighbours, ranks):
    cluster = simulated(8, 8, 8, 8, neighbours=neighbours)
    cluster.submit(20_000, lambda p: Behaviour(0.5 + p.attempt.index % 10 / 10))
    cluster.world.run(2)
    submitted = cluster.world.now
    job = cluster.submit(1, 1, demand={"ranks": ranks})
    cluster.finish(job, within_s=10)
    assert cluster.span(job)[0] - submitted < 3


@pytest.mark.slow
def test_small_tasks_use_the_cores_that_wide_ones_leave(simulated):
    cluster = simulated(*[8] * 6)
    small = cluster.submit(20_000, 0.5)
    wide = cluster.submit(160, 0.5, demand={"ranks": 10})
    cluster.finish(wide)
    first, last = cluster.span(wide)
    busy = sum(
        process.slot.cores * max(0, min(ended, last - 0.5) - max(process.started, first))
        for job in (small, wide)
        for process, ended in cluster.checker.history[job]
    )
    assert busy / (48 * (last - 0.5 - first)) > 0.9
    assert last - first < 160 * 0.5 / 4 * 1.25


def test_small_tasks_get_start_orders_beside_a_job_that_needs_the_whole_cluster(simulated):
    cluster = simulated(2, 2)
    wide = cluster.submit(100, 1, demand={"ranks": 4})
    small = cluster.submit(4, 1)
    cluster.finish(wide)
    assert cluster.span(small)[1] < cluster.span(wide)[0] + 30


def test_holders_that_each_need_most_of_the_cluster_do_not_deadlock(simulated):
    cluster = simulated(4, 4, 4, 4)
    cluster.submit(40, 1)
    jobs = [cluster.submit(3, 0.5, demand={"ranks": 13}, entry=f"n{n}") for n in range(4)]
    assert [cluster.finish(job, within_s=30).succeeded for job in jobs] == [3] * 4


def test_one_piece_failing_ends_the_others_and_a_retry_places_the_whole_task_again(simulated):
    def behave(process):
        if process.attempt.number == 2:
            return Behaviour(1)
        return Behaviour(1, exit_code=3) if process.attempt.rank_map.here == 1 else Behaviour(100)

    cluster = simulated(2, 2, 2)
    job = cluster.submit(1, behave, demand={"ranks": 6}, retries=1)
    assert cluster.finish(job).succeeded == 1
    assert Counter(process.attempt.number for process in cluster.processes(job)) == {1: 3, 2: 3}
    assert cluster.makespan(job) < 2.5


@pytest.mark.parametrize("exit_code", [0, 143])
def test_the_end_of_a_piece_does_not_count_once_its_node_is_stopping(simulated, exit_code):
    def behave(process):
        is_signalled = process.attempt.number == 1 and process.attempt.rank_map.here == 1
        return Behaviour(1, exit_code) if is_signalled else Behaviour(2)

    cluster = simulated(2, 2, 2)
    job = cluster.submit(1, behave, demand={"ranks": 4})
    cluster.world.run(0.5)
    nodes = [host.node for host in cluster.fabric.up]
    [host] = [node for node in nodes if node.launchers and not node.attempts]
    hear = host.on_report

    def signal_and_hear(launcher, report):
        if report.ended:
            host.stop("signal")
        hear(launcher, report)

    host.on_report = signal_and_hear
    assert cluster.finish(job).succeeded == 1
    assert cluster.checker.starts[job, 1] == 2


def test_a_running_task_outlives_a_change_of_view(simulated):
    cluster = simulated(2, 2)
    job = cluster.submit(1, 20, demand={"ranks": 4})
    cluster.world.run(1)
    cluster.fabric.join(cluster.fabric.hosts["n0"].settings)
    assert cluster.finish(job).succeeded == 1
    assert cluster.fabric.view.number > 1
    assert cluster.checker.starts[job, 1] == 1


@pytest.mark.parametrize("victim", ["n0", "n1", "n2", "n3"])
def test_a_task_survives_the_death_of_its_holder_or_of_any_piece(simulated, victim):
    cluster = simulated(2, 2, 2, 2)
    job = cluster.submit(1, 30, demand={"ranks": 6})
    cluster.world.run(1)
    cluster.fabric.hosts[victim].crash()
    assert cluster.finish(job).succeeded == 1
    cluster.world.run(1)
    assert [host.node.slots.free["cores"] for host in cluster.fabric.up] == [2, 2, 2]


def test_a_task_that_no_longer_fits_fails_after_a_grace_period_and_the_rest_go_on(simulated):
    cluster = simulated(1, 1, 1, 1)
    small = cluster.submit(12, 5, priority=1)
    wide = cluster.submit(1, 1, demand={"ranks": 4, "whole_nodes": 4})
    died = cluster.world.now
    cluster.fabric.hosts["n3"].crash()
    cluster.finish(wide)
    assert cluster.world.now - died > 30
    assert cluster.codes(wide) == [StateCode.UNPLACEABLE]
    assert cluster.finish(small).succeeded == 12


def test_a_node_that_joins_within_the_grace_period_saves_the_task(simulated):
    cluster = simulated(1, 1, 1, 1)
    cluster.fabric.hosts["n3"].crash()
    wide = cluster.submit(1, 1, demand={"ranks": 4})
    cluster.world.run(15)
    cluster.fabric.join(cluster.fabric.hosts["n0"].settings)
    assert cluster.finish(wide).succeeded == 1


def test_urgent_gpu_tasks_leave_idle_cores_to_others(simulated):
    cluster = simulated({"cores": 8, "gpus": 2}, {"cores": 8, "gpus": 2})
    gpu = cluster.submit(40, 2, demand={"per_node": Amount({"gpus": 1})}, priority=9)
    plain = cluster.submit(120, 1)
    cluster.finish(gpu)
    assert cluster.makespan(gpu) < 40 * 2 / 4 + 1
    assert cluster.makespan(plain) < 120 / 12 + 1.5


@pytest.mark.parametrize("demand", [{"cpus": 4}, {"ranks": 8}], ids=["one-node", "two-nodes"])
def test_only_tasks_whose_timeout_fits_are_backfilled(simulated, demand):
    cluster = simulated(*[4] * (2 if "ranks" in demand else 1))
    running = cluster.submit(1, 20, timeout_s=21)
    waiting = cluster.submit(1, 1, demand=demand)
    cluster.world.run(3)
    unlimited = cluster.submit(3, 1)
    too_long = cluster.submit(3, 1, timeout_s=60)
    short = cluster.submit(20, 2, timeout_s=3)
    for job in (waiting, unlimited, too_long, short):
        cluster.finish(job)
    started = cluster.span(waiting)[0]
    assert started < cluster.span(running)[1] + 1.1
    assert cluster.span(short)[1] < started
    assert min(cluster.span(unlimited)[0], cluster.span(too_long)[0]) > started


def test_a_holder_runs_as_many_multi_node_jobs_as_fit(simulated):
    cluster = simulated(16, 16)
    for _ in range(12):
        cluster.submit(1, 300, demand={"ranks": 2, "ranks_per_node": 1})
    cluster.world.run(2)
    assert len(cluster.checker.running) == 24


@pytest.mark.parametrize("microseconds", range(0, 1600, 200))
def test_a_drain_between_two_tasks_of_a_gang_restarts_neither(simulated, microseconds):
    cluster = simulated(2, 2, 2)
    job = cluster.submit(2, 1, demand={"ranks": 4})
    cluster.world.run(0.5)
    piece = next(process for process in cluster.checker.running if process.node != "n0")
    host = cluster.fabric.hosts[piece.node]
    cluster.world.run(piece.started + 1 + microseconds / 1e6 - cluster.world.now)
    host.shell.event(host.node.lifecycle.drain)
    assert cluster.finish(job).succeeded == 2
    assert {process.attempt.number for process in cluster.processes(job)} == {1}
