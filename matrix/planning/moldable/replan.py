"""The search as a node uses it: for the time that is left, going on from its last plan."""

from collections.abc import Iterator

from msgspec import Struct

from matrix.formats.plans import Problem
from matrix.planning.moldable.schedule import IN_ORDER, OVERTAKING, lay_out, request, running_at
from matrix.planning.moldable.search import anneal, start

Plan = list[tuple[str, int]]
"""The names and cores of the tasks that are to start, in that order."""


class PlanOrder(Struct, frozen=True):
    id: int
    problem: Problem
    earlier: Plan
    """What is left of the last plan. The node follows it until the answer comes."""
    seconds: float
    """How long the search may take."""
    answer_s: float
    """How soon the answer is expected. What `earlier` starts by then stays as it is."""


def replan(order: PlanOrder) -> Iterator[Plan]:
    """Yields the best plan after every step of the search, and at least once."""
    whole = order.problem
    tasks = {task.name: task for task in whole.tasks}
    requests = [
        request(task, min(max(cores, task.widths[0]), task.widths[-1]))
        for name, cores in order.earlier
        if (task := tasks.get(name))
    ]
    earlier = lay_out(whole, requests, IN_ORDER).placements
    kept = [one for one in earlier if one.start_s < order.answer_s]
    head = [(one.request.task.name, one.cores) for one in kept]
    for name, _ in head:
        del tasks[name]
    busy = tuple(running_at(order.answer_s, whole, kept))
    problem = Problem(whole.cores, whole.window_s, list(tasks.values()), busy, order.answer_s)

    planned = [request(one.request.task, one.cores) for one in earlier[len(kept) :]]
    for one in planned:
        del tasks[one.task.name]
    others = [request(task, task.widths[0]) for task in tasks.values()]
    continued = [lay_out(problem, planned + others, reach) for reach in (IN_ORDER, OVERTAKING)]
    best = min(*continued, start(problem), key=lambda one: one.loss)
    yield (plan := head + best.plan())
    for found in anneal(best, order.id) if best.placements else ():
        if found is not best:
            best, plan = found, head + found.plan()
        yield plan
