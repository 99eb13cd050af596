"""Local search over the order and the widths of the tasks.

A search yields its best schedule after every step and never reads a clock. So a seed fixes every
step, and the caller's time limit only decides how many are taken.
"""

import math
from collections import deque
from itertools import cycle, islice
from random import Random

from matrix.formats.plans import Problem
from matrix.planning.moldable.choice import choose
from matrix.planning.moldable.schedule import (
    IN_ORDER,
    OVERTAKING,
    Schedule,
    Search,
    lay_out,
    request,
    running_at,
)

_ROUNDS = ((0.04, 0.0), (0.15, 0.0), (0.1, 0.5))
"""Rounds cycle through these pairs: the first temperature, and how often to fill idle cores.

A temperature is in units of the mean task's work. Filling finds tight fits that narrow tasks hide,
and hides others, so only some rounds do it.
"""
_COLD = 0.02
_ROUND_STEPS = 1000
_CREDIT = 0.9
"""The credit for a task that almost fits. It is below 1, so that placing the task is better."""
_TAIL = 12
"""How many of the last tasks to start decide how ragged the end of the window is."""


def start(problem: Problem) -> Schedule:
    """Returns a first schedule: each task as narrow as it can be, and the largest first."""
    tasks = sorted(problem.tasks, key=lambda task: -task.serial_s)
    requests = [request(task, task.widths[0]) for task in tasks]
    return lay_out(problem, requests, OVERTAKING, widen=False)


def climb(best: Schedule) -> Search:
    """Gives one task after another one more core, for as long as that lowers the loss."""
    candidates = deque(reversed(best.requests()))
    while candidates and not best.is_optimal:
        old = candidates.popleft()
        if old.cores + 1 in old.task.widths:
            new = request(old.task, old.cores + 1)
            requests = [new if one is old else one for one in best.requests()]
            if (wider := lay_out(best.problem, requests, OVERTAKING)).loss < best.loss:
                best = wider
                candidates.append(new)
            yield best
    return best


def anneal(best: Schedule, seed: int) -> Search:
    """Climb, choose among the large tasks, and then cool from the best schedule again and again."""
    best = yield from climb(best)
    random = Random(seed)
    if not best.is_optimal and (chosen := (yield from choose(best, random))) is not best:
        best = yield from climb(chosen)
    # Bounded, so that a handful of tasks need not use up the time.
    for heat, filling in islice(cycle(_ROUNDS), len(best.problem.tasks) ** 4 // 5):
        if best.is_optimal:
            break
        best = yield from _cool(best, heat, filling, random)
    return best


def _cool(best: Schedule, heat: float, filling: float, random: Random) -> Search:
    current, energy, tasks = best, _energy(best), best.problem.tasks
    mean_task = sum(task.serial_s for task in tasks) / len(tasks) / best.problem.capacity
    for step in range(_ROUND_STEPS):
        progress = step / _ROUND_STEPS
        temperature = mean_task * heat * (_COLD / heat) ** progress
        # An early change upsets all that follows it, so the schedule freezes from the front.
        placed = len(current.placements)
        span = placed * min(1, _TAIL / placed) ** progress
        kept = placed - 1 - int(span * random.random())
        other = _neighbour(current, kept, random, fill=random.random() < filling)
        other_energy = _energy(other) if other.placements else math.inf
        if other_energy - energy <= temperature * random.expovariate(1):
            current, energy = other, other_energy
        if other.loss < best.loss:
            best = other
        yield best
        if best.is_optimal:
            break
    return best


def _neighbour(schedule: Schedule, kept: int, random: Random, *, fill: bool) -> Schedule:
    """Keeps the first `kept` placements, and changes which task comes next, or how wide it is."""
    rest = schedule.requests(kept)
    other, move = random.randrange(1, len(rest)), random.random()
    if move < 0.4:
        rest[0], rest[other] = rest[other], rest[0]
    elif move < 0.55:
        rest.insert(0, rest.pop(other))
    elif move < 0.7:
        rest.insert(other, rest.pop(0))
    if move >= 0.7 or random.random() < 0.2:
        task = rest[0].task
        # Mostly narrow, which wastes least.
        rest[0] = request(task, task.widths[int(len(task.widths) * random.random() ** 3)])
    # Overtaking leaves few gaps, but the optimum may need cores to wait for a wide task.
    reach = IN_ORDER if random.random() < 0.2 else OVERTAKING
    return lay_out(schedule.problem, rest, reach, after=schedule.placements[:kept], fill=fill)


def _energy(schedule: Schedule) -> float:
    """The loss, less credit for the part of an unplaced task that would fit at the end.

    The loss alone moves by whole tasks, and so cannot tell a near miss from a hopeless one.
    """
    problem, now = schedule.problem, schedule.placements[-1].start_s
    running = sorted(running_at(now, problem, schedule.placements))
    free, credit_s = problem.cores - sum([cores for _, cores in running]), 0.0
    for at, cores in [(now, 0), *running]:
        free += cores
        for task, _, _, _ in schedule.unplaced[:3]:
            if free >= task.widths[0]:
                share = (problem.window_s - at) / task.longest_s(min(free, task.widths[-1]))
                credit_s = max(credit_s, min(1, share) * task.serial_s)
    return schedule.loss - _CREDIT * credit_s / problem.capacity
