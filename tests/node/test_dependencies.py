import itertools

import pytest

from matrix.model.requests import Cancel, Retry
from matrix.model.states import StateCode
from matrix.simulation.fabric.launcher import Behaviour

DIAMOND = {1: [0], 2: [0], 3: [1, 2]}


def fails_once(index):
    return lambda p: Behaviour(1, int(p.attempt.index == index and p.attempt.number == 1))


def steer(cluster, request):
    cluster.do(cluster.client.ask(cluster.client.home_of(request.job), request))


def test_a_failure_skips_only_its_descendants_and_a_retry_revives_them(simulated):
    cluster = simulated(2, 2)
    job = cluster.submit(4, fails_once(2), parents=DIAMOND)
    assert cluster.finish(job).skipped == 1
    assert cluster.codes(job) == [
        StateCode.SUCCEEDED,
        StateCode.FAILED,
        StateCode.SUCCEEDED,
        StateCode.SKIPPED,
    ]
    steer(cluster, Retry(job))
    assert cluster.finish(job).succeeded == 4
    assert [cluster.checker.starts[job, index] for index in (1, 2, 3, 4)] == [1, 2, 1, 1]


def test_a_cancel_reaches_tasks_that_have_no_holder(simulated):
    cluster = simulated(2, 2)
    job = cluster.submit(4, 50, parents=DIAMOND)
    steer(cluster, Cancel(job, position=1))
    cluster.world.run(1)
    assert cluster.codes(job)[1:] == [StateCode.CANCELLED, StateCode.WAITING, StateCode.SKIPPED]


@pytest.mark.parametrize("victim", [None, "n0", "n1", "n2"])
def test_a_chain_that_runs_backwards_through_its_chunks_keeps_its_order(simulated, victim):
    cluster = simulated(1, 1, 1)
    links = [2100, 3, 1500, 1025, 7, 2050]
    parents = {child: [parent] for parent, child in itertools.pairwise(links)}
    job = cluster.submit(
        2101, lambda p: Behaviour(2 * (p.attempt.index - 1 in links)), parents=parents
    )
    cluster.world.run(5)
    if victim:
        cluster.fabric.hosts[victim].crash()
    assert cluster.finish(job).succeeded == 2101
    order = [p.attempt.index - 1 for p in cluster.processes(job) if p.attempt.index - 1 in links]
    assert sorted(order, key=links.index) == order


def test_jobs_wait_for_jobs(simulated):
    cluster = simulated(2, 2)
    first = cluster.submit(2, fails_once(2))
    strict = cluster.submit(2, 1, after=(first,))
    lenient = cluster.submit(2, 1, after_any=(first,))
    assert (cluster.finish(strict).skipped, cluster.finish(lenient).succeeded) == (2, 2)
    assert cluster.span(lenient)[0] > cluster.span(first)[1]
    steer(cluster, Retry(first))
    steer(cluster, Retry(strict))
    assert cluster.finish(strict).succeeded == 2
    assert cluster.span(strict)[0] > cluster.span(first)[1]
