"""Quick tasks are fed and finished in runs, and each still has a fate of its own."""

import pytest

from matrix.model.states import StateCode
from matrix.simulation.fabric.launcher import Behaviour


def test_each_has_its_own_result_among_failures_retries_and_slow_ones(simulated):
    def seconds(index):
        return 0.5 if index % 400 == 0 else 0.0001 * (1 + index % 7)

    def behave(process):
        index, number = process.attempt.index, process.attempt.number
        fails = index % 90 == 0 or (index % 50 == 0 and number == 1)
        return Behaviour(seconds(index), int(fails))

    cluster = simulated(1, 2)
    job = cluster.submit(1000, behave, retries=1)
    assert cluster.finish(job).failed == 11
    assert cluster.count("finished") == 1000
    last = {process.attempt.index: process for process in cluster.processes(job)}
    for index, result in enumerate(cluster.results(job), 1):
        assert result.code == (StateCode.SUCCEEDED if index % 90 else StateCode.FAILED)
        assert result.attempts == (1 if index % 90 and index % 50 else 2)
        assert result.nodes == (last[index].node,)
        assert result.outcome.started == pytest.approx(last[index].started, abs=1e-6)


def test_tasks_that_all_fail_lose_little_time_to_health_checks(simulated):
    cluster = simulated(2, 2)
    jobs = []
    for code in (0, 1):
        jobs.append(cluster.submit(2000, lambda _, code=code: Behaviour(0.002, code)))
        cluster.finish(jobs[-1])
    assert cluster.makespan(jobs[1]) < 1.5 * cluster.makespan(jobs[0])
