"""Between run queues and the search: the problem that a job's tasks pose, and a plan's effect.

A plan is only data on the task ranges. The chosen tasks get start orders, and the others are
deferred. So cancelling and recovery need not know of it.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from matrix.formats.plans import PlanTask
from matrix.model.records import TaskRange
from matrix.model.states import NoLane
from matrix.node.fill.busy import Busy
from matrix.node.fill.job import MAX_PLANNED, FilledJob
from matrix.node.queues.ranges import position
from matrix.node.queues.run_queue import QueueState, RunQueue, Standing


class QueuedTask(NamedTuple):
    queue: RunQueue
    task: TaskRange
    """A range of one."""


def is_plannable(queue: RunQueue) -> bool:
    is_ready = queue.state is QueueState.READY and queue.standing is Standing.HEALTHY
    return is_ready and queue.need is not None and not queue.spec.restartable


def candidates(queues: Sequence[RunQueue]) -> list[QueuedTask]:
    """The tasks that could start, and then the shortest of the deferred. Empty if too many can."""
    if sum(queue.tasks.count(NoLane.ANY_SLOT) for queue in queues) > MAX_PLANNED:
        return []
    found = (
        QueuedTask(queue, task)
        for lane in (NoLane.ANY_SLOT, NoLane.DEFERRED)
        for queue in queues
        for task in queue.tasks.from_last(lane)
    )
    return list(itertools.islice(found, MAX_PLANNED))


def has_room_to_spare(
    usual: Sequence[tuple[PlanTask, int]], cores: int, busy: Busy, left_s: float
) -> bool:
    """Whether the tasks would end in time at these widths, even if half the cores were to idle."""
    sizes = [(task, min(max(n, task.widths[0]), task.widths[-1])) for task, n in usual]
    core_s = sum(n * task.longest_s(n) for task, n in sizes) + sum(n * end for end, n in busy)
    return not sizes or 2 * core_s / cores + max(task.longest_s(n) for task, n in sizes) <= left_s


def take(queue: RunQueue, tasks: Sequence[TaskRange]) -> list[TaskRange]:
    """Take these single tasks out of the queue. They are no longer deferred."""
    positions = set(map(position, tasks))
    taken = queue.tasks.take_where(lambda one: position(one) in positions, apart=positions)
    return [replace(task, lane=NoLane.ANY_SLOT) for task in taken]


def start_orders_of(planned: Collection[int]) -> dict[int, int]:
    """By position. They are negative, so tasks that come later wait for the next plan.

    They are even, so no two tasks join into a range, into which another plan's task could fall.
    """
    return {at: 2 * number for number, at in enumerate(planned, -len(planned))}


def rearrange(
    queue: RunQueue, tasks: dict[int, PlanTask], start_orders: dict[int, int]
) -> tuple[list[TaskRange], list[TaskRange]]:
    """Take `tasks` out of the queue. Returns the chosen, with their start orders, and the rest."""

    def is_known(some: TaskRange) -> bool:
        return some.lane in (NoLane.ANY_SLOT, NoLane.DEFERRED) and position(some) in tasks

    chosen, others = [], []
    for task in queue.tasks.take_where(is_known, apart=tasks):
        if start_order := start_orders.get(position(task)):
            chosen.append(replace(task, lane=NoLane.ANY_SLOT, start_order=start_order))
        else:
            others.append(task)
    return chosen, others


def planned_width(queue: RunQueue, tasks: TaskRange, free_cores: int) -> int | None:
    """Of a range's first task, if a plan has chosen it. The last tasks share what would idle."""
    fill = queue.fill
    if fill is None or (cores := fill.planned.get(position(tasks))) is None:
        return None
    if queue.startable <= free_cores:
        waiting = (position(task) for task in queue.tasks.from_last())
        wanted = sum(fill.planned.get(at, queue.spec.demand.cpus) for at in waiting)
        cores += max(0, free_cores - wanted) // queue.startable
    return min(cores, fill.widest(queue.spec))


def overtakes(queue: RunQueue, tasks: TaskRange, queues: Iterable[RunQueue]) -> bool:
    """Whether the plan has a task of another of its job's queues start before these."""
    if not (queue.fill and queue.fill.planned):
        return False
    firsts = (next(one.upcoming(), tasks) for one in queues if is_plannable(one))
    return any(first.start_order < tasks.start_order for first in firsts)


def deferred(queue: RunQueue) -> Iterator[TaskRange]:
    return itertools.islice(queue.tasks.from_last(NoLane.DEFERRED), MAX_PLANNED)


def for_idle_cores(queue: RunQueue, fill: FilledJob, cores: int, left_s: float) -> list[TaskRange]:
    """The tasks that the plan has left out, any of which could end in time on so many cores.

    The longest come first.
    """
    if left_s < queue.deferred_s:
        return []
    fitting = [
        task for task in deferred(queue) if fill.cores_in_time(position(task), left_s) <= cores
    ]
    return sorted(fitting, key=lambda task: -fill.tasks[position(task)].serial_s)


def for_thief(
    queue: RunQueue, fill: FilledJob, cores: int, left_s: float, *, is_wary: bool
) -> list[TaskRange]:
    """What a node with so many idle cores may take. It could start each, so none comes back.

    That is half of what the plan has left out. Failing that, it is the last tasks, but only as many
    as would start at once. A thief that `is_wary` gets none whose time is unknown.
    """
    if left_out := for_idle_cores(queue, fill, cores, left_s):
        return left_out[::2]
    taken = []
    for task in itertools.islice(queue.tasks.from_last(), MAX_PLANNED):
        needed = fill.cores_in_time(at := position(task), left_s)
        if at not in fill.tasks and not is_wary:
            needed = queue.spec.demand.cpus
        if (needed := max(needed, fill.planned.get(at, 0))) <= cores:
            taken.append(task)
            cores -= int(needed)
    return taken
