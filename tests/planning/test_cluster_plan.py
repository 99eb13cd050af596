"""Plans of a job's tasks on one node or several."""

from fractions import Fraction

import pytest

from matrix.model.estimate import Estimate
from matrix.model.resources import CORES, GPUS, MEMORY, Amount, Demand
from matrix.planning.cluster_plan import TOO_LARGE, TOO_LONG, PlanNode, PredictedTask, first_plan
from matrix.report.plans import plan_page

GIB = 1 << 30


def nodes(*cores, **more):
    return [
        PlanNode(f"n{at}", Amount({CORES: each, MEMORY: 8 * GIB, **more}))
        for at, each in enumerate(cores)
    ]


def tasks(count, seconds, name="t", upper_s=None, **demand):
    cpus = demand.get("cpus", 1)
    estimate = Estimate(cpus, seconds, upper_s or seconds, serial=0, is_measured=True)
    return [PredictedTask(f"{name}{at}", Demand(**demand), estimate) for at in range(count)]


def placed(plan):
    return [(node, plan.cores_of(one), one.start_s) for node, one in plan.placements()]


def test_two_nodes_are_not_one_large_machine():
    assert first_plan(tasks(2, 10, cpus=3), nodes(8), 10).placed == 2
    assert first_plan(tasks(4, 10, cpus=3), nodes(5, 5, 2), 10).placed == 2
    moldable = tasks(1, 80, max_cpus=8)
    assert placed(first_plan(moldable, nodes(8), 10)) == [("n0", 8, 0)]
    assert first_plan(moldable, nodes(4, 4), 10).left_out == {"t0": TOO_LONG}


def test_nodes_get_work_in_proportion_to_their_cores():
    plan = first_plan(tasks(12, 10), nodes(2, 4), 100)
    assert {node: len(one.placements) for node, one in plan.schedules.items()} == {"n0": 4, "n1": 8}
    assert (plan.idle, plan.loss, plan.is_optimal) == (pytest.approx(0.8), pytest.approx(0.8), True)


def test_nothing_is_proven_of_tasks_that_were_dealt_out_and_did_not_fit():
    plan = first_plan(tasks(3, 10), nodes(1, 1), 10)
    assert (plan.placed, plan.tasks, plan.is_optimal) == (2, 3, False)


def test_ranks_are_planned_only_where_one_node_has_them_all():
    plan = first_plan(tasks(1, 10, "fits", ranks=3) + tasks(1, 10, ranks=6), nodes(2, 4), 100)
    assert (placed(plan), plan.left_out) == ([("n1", 3, 0)], {"t0": TOO_LARGE})


def test_a_task_must_end_in_time_by_its_upper_bound():
    assert first_plan(tasks(1, 10, upper_s=21), nodes(1), 20).left_out == {"t0": TOO_LONG}


@pytest.mark.parametrize(
    "demand", [{"memory_bytes": 4 * GIB}, {"per_node": Amount.of_gpus(Fraction(1, 2))}]
)
def test_cores_that_idle_for_want_of_memory_or_gpus_count_as_idle(demand):
    plan = first_plan(tasks(3, 10, **demand), nodes(8, **{GPUS: 1}), 20)
    assert placed(plan) == [("n0", 1, 0), ("n0", 1, 0), ("n0", 1, pytest.approx(10))]
    assert plan.idle == pytest.approx(1 - 30 / 160)


@pytest.mark.parametrize("limit", [1, 2, 3, 5, 8])
def test_no_more_run_at_once_than_the_job_allows(limit):
    plan = first_plan(tasks(40, 10), nodes(4, 4, 4), 10, limit)
    assert limit / 2 < plan.placed <= limit


def test_the_page_has_each_node_and_says_why_a_task_is_left_out():
    page = plan_page(first_plan(tasks(2, 10) + tasks(1, 99, "slow"), nodes(1, 1), 10), "", "")
    assert all(words in page for words in (">n0<", ">n1<", "2 of 3", "slow0", TOO_LONG))
