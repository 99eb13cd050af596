"""How much memory a job's tasks need, each and on a node."""

from collections.abc import Sequence
from functools import cache
from statistics import fmean, pstdev
from typing import NamedTuple

from msgspec.structs import replace

from matrix.model.resources import MEMORY, Amount
from matrix.quote.forecast import Start
from matrix.quote.planned import PlannedJob
from matrix.quote.run_times import KnownTask

SIGMAS = 3


class MemoryNeed(NamedTuple):
    task_bytes: int
    """The largest upper bound of any task, for each rank."""
    node_bytes: int
    """What the tasks that run together on a node would reserve, or else use at most."""
    over_limit: int
    """How many tasks have an upper bound above their `--mem`."""


def memory_need(
    job: PlannedJob, known: Sequence[KnownTask], starts: Sequence[Start], node: Amount
) -> MemoryNeed | None:
    """None if no run's memory was measured, as happens with the shortest."""

    @cache
    def ranks_on_node(spec_id: int, cpus: int) -> int:
        """How many ranks a node holds if all its tasks are like this one."""
        spec = job.specs[spec_id]
        demand = replace(spec.demand, cpus=cpus)
        if (need := demand.need_alone(node)) is None:
            return demand.ranks_within(node, node)
        return (demand.ranks or 1) * min(node // need, spec.max_running or len(starts), len(starts))

    uppers: list[int] = []
    over_limit = 0
    by_sort: dict[tuple[int, int], list[int]] = {}
    for place, cpus in starts:
        task = job.tasks[place]
        demand = job.specs[task.spec_id].demand
        estimate = task.estimate or known[place].measured.estimate(cpus, demand.ranks or 1)
        if upper := estimate.on(cpus).upper_bytes:
            uppers.append(upper)
            over_limit += 0 < demand.memory_bytes < upper
            by_sort.setdefault((task.spec_id, cpus), []).append(demand.memory_bytes or upper)
    if not uppers:
        return None
    loads = []
    for (spec_id, cpus), sizes in by_sort.items():
        load = _together(sizes, ranks_on_node(spec_id, cpus))
        loads.append(min(load, node[MEMORY]) if job.specs[spec_id].demand.is_memory_auto else load)
    return MemoryNeed(max(uppers), max(loads), over_limit)


def _together(sizes: Sequence[int], count: int) -> int:
    """What `count` of these sizes seldom pass in sum."""
    likely = count * fmean(sizes) + SIGMAS * count**0.5 * pstdev(map(float, sizes))
    return int(min(count * max(sizes), max(likely, max(sizes))))
