"""How much memory a job's tasks need, each and on a node."""

from collections.abc import Sequence
from functools import cache
from statistics import fmean, pstdev
from typing import NamedTuple

from msgspec.structs import replace

from matrix.formats.wording import printable, size
from matrix.model.errors import InputError
from matrix.model.job import JobSpec
from matrix.model.resources import MEMORY, Amount
from matrix.quote.forecast import QuotedStart
from matrix.quote.planned import QuotedJob
from matrix.quote.run_times import KnownTask
from matrix.quote.tasks import ListedTasks

SIGMAS = 3


class MemoryNeed(NamedTuple):
    task_bytes: int
    """The largest upper bound of any task, for each rank."""
    node_bytes: int
    """What the tasks that run together on a node would reserve, or else use at most."""
    over_limit: int
    """How many tasks have an upper bound above their `--mem`."""


def refuse_too_large(
    specs: Sequence[JobSpec], tasks: ListedTasks, known: Sequence[KnownTask], node: Amount
) -> None:
    """`--mem auto` gives a task a whole node at most, so one that needs more would be killed."""
    demands = (specs[one.spec_id_at(at)].demand for one in tasks.chunks for at in range(len(one)))
    most, its_kind = 0.0, b""
    for demand, (kind, (predictor, features, likeness)) in zip(demands, known, strict=True):
        if demand.is_memory_auto and predictor:
            found = predictor.memory(features, likeness, demand.cpus, demand.ranks or 1)
            if found and (needed := found.value * (demand.ranks_per_node or 1)) > most:
                most, its_kind = needed, kind
    if most > node[MEMORY] > 0:
        raise InputError(
            f"by history, a task of `{printable(its_kind, 60)}` needs {size(int(most))}, and a "
            f"node has {size(node[MEMORY])}.\nQuote for more --node-mem."
        )


def memory_need(
    job: QuotedJob,
    known: Sequence[KnownTask],
    starts: Sequence[QuotedStart],
    node: Amount,
    times_over: float,
) -> MemoryNeed | None:
    """None if no run's memory was measured, as happens with the shortest.

    Each task stands for `times_over` of the whole job's.
    """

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
        if job.specs[spec_id].demand.is_memory_auto:  # Fewer run at once, but at least one.
            load = min(load, max(node[MEMORY], *sizes))
        loads.append(load)
    return MemoryNeed(max(uppers), max(loads), round(over_limit * times_over))


def _together(sizes: Sequence[int], count: int) -> int:
    """What `count` of these sizes seldom pass in sum."""
    likely = count * fmean(sizes) + SIGMAS * count**0.5 * pstdev(map(float, sizes))
    return int(min(count * max(sizes), max(likely, max(sizes))))
