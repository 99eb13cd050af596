"""A schedule, its measures, and how a list of tasks becomes one."""

from collections.abc import Iterable, Sequence
from heapq import heapify, heappop, heappush
from math import fsum
from typing import NamedTuple

from matrix.formats.plans import Problem, Task

IN_ORDER, OVERTAKING = 1, 32
"""How far down the list to look for a task that fits the free cores."""


class Request(NamedTuple):
    task: Task
    cores: int
    run_s: float


def request(task: Task, cores: int) -> Request:
    return Request(task, cores, task.run_s(cores))


class Placement(NamedTuple):
    request: Request
    cores: int
    """More than requested if the task would otherwise overrun the window."""
    start_s: float
    end_s: float


class Schedule(NamedTuple):
    problem: Problem
    slots: list[Placement]
    """In the order of their starts."""
    unplaced: list[Request]
    loss: float
    """The share of the capacity that does no useful work: idle cores and parallel overhead."""
    is_optimal: bool
    """It is proven that no schedule has a lower loss."""

    @property
    def idle(self) -> float:
        busy = fsum(slot.cores * (slot.end_s - slot.start_s) for slot in self.slots)
        return max(0.0, 1 - busy / self.problem.capacity)

    def requests(self, first: int = 0) -> list[Request]:
        """The placed tasks from the `first` on, and then the others."""
        return [slot.request for slot in self.slots[first:]] + self.unplaced


def lay_out(
    problem: Problem,
    requests: Iterable[Request],
    reach: int,
    *,
    after: Sequence[Placement] = (),
    widen: bool = True,
    fill: bool = False,
) -> Schedule:
    """Whenever cores are free, start the first of the next `reach` tasks that fits them.

    `after` is the beginning of another schedule, to go on from. With IN_ORDER, some list gives an
    optimal schedule: that of its tasks by their starts. With `widen`, a task takes the cores that
    it needs to end in time, and with `fill` those that no other task could use.
    """
    slots, waiting, unplaced = list(after), list(requests), []
    now, latest_end_s = after[-1].start_s if after else 0.0, problem.latest_end_s
    running = [(slot.end_s, slot.cores) for slot in after if slot.end_s > now]
    heapify(running)
    free = problem.cores - sum(cores for _, cores in running)
    while waiting:
        for place, wanted in enumerate(waiting[:reach] if free else ()):
            if wanted.cores > free:
                continue
            task, cores, run_s = wanted
            if run_s > (left_s := latest_end_s - now):
                if not widen or task.run_s(task.widths[-1]) > left_s:
                    unplaced.append(waiting.pop(place))
                    break
                if task.run_s(min(free, task.widths[-1])) > left_s:
                    continue
                cores = task.widths_within(left_s)[0]
                run_s = task.run_s(cores)
            del waiting[place]
            if fill and cores < free and all(one.cores > free - cores for one in waiting[:reach]):
                _, cores, run_s = wanted = request(task, min(free, task.widths[-1]))
            slots.append(Placement(wanted, cores, now, now + run_s))
            heappush(running, (now + run_s, cores))
            free -= cores
            break
        else:
            # Something runs, since on an empty machine the first task is placed or given up.
            now = running[0][0]
            while running and running[0][0] == now:
                free += heappop(running)[1]
    # An exact sum, so that the same tasks in another order never pass for an improvement.
    work_s = fsum([slot.request.task.serial_s for slot in slots])
    loss = max(0.0, 1 - work_s / problem.capacity)
    return Schedule(problem, slots, unplaced, loss, is_optimal=not (unplaced and loss))
