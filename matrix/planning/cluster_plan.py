"""A plan for one node or several. A task never spans nodes, so each node has its own schedule."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from heapq import heapreplace
from math import fsum
from typing import NamedTuple

from matrix.formats.plans import PlanTask, Problem
from matrix.model.estimate import Estimate
from matrix.model.resources import CORES, Amount, Demand
from matrix.planning.moldable.schedule import PlacedTask, Schedule
from matrix.planning.moldable.search import start
from matrix.planning.moldable.sizes import TaskSizes

TOO_LARGE = "no one node is large enough"
TOO_LONG = "the upper bound of the run time exceeds the window"


class PlanNode(NamedTuple):
    name: str
    capacity: Amount
    cpu_model: str = ""


class PredictedTask(NamedTuple):
    name: str
    demand: Demand
    estimate: Estimate


@dataclass(frozen=True)
class ClusterPlan:
    schedules: Mapping[str, Schedule]
    """By node."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """By name, why each task is in no node's schedule, not even as unplaced."""
    sizes: Mapping[str, tuple[TaskSizes, int]] = field(default_factory=dict)
    """By name, each task's sizes and its ranks. Empty if the plan is of a file, not of a job."""

    @property
    def tasks(self) -> int:
        return len(self.left_out) + sum(len(one.problem.tasks) for one in self.schedules.values())

    @property
    def placed(self) -> int:
        return sum(len(one.placements) for one in self.schedules.values())

    @property
    def is_optimal(self) -> bool:
        """A task that is unplaced on one node might have fitted another."""
        schedules = self.schedules.values()
        is_divided = len(schedules) > 1 and any(one.unplaced for one in schedules)
        return not is_divided and all(one.is_optimal for one in schedules)

    @property
    def idle(self) -> float:
        busy = (self.cores_of(one) * (one.end_s - one.start_s) for _, one in self.placements())
        return max(0.0, 1 - fsum(busy) / self._capacity)

    @property
    def loss(self) -> float:
        lost = (one.loss * one.problem.capacity for one in self.schedules.values())
        return fsum(lost) / self._capacity

    @property
    def _capacity(self) -> float:
        return fsum(one.problem.capacity for one in self.schedules.values())

    def placements(self) -> list[tuple[str, PlacedTask]]:
        """With their nodes, in the order of their starts."""
        found = ((node, one) for node, some in self.schedules.items() for one in some.placements)
        return sorted(found, key=lambda pair: pair[1].start_s)

    def unplaced(self) -> Iterator[PlanTask]:
        return (one.task for schedule in self.schedules.values() for one in schedule.unplaced)

    def cores_of(self, placement: PlacedTask) -> int:
        """Those that the task uses. A schedule may keep more for it, for its share of memory."""
        if (name := placement.request.task.name) not in self.sizes:
            return placement.cores
        sizes, ranks = self.sizes[name]
        return sizes.width_for(placement.cores) * ranks


@dataclass
class _Sort:
    """Nodes that are alike."""

    node: PlanNode
    least_cores: int
    loads: list[tuple[float, int]] = field(default_factory=list)
    """A heap of each node's work in seconds, with its place among all the nodes."""


def first_plan(
    tasks: Sequence[PredictedTask],
    nodes: Sequence[PlanNode],
    window_s: float,
    max_running: int | None = None,
) -> ClusterPlan:
    """Deals the tasks out, the largest first, each to the node that then has the least to do."""
    nodes = sorted(nodes, key=lambda node: -node.capacity[CORES])[:max_running]
    sorts = _sorts(nodes, max_running)
    dealt: list[list[PlanTask]] = [[] for _ in nodes]
    left_out, sizes = {}, {}
    for task in sorted(tasks, key=_work_s, reverse=True):
        able = [(sort, *sized) for sort in sorts if (sized := _sized(task, sort, window_s))]
        if not (in_time := [one for one in able if one[2].widths]):
            left_out[task.name] = TOO_LONG if able else TOO_LARGE
            continue
        sort, its_sizes, planned = min(in_time, key=lambda one: _load_with(one[0], one[2]))
        _, place = sort.loads[0]
        heapreplace(sort.loads, (_load_with(sort, planned), place))
        dealt[place].append(planned)
        sizes[task.name] = its_sizes, task.demand.ranks or 1
    schedules = {
        node.name: start(Problem(node.capacity[CORES], window_s, some))
        for node, some in zip(nodes, dealt, strict=True)
    }
    return ClusterPlan(schedules, left_out, sizes)


def _sorts(nodes: Sequence[PlanNode], max_running: int | None) -> list[_Sort]:
    """Under `--jobs`, each node gets its part of the limit, and tasks count as wide enough."""
    sorts: dict[object, _Sort] = {}
    for place, node in enumerate(nodes):
        least_cores = 1
        if max_running:
            at_once = max_running // len(nodes) + (place < max_running % len(nodes))
            least_cores = node.capacity[CORES] // (at_once + 1) + 1
        key = frozenset(node.capacity.counts.items()), node.cpu_model, least_cores
        sorts.setdefault(key, _Sort(node, least_cores)).loads.append((0.0, place))
    return list(sorts.values())


def _work_s(task: PredictedTask) -> float:
    return (task.estimate.seconds or 0) * task.estimate.cpus * (task.demand.ranks or 1)


def _sized(task: PredictedTask, sort: _Sort, window_s: float) -> tuple[TaskSizes, PlanTask] | None:
    _, capacity, cpu_model = sort.node
    if task.demand.need_alone(capacity) is None:
        return None
    sizes = TaskSizes(task.demand, task.estimate, capacity, cpu_model, least_cores=sort.least_cores)
    return sizes, sizes.plan_task(task.name, window_s)


def _load_with(sort: _Sort, task: PlanTask) -> float:
    cores = task.widths[0]
    return sort.loads[0][0] + task.run_s(cores) * cores / sort.node.capacity[CORES]
