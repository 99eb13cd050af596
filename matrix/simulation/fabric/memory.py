"""Adds memory to a seed's nodes and jobs, from a random stream of their own."""

import itertools
from collections.abc import Sequence
from random import Random

from msgspec.structs import replace

from matrix.model.job import JobSpec
from matrix.model.resources import CORES, MEMORY
from matrix.model.settings import NodeSettings
from matrix.simulation.fabric.jobs import RandomJob
from matrix.simulation.fabric.launcher import Process
from matrix.simulation.fabric.world import Violation

NODE_BYTES = 1 << 30
_LARGEST_SHARE = 0.7
"""Any task fits a node alone, so none may fail for memory. Two often do not fit together."""


class RandomMemory:
    """With no random stream, it leaves everything as it is."""

    def __init__(self, random: Random | None = None) -> None:
        self._random = random
        self._shares: dict[tuple[int, int], float] = {}
        """By job and index: how much a task takes of what it may, in all its attempts."""

    def for_node(self, node: NodeSettings) -> NodeSettings:
        """It also gets more cores, or its tasks would seldom meet."""
        if self._random is None:
            return node
        cores = node.capacity[CORES] + 2
        capacity = node.capacity.with_count(CORES, cores).with_count(MEMORY, NODE_BYTES)
        return replace(node, capacity=capacity, cpu_ids=tuple(range(cores)))

    def add_to(self, job: RandomJob) -> None:
        """Its predictions of memory, if it has any, are often wrong."""
        if (random := self._random) is None or job.broken:
            return
        job.record = replace(job.record, spec=_with_memory(random, job.spec))
        job.specs = {key: _with_memory(random, spec) for key, spec in job.specs.items()}
        for estimates in filter(None, (chunk.estimates for chunk in job.chunks)):
            estimates[:] = (
                replace(one, upper_bytes=int(NODE_BYTES * random.uniform(0.02, 0.4)))
                for one in estimates
            )

    def peak_of(self, process: Process) -> int:
        if self._random is None:
            return 0
        task, demand = (process.job, process.attempt.index), process.spec.demand
        share = self._shares.setdefault(task, self._random.uniform(0.3, 1))
        if demand.is_memory_auto:
            return int(share * _LARGEST_SHARE * NODE_BYTES)
        return int(share * (demand.memory_bytes or NODE_BYTES // 4))


def _with_memory(random: Random, spec: JobSpec) -> JobSpec:
    if spec.demand.ranks:
        return spec
    auto = replace(spec.demand, is_memory_auto=True)
    fixed = replace(spec.demand, memory_bytes=NODE_BYTES // 3)
    return replace(spec, demand=random.choice((auto, auto, auto, fixed, spec.demand)))


def check_reruns(attempts: Sequence[Process]) -> None:
    """Those of one task, in order. With no fault, no node has forgotten what it learnt of it."""
    for shed, rerun in itertools.pairwise(attempts):
        had_bytes = max(shed.used_bytes, shed.slot.memory_bytes)
        is_due = shed.is_shed and rerun.spec.demand.is_memory_auto
        if is_due and rerun.slot.memory_bytes <= min(had_bytes, NODE_BYTES - 1):
            raise Violation(f"task {shed.job, shed.attempt.index} ran again with no more memory")
