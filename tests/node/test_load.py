"""What a node tells a survey of the work that it holds."""

from random import Random

import pytest

from matrix.model.estimate import Estimate
from matrix.model.job import CHUNK_TASKS
from matrix.node.load import LoadMeter
from matrix.node.queues import queued_work
from matrix.node.queues.inputs import InputCache
from matrix.planning.ordering import largest_first, start_orders_of
from matrix.simulation.fabric.launcher import Behaviour

GIB = 1 << 30
WAITING = {"demand": {"cpus": 2}, "eligibility": {"is_queued": True}}
"""No such task starts on a node of one core."""


def surveyor(cluster):
    """Returns a function that gives the node's one group, or None while that is left out."""
    [host] = cluster.fabric.up
    meter = LoadMeter(host.node.peers, host.node.queues, host.node.attempts)

    def survey(*, is_stopping=False):
        found = []
        host.shell.event(lambda: found.extend(meter.groups(is_stopping=is_stopping)))
        cluster.world.run(1)
        return found[0] if found else None

    return survey


def first_answer(survey):
    return next(filter(None, (survey() for _ in range(4))))


def work_s(classes):
    return sum(one.tasks * one.seconds for one in classes)


def skewed(tasks):
    random = Random(1)
    return [random.lognormvariate(3, 1.5) for _ in range(tasks)]


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or real(*arguments))
    return calls


def test_the_work_of_a_queue_of_several_chunks_is_exact(simulated):
    cluster, seconds = simulated(1), skewed(2 * CHUNK_TASKS + 7)
    cluster.submit(len(seconds), 1, estimates=[Estimate(2, one) for one in seconds], **WAITING)
    classes = first_answer(surveyor(cluster)).queued_classes
    assert work_s(classes) == pytest.approx(sum(seconds))
    assert max(one.longest_s for one in classes) == max(seconds)
    assert len(classes) < 20


@pytest.mark.slow
@pytest.mark.parametrize("order", ["given", "longest"])
def test_a_long_queue_is_sampled_and_not_read_again_while_it_waits(simulated, monkeypatch, order):
    monkeypatch.setattr(queued_work, "SAMPLED_CHUNKS", 4)
    cluster, seconds = simulated(1), skewed(12 * CHUNK_TASKS)
    seconds[0] = 30_000  # In a chunk that is not sampled.
    orders = start_orders_of(largest_first(seconds)) if order == "longest" else ()
    estimates = [Estimate(2, one) for one in seconds]
    cluster.submit(len(seconds), 1, estimates=estimates, start_orders=orders, **WAITING)
    cluster.world.run(5)
    fetched = calls_of(monkeypatch, InputCache, "put")
    read = calls_of(monkeypatch, queued_work, "class_of")
    survey = surveyor(cluster)
    classes = first_answer(survey).queued_classes
    assert work_s(classes) == pytest.approx(sum(seconds), rel=0.1)
    assert max(one.longest_s for one in classes) == 30_000
    for _ in range(15):
        survey()
    assert len(fetched) <= queued_work.SAMPLED_CHUNKS + 2
    assert len(read) == queued_work.SAMPLED_CHUNKS * CHUNK_TASKS + 1


def test_the_work_follows_a_queue_as_its_long_tasks_leave(simulated):
    cluster, seconds = simulated(1), [20, 20, 1, 1, 1]
    estimates = [Estimate(1, one) for one in seconds]
    cluster.submit(5, lambda p: Behaviour(seconds[p.attempt.index - 1]), estimates=estimates)
    survey = surveyor(cluster)
    cluster.world.run(5)
    load = survey()
    assert work_s(load.queued_classes + load.running_classes) == pytest.approx(38, abs=0.5)
    cluster.world.run(24)
    load = survey()
    assert work_s(load.queued_classes + load.running_classes) == pytest.approx(13, abs=0.5)


def test_a_task_that_is_overdue_is_no_reason_to_let_the_others_wait(simulated):
    cluster = simulated(1)
    cluster.submit(1, 100, estimates=[Estimate(1, 5)])
    cluster.world.run(50)
    [overdue] = surveyor(cluster)().running_classes
    assert (overdue.seconds, overdue.longest_s) == (pytest.approx(45, abs=0.5), 0)


def test_the_tasks_of_a_stopping_node_count_in_full(simulated):
    cluster = simulated(1)
    cluster.submit(1, 100, estimates=[Estimate(1, 100)])
    cluster.world.run(50)
    load = surveyor(cluster)(is_stopping=True)
    assert (work_s(load.queued_classes), load.running_classes) == (100, [])


@pytest.mark.parametrize(("is_auto", "reserved"), [(True, 3 * GIB), (False, 0)])
def test_predicted_memory_counts_only_where_it_is_reserved(simulated, is_auto, reserved):
    cluster, demand = simulated(1), {"cpus": 2, "max_cpus": 8, "is_memory_auto": is_auto}
    estimates = [Estimate(6, 100, upper_bytes=3 * GIB)]
    cluster.submit(9, 1, estimates=estimates, timeout_s=60, **WAITING | {"demand": demand})
    [only] = first_answer(surveyor(cluster)).queued_classes
    assert (only.tasks, only.cpus, only.memory_bytes, only.seconds) == (9, 6, reserved, 60)


def test_work_is_a_sum_of_means_and_not_of_typical_times(simulated):
    cluster = simulated(1)
    cluster.submit(10, 1, estimates=[Estimate(2, 10, mean_factor=3)], **WAITING)
    assert work_s(first_answer(surveyor(cluster)).queued_classes) == pytest.approx(300)
