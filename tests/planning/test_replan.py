"""The search as a node uses it, and the tasks that it is given."""

import asyncio
import math
from itertools import islice
from random import Random

import pytest

from matrix.daemon import searches
from matrix.formats.plans import PlanTask, Problem
from matrix.model.estimate import Estimate
from matrix.model.resources import CORES, GPUS, MEMORY, Amount, Demand
from matrix.planning.moldable.replan import PlanOrder, replan
from matrix.planning.moldable.search import anneal, start
from matrix.planning.moldable.sizes import TaskSizes

NODE = Amount({CORES: 16, MEMORY: 1600, GPUS: 4})


def task(name, serial_s, most=1, serial=0.0, bound=None):
    return PlanTask(name, serial_s, serial, range(1, most + 1), bound)


def best(problem, earlier=(), answer_s=0.0):
    *_, plan = islice(replan(PlanOrder(1, problem, list(earlier), 1, answer_s)), 200)
    return plan


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_followed_in_order_ends_in_time_even_by_each_tasks_bound(seed):
    draw = Random(seed)
    works = [draw.lognormvariate(2, 1) for _ in range(draw.randint(1, 25))]
    tasks = [task(f"t{n}", s, 4, 0.1, (0.15 * s, s)).within(30) for n, s in enumerate(works)]
    tasks = {one.name: one for one in tasks if one.widths}
    busy = ((draw.uniform(0, 30), 1), (draw.uniform(0, 30), 2))
    earlier = [(name, 2) for name in draw.sample(sorted(tasks), len(tasks) // 2)]
    plan = best(Problem(4, 30, list(tasks.values()), busy), earlier, draw.choice((0.0, 4.0)))
    free_at, now = sorted([0, *(end for end, cores in busy for _ in range(cores))]), 0
    assert len(dict(plan)) == len(plan)
    for name, cores in plan:
        now = max(now, free_at[cores - 1])
        assert now + tasks[name].longest_s(cores) <= 30 + 1e-9
        free_at = sorted([now + tasks[name].run_s(cores)] * cores + free_at[cores:])


def test_what_starts_before_the_answer_stays_as_it_is():
    problem = Problem(1, 11, [task("small", 2), task("large", 10)])
    assert best(problem, [("small", 1)]) == [("large", 1)]
    assert best(problem, [("small", 1)], answer_s=0.5) == [("small", 1)]


def test_nothing_is_planned_on_cores_that_stay_busy():
    assert best(Problem(2, 10, [task("a", 2), task("b", 3)], busy=((9, 2),))) == []


def test_with_more_work_than_fits_the_search_soon_prefers_tasks_that_waste_nothing():
    wasteful = [task(f"w{n}", 30, 8, 0.2).within(10) for n in range(5)]
    problem = Problem(8, 10, [*wasteful, *(task(f"t{n}", 5) for n in range(16))])
    assert min(one.loss for one in islice(anneal(start(problem), 0), 25)) == 0


@pytest.mark.parametrize(
    ("demand", "more", "widths"),
    [
        (Demand(max_cpus=8), {}, range(1, 9)),
        (Demand(max_cpus=64), {"upper_bytes": 300, "core_bytes": 50}, range(5, 17)),
        (
            Demand(max_cpus=64),
            {"upper_bytes": 120, "core_bytes": 120, "is_growth_feared": True},
            range(2, 17),
        ),
        (Demand(max_cpus=8, per_node=Amount({GPUS: 1})), {}, range(4, 9)),
        (Demand(max_cpus=2, memory_bytes=800), {}, range(8, 9)),
        (Demand(memory_bytes=250), {}, range(3, 4)),
        (Demand(ranks=3), {}, range(3, 4)),
    ],
)
def test_a_task_counts_as_its_largest_share_of_the_node(demand, more, widths):
    estimate = Estimate(1, 100, 120, serial=0.2, is_measured=True, **more)
    sizes = TaskSizes(demand, estimate, NODE)
    planned = sizes.plan_task("a", math.inf)
    assert planned.widths == widths
    for cores in widths:
        there = estimate.on(min(cores, demand.max_cpus or 1))
        assert planned.run_s(cores) == pytest.approx(there.seconds)
        assert planned.longest_s(cores) == pytest.approx(there.upper_s)


def test_a_task_that_may_need_more_than_a_nodes_memory_gets_all_its_cores():
    sizes = TaskSizes(Demand(max_cpus=64), Estimate(1, 100, 120, 2 * NODE[MEMORY]), NODE)
    assert sizes.width_for(NODE[CORES]) == NODE[CORES]


def test_the_work_of_a_task_of_one_width_is_its_time_on_one_core():
    estimate = Estimate(4, 62.5, 70, serial=0.5, is_measured=True)
    planned = TaskSizes(Demand(cpus=4), estimate, NODE).plan_task("a", math.inf)
    assert (planned.serial_s, planned.run_s(4)) == pytest.approx((100, 62.5))


def search_in_a_process(order):
    async def main():
        answer = asyncio.get_running_loop().create_future()
        searches.start_search(order, answer.set_result)
        return await answer

    return asyncio.run(main())


def test_a_daemon_searches_in_another_process_and_survives_its_failure(monkeypatch, caplog):
    order = PlanOrder(1, Problem(4, 10, [task("a", 30, 4).within(10)]), [], 0.01, 0)
    assert search_in_a_process(order) == [("a", 3)]
    monkeypatch.setattr(searches, "python", lambda _: ["false"])
    assert search_in_a_process(order) is None
    assert "without a plan" in caplog.text
