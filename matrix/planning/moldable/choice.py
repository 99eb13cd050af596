"""For more work than fits: which of the large tasks to run, so that the others fill the gaps.

A change of order seldom finds that, as a large task comes early, and upsets all that follows it.
"""

from random import Random

from matrix.formats.plans import Problem
from matrix.planning.moldable.schedule import (
    OVERTAKING,
    CoreRequest,
    Schedule,
    Search,
    lay_out,
    request,
)

_LARGE = 0.5
"""A large task has the core-seconds of this share of the window on one core."""
_OPTIONS = (None, 0, 1)
"""A large task is left out, or gets so many more cores than it must."""
_STEPS = 400
_HEAT = 0.01
"""The rise in loss that a step may well accept."""

_Choice = dict[int, int | None]
"""By a task's place, its option. Any other task is as narrow as it can be."""


def choose(best: Schedule, random: Random) -> Search:
    """Begins with the tasks that waste least of their cores, and changes one or two at a time."""
    problem = best.problem
    narrow = [request(task, task.widths[0]) for task in problem.tasks]
    large = [at for at, one in enumerate(narrow) if _core_s(one) >= _LARGE * problem.window_s]
    surplus = _most_wasteful(problem, narrow)
    choice: _Choice = dict.fromkeys(at for at in surplus if narrow[at].cores > 1)
    current = _schedule(problem, narrow, choice)
    for _ in range(min(_STEPS, len(large) * len(_OPTIONS) ** min(len(large), 4) + 1)):
        yield (best := min(best, current, key=lambda one: one.loss))
        if best.is_optimal or not large:
            break
        changed = random.choices(large, k=random.randint(1, 3))
        other = choice | {at: random.choice(_OPTIONS) for at in changed}
        found = _schedule(problem, narrow, other)
        if found.loss - current.loss <= _HEAT * random.expovariate(1):
            choice, current = other, found
    return best


def _schedule(problem: Problem, narrow: list[CoreRequest], choice: _Choice) -> Schedule:
    """The longest start first. Those that are left out still start if there is room at last."""
    chosen, others = [], []
    for at, one in enumerate(narrow):
        if (more := choice.get(at, 0)) is None:
            others.append(one)
        else:
            is_wider = more and one.cores + more in one.task.widths
            chosen.append(request(one.task, one.cores + more) if is_wider else one)
    return lay_out(problem, sorted(chosen, key=lambda one: -one.run_s) + others, OVERTAKING)


def _most_wasteful(problem: Problem, requests: list[CoreRequest]) -> set[int]:
    """The places of the requests for which the more efficient ones leave no core-seconds."""
    free_s = problem.cores * (problem.window_s - problem.opens_s)
    free_s -= sum(n * (min(end_s, problem.window_s) - problem.opens_s) for end_s, n in problem.busy)
    waste = [round(_core_s(one) / one.task.serial_s, 6) for one in requests]
    left_out = set()
    for at in sorted(range(len(requests)), key=waste.__getitem__):
        if _core_s(requests[at]) <= free_s:
            free_s -= _core_s(requests[at])
        else:
            left_out.add(at)
    return left_out


def _core_s(one: CoreRequest) -> float:
    return one.cores * one.run_s
