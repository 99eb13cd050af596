"""A quick stand-in for the scheduler, by which many draws of run times are compared."""

import math
import operator
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from matrix.model.estimate import Estimate
from matrix.model.resources import CORES, GPUS, MEMORY, Amount
from matrix.planning.forecast import pooled_graph_makespan, pooled_makespan
from matrix.quote.planned import QuotedJob
from matrix.quote.run_times import Draw, KindBasis
from matrix.quote.simulated import PlannedTask

_BETWEEN_S = 0.002
"""From one task's end to the next one's start."""


class QuotedStart(NamedTuple):
    place: int
    cpus: int
    """Per rank."""


class Forecast:
    """Tasks that start in a given order, on nodes that count as one pool."""

    def __init__(
        self,
        job: QuotedJob,
        starts: Sequence[QuotedStart],
        kinds: Sequence[KindBasis],
        node: Amount,
        least_shares: Sequence[float] = (),
    ) -> None:
        """`kinds` are by place, and `least_shares` by spec."""
        self.starts = starts
        self._places = [start.place for start in starts]
        specs = [job.specs[job.tasks[place].spec_id] for place in self._places]
        self._timeouts = [spec.timeout_s or math.inf for spec in specs]
        numbers: dict[tuple[bytes, int], int] = {}
        self._sorts: list[tuple[KindBasis, int]] = []
        """Each kind and count of cores that some task has."""
        self._sort_of: list[int] = []
        for (place, cpus), spec in zip(starts, specs, strict=True):
            key = kinds[place].kind, cpus * (spec.demand.ranks or 1)
            if key not in numbers:
                numbers[key] = len(self._sorts)
                self._sorts.append((kinds[place], key[1]))
            self._sort_of.append(numbers[key])
        self._shares = _shares(job, starts, node, least_shares)
        self._children = _children(job.tasks, self._places)

    def seconds(self, draw: Draw) -> list[float]:
        work, times = draw.work, [kind.time(cpus, draw.serial) for kind, cpus in self._sorts]
        seconds = [
            work[place] * times[sort] + _BETWEEN_S
            for place, sort in zip(self._places, self._sort_of, strict=True)
        ]
        has_timeouts = min(self._timeouts) < math.inf
        return list(map(min, seconds, self._timeouts)) if has_timeouts else seconds

    def timed_out(self, draw: Draw) -> int:
        return sum(map(operator.eq, self.seconds(draw), self._timeouts))

    def node_s(self, seconds: Sequence[float]) -> float:
        """The time that the tasks would take on one node, if they packed perfectly."""
        return float(sum(map(operator.mul, self._shares, seconds)))

    def makespan_s(self, seconds: Sequence[float], nodes: float, shift: int = 0) -> float:
        """The first `shift` tasks start last instead, unless tasks wait for each other."""
        if self._children:
            return pooled_graph_makespan(seconds, self._shares, nodes, self._children)
        shares = self._shares[shift:] + self._shares[:shift]
        return pooled_makespan([*seconds[shift:], *seconds[:shift]], shares, nodes)

    @property
    def mean_share(self) -> float:
        return sum(self._shares) / len(self._shares)

    @property
    def largest_share(self) -> float:
        return max(self._shares)


def _shares(
    job: QuotedJob, starts: Sequence[QuotedStart], node: Amount, least_shares: Sequence[float]
) -> list[float]:
    """The nodes that each task keeps from others, by what it takes most of."""

    @cache
    def share(spec_id: int, cpus: int, memory_bytes: int) -> float:
        spec = job.specs[spec_id]
        demand = replace(spec.demand, cpus=cpus, memory_bytes=memory_bytes)
        least = least_shares[spec_id] if least_shares else 0.0
        if (need := demand.need_alone(node)) is None:
            spanned = (demand.ranks or 1) / demand.ranks_within(node, node)
            return float(max(least, demand.whole_nodes or spanned))
        return max(least, 1 / (node // need) if is_uniform else _largest_part(need, node))

    def memory_of(task: PlannedTask, cpus: int) -> int:
        demand = job.specs[task.spec_id].demand
        if not demand.is_memory_auto:
            return demand.memory_bytes
        predicted = (task.estimate or Estimate(cpus)).on(cpus).upper_bytes or 0
        return min(predicted, node[MEMORY] // (demand.ranks or 1))

    keys = [(job.tasks[at].spec_id, cpus, memory_of(job.tasks[at], cpus)) for at, cpus in starts]
    is_uniform = len(set(keys)) == 1
    return [share(*key) for key in keys]


def _largest_part(need: Amount, node: Amount) -> float:
    parts = [count / node[name] for name, count in need.counts.items() if count and name != GPUS]
    gpus = need.gpu_parts and need.gpu_parts / node.gpu_parts
    return max(need[CORES] / node[CORES], gpus, *parts)


def _children(tasks: Sequence[PlannedTask], places: Sequence[int]) -> list[list[int]]:
    """Each task's children, with all numbered in the order of `places`. Empty if none has any."""
    numbers = {place: number for number, place in enumerate(places)}
    children: list[list[int]] = [[] for _ in places]
    for number, place in enumerate(places):
        for parent in tasks[place].parents:
            if parent in numbers:
                children[numbers[parent]].append(number)
    return children if any(children) else []
