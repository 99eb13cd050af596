import heapq
from collections import defaultdict
from random import Random

import pytest

from matrix.planning.ordering import largest_first, start_orders_of
from matrix.simulation.fabric.launcher import Behaviour


def assignment(cluster, seconds, distribution, *, by_size=False, **spec):
    order = largest_first(seconds) if by_size else range(len(seconds))
    return cluster.submit(
        len(seconds),
        lambda process: Behaviour(seconds[process.attempt.index - 1]),
        entry=None,
        order="size" if by_size else "given",
        start_orders=start_orders_of(order),
        distribution=distribution,
        **spec,
    )


def varied(count):
    random = Random(count)
    return [random.lognormvariate(0, 0.8) for _ in range(count)]


def greedy_s(seconds, workers):
    ends = [0.0] * workers
    for each in seconds:
        heapq.heapreplace(ends, ends[0] + each)
    return max(ends)


@pytest.mark.slow
def test_one_core_runs_tasks_in_their_start_orders_across_chunks(simulated):
    cluster = simulated(1)
    seconds = [each / 100 for each in varied(2100)]
    job = assignment(cluster, seconds, "steal", by_size=True)
    cluster.finish(job)
    # The first chunk to be released does not wait for the others.
    assert cluster.starts(job)[3:] == [
        place + 1 for place in largest_first(seconds) if place + 1 not in cluster.starts(job)[:3]
    ]


@pytest.mark.parametrize("distribution", ["steal", "self"])
@pytest.mark.parametrize("nodes", [(4, 4, 4, 4), (1, 3, 12), (2,) * 9])
@pytest.mark.slow
def test_largest_first_holds_across_the_cluster(simulated, nodes, distribution):
    cluster, seconds = simulated(*nodes), varied(200)
    job = assignment(cluster, seconds, distribution, by_size=True)
    assert cluster.finish(job).succeeded == 200
    assert cluster.makespan(job) < 1.04 * greedy_s(sorted(seconds, reverse=True), sum(nodes))


def test_thieves_keep_the_order_of_a_job_that_was_handed_to_one_node(simulated):
    cluster = simulated(1, 1)
    job = cluster.submit(40, 1, order="size", start_orders=range(40, 0, -1))
    cluster.finish(job)
    assert all(abs(index - (40 - place)) <= 2 for place, index in enumerate(cluster.starts(job)))


@pytest.mark.parametrize(
    ("distribution", "hands"),
    [
        ("block", [slice(at, at + 10) for at in range(0, 60, 10)]),
        ("cyclic", [slice(at, None, 6) for at in range(6)]),
    ],
)
def test_each_worker_runs_its_own_tasks_one_at_a_time(simulated, distribution, hands):
    cluster, seconds = simulated(2, 2, 2), varied(60)
    job = assignment(cluster, seconds, distribution)
    cluster.finish(job)
    ran = {process.attempt.index: process for process in cluster.processes(job)}
    for hand in hands:
        assert len({ran[index].node for index in range(1, 61)[hand]}) == 1
    assert cluster.makespan(job) == pytest.approx(max(sum(seconds[h]) for h in hands), rel=0.01)
    assert cluster.count("steals") == 0


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.slow
def test_a_manager_hands_each_idle_worker_a_batch_without_delay(simulated, batch):
    cluster = simulated(*[2] * 16)
    cluster.world.run(20)
    job = assignment(cluster, [1.0] * 320, "self", batch=batch)
    cluster.finish(job)
    assert cluster.makespan(job) < 10.2
    by_node = defaultdict(set)
    for process in cluster.processes(job):
        by_node[process.node].add(process.attempt.index)
    del by_node[cluster.fabric.view.primary(cluster.client.home_of(job)).name]
    assert cluster.count("stolen") == sum(map(len, by_node.values()))
    assert cluster.count("stolen") / cluster.count("steals") >= batch


@pytest.mark.parametrize("distribution", ["block", "cyclic", "self"])
@pytest.mark.parametrize("name", ["n0", "n1", "n2"])
def test_the_tasks_of_a_lost_worker_or_manager_are_recovered(simulated, distribution, name):
    cluster = simulated(2, 2, 2)
    job = assignment(cluster, [1.0] * 60, distribution, batch=2)
    cluster.world.run(2.5)
    cluster.fabric.hosts[name].crash()
    assert cluster.finish(job, within_s=25).succeeded == 60


@pytest.mark.parametrize("distribution", ["steal", "self"])
def test_a_job_limited_to_one_task_at_a_time_runs_in_order_on_any_cluster(simulated, distribution):
    cluster, seconds = simulated(2, 2, 2, 2), varied(30)
    ordered = assignment(cluster, seconds, distribution, by_size=True, max_running=1)
    plain = cluster.submit(30, 0.1, entry=None, max_running=1)
    cluster.finish(ordered)
    assert cluster.starts(ordered) == [place + 1 for place in largest_first(seconds)]
    assert cluster.starts(plain) == list(range(1, 31))
