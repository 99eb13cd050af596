"""`update`, `hold` and `release`, on the production scheduler in virtual time."""

import pytest

from matrix.model.job import Limits
from matrix.model.launcher_messages import BACKLOG_S
from matrix.model.overrides import Change
from matrix.model.requests import Override, PollOverrides
from matrix.model.resources import MEMORY


def change(cluster, job, **fields):
    """Returns the time from which the change binds."""
    ask, home = cluster.client.ask, cluster.client.home_of(job)
    cluster.do(ask(home, Override(job, Change(**fields))))
    assert cluster.do(ask(home, PollOverrides(job)))
    cluster.world.run(BACKLOG_S)
    return cluster.world.now


def most_at_once(cluster, job, since):
    """At the moments when a task starts."""
    spans = [(p.started, ended, p.attempt.index) for p, ended in cluster.checker.history[job]]
    moments = [started for started, _, _ in spans if started > since]
    return max(len({n for began, end, n in spans if began <= at < end}) for at in moments)


@pytest.mark.parametrize(
    ("tasks", "seconds", "demand"), [(30, 2.0, {}), (3000, 0.01, {}), (8, 2.0, {"ranks": 3})]
)
def test_a_held_job_starts_nothing_and_kills_nothing(simulated, tasks, seconds, demand):
    cluster = simulated(2, 2, 2)
    job = cluster.submit(tasks, seconds, demand=demand)
    cluster.world.run(1)
    held = change(cluster, job, is_held=True)
    cluster.finish(cluster.submit(1, 10.0))
    assert 0 < len(cluster.starts(job)) < tasks
    assert max(process.started for process in cluster.processes(job)) < held
    assert {one.reason for one in cluster.queued(job)} == {"`matrix release 1`: the job is held"}
    change(cluster, job, is_held=False)
    assert cluster.finish(job).succeeded == tasks
    assert set(cluster.checker.starts.values()) == {1}


def test_a_hold_outlives_a_node(simulated):
    cluster = simulated(1, 1, 1)
    job = cluster.submit(9, 3.0)
    cluster.world.run(1)
    change(cluster, job, is_held=True)
    cluster.fabric.kill(cluster.fabric.up[-1])
    cluster.world.run(30)
    assert len(cluster.starts(job)) == 3
    change(cluster, job, is_held=False)
    assert cluster.finish(job).succeeded == 9


@pytest.mark.parametrize("seconds", [0.02, 1.0])
@pytest.mark.parametrize(("before", "after"), [(None, 2), (6, 3), (1, 7)])
def test_a_new_limit_on_running_tasks_is_kept_and_reached(simulated, seconds, before, after):
    cluster = simulated(3, 3, 3)
    job = cluster.submit(int(30 / seconds**0.8), seconds, max_running=before)
    cluster.checker.changed_limits.add(job)
    cluster.world.run(0.5)
    since = change(cluster, job, max_running=after)
    assert cluster.finish(job).has_succeeded
    assert most_at_once(cluster, job, since) == after


def test_a_raised_priority_goes_ahead_of_an_earlier_job(simulated):
    cluster = simulated(1, 1)
    first, second = cluster.submit(20, 1.0), cluster.submit(4, 1.0)
    change(cluster, second, priority=1)
    cluster.finish(first)
    assert cluster.span(second)[1] < cluster.span(first)[1] - 5


@pytest.mark.parametrize("seconds", [0.02, 1.0])
def test_more_memory_is_reserved_for_the_tasks_that_start_later(simulated, seconds):
    cluster = simulated({"cores": 4, MEMORY: 100})
    job = cluster.submit(int(16 / seconds**0.8), seconds, demand={"memory_bytes": 10})
    cluster.world.run(0.3)
    since = change(cluster, job, limits=Limits(memory_bytes=50))
    assert cluster.finish(job).has_succeeded
    later = [one for one in cluster.processes(job) if one.started > since]
    assert {one.spec.demand.memory_bytes for one in later} == {50}
    assert most_at_once(cluster, job, since + seconds) == 2


def test_more_memory_moves_tasks_to_the_node_that_has_it(simulated):
    cluster = simulated({"cores": 2, MEMORY: 40}, {"cores": 1, MEMORY: 100})
    job = cluster.submit(12, 1.0)
    cluster.world.run(0.3)
    since = change(cluster, job, limits=Limits(memory_bytes=50))
    assert cluster.finish(job).has_succeeded
    assert {one.node for one in cluster.processes(job) if one.started > since} == {"n1"}


def test_a_gang_takes_a_new_timeout_for_its_next_task(simulated):
    cluster = simulated(2, 2)
    job = cluster.submit(3, 5.0, demand={"ranks": 4})
    cluster.world.run(1)
    change(cluster, job, limits=Limits(timeout_s=2.0))
    summary = cluster.finish(job)
    assert (summary.succeeded, summary.failed) == (1, 2)
