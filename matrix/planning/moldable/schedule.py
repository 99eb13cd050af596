"""A schedule, its measures, and how a list of tasks becomes one."""

from collections.abc import Generator, Iterable, Sequence
from heapq import heapify, heappop, heappush
from math import fsum
from typing import NamedTuple

from matrix.formats.plans import PlanTask, Problem

IN_ORDER, OVERTAKING = 1, 32
"""How far down the list to look for a task that fits the free cores."""


class CoreRequest(NamedTuple):
    task: PlanTask
    cores: int
    run_s: float
    longest_s: float


def request(task: PlanTask, cores: int) -> CoreRequest:
    return CoreRequest(task, cores, task.run_s(cores), task.longest_s(cores))


class PlacedTask(NamedTuple):
    request: CoreRequest
    cores: int
    """More than were requested if the task would otherwise overrun the window."""
    start_s: float
    end_s: float


class Schedule(NamedTuple):
    problem: Problem
    placements: list[PlacedTask]
    """In the order of their starts."""
    unplaced: list[CoreRequest]
    loss: float
    """The fraction of the capacity that does no useful work: idle cores and parallel overhead."""
    is_optimal: bool
    """It is proven that no schedule has a lower loss."""

    @property
    def idle(self) -> float:
        busy = fsum(
            placement.cores * (placement.end_s - placement.start_s) for placement in self.placements
        )
        return max(0.0, 1 - busy / self.problem.capacity)

    def plan(self) -> list[tuple[str, int]]:
        return [(placement.request.task.name, placement.cores) for placement in self.placements]

    def requests(self, first: int = 0) -> list[CoreRequest]:
        """The placed tasks from the `first` on, and then the others."""
        return [placement.request for placement in self.placements[first:]] + self.unplaced


Search = Generator[Schedule, None, Schedule]
"""It yields its best schedule after every step."""


def running_at(
    now: float, problem: Problem, placements: Sequence[PlacedTask]
) -> list[tuple[float, int]]:
    """The end and the cores of all that has yet to end, in no order."""
    running = [(one.end_s, one.cores) for one in placements if one.end_s > now]
    return running + [one for one in problem.busy if one[0] > now]


def lay_out(
    problem: Problem,
    requests: Iterable[CoreRequest],
    reach: int,
    *,
    after: Sequence[PlacedTask] = (),
    widen: bool = True,
    fill: bool = False,
) -> Schedule:
    """Whenever cores are free, start the first of the next `reach` tasks that fits them.

    `after` is the beginning of another schedule, to go on from. With IN_ORDER, some list gives an
    optimal schedule: that of its tasks by their starts. With `widen`, a task takes the cores that
    it needs to end in time, and with `fill` those that no other task could use.
    """
    placements, waiting, unplaced = list(after), list(requests), []
    now, latest_end_s = after[-1].start_s if after else problem.opens_s, problem.latest_end_s
    running = running_at(now, problem, after)
    heapify(running)
    free = problem.cores - sum(cores for _, cores in running)
    while waiting:
        for place, wanted in enumerate(waiting[:reach] if free else ()):
            if wanted.cores > free:
                continue
            task, cores, run_s, longest_s = wanted
            if longest_s > (left_s := latest_end_s - now):
                if not widen or task.longest_s(task.widths[-1]) > left_s:
                    unplaced.append(waiting.pop(place))
                    break
                if task.longest_s(min(free, task.widths[-1])) > left_s:
                    continue
                cores = task.widths_within(left_s)[0]
                run_s = task.run_s(cores)
            del waiting[place]
            if fill and cores < free and all(one.cores > free - cores for one in waiting[:reach]):
                _, cores, run_s, _ = wanted = request(task, min(free, task.widths[-1]))
            placements.append(PlacedTask(wanted, cores, now, now + run_s))
            heappush(running, (now + run_s, cores))
            free -= cores
            break
        else:
            # Something runs, since on an empty machine the first task is placed or given up.
            now = running[0][0]
            while running and running[0][0] == now:
                free += heappop(running)[1]
    # An exact sum, so that the same tasks in another order never pass for an improvement.
    work_s = fsum([placement.request.task.serial_s for placement in placements])
    loss = max(0.0, 1 - work_s / problem.capacity)
    return Schedule(problem, placements, unplaced, loss, is_optimal=not (unplaced and loss))
