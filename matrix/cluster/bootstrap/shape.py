"""Divides a machine among the nodes that are to run on it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from matrix.daemon.machine import Machine, survey
from matrix.model.errors import InputError
from matrix.model.resources import CORES, GPUS, MEMORY, Amount, Demand
from matrix.model.settings import NodeSettings

T = TypeVar("T")


class Triples(NamedTuple):
    nodes: int
    processes: int
    """Processes on each node."""
    threads: int
    """Threads of each process."""

    def process(self, nodes: Sequence[NodeSettings]) -> Demand:
        memory = min(node.capacity[MEMORY] for node in nodes)
        return Demand(cpus=self.threads, memory_bytes=memory // self.processes)


class Allotment(NamedTuple):
    """What a batch system has allotted of one machine, whether or not it enforces that."""

    cores: int
    memory_bytes: int | None = None
    gpus: int | None = None
    """None if the batch system does not say."""
    gpu_ids: tuple[str, ...] = ()
    """Which GPUs, if the batch system says that too."""
    has_all_gpus: bool | None = None
    """Whether the job has the whole machine, whose GPUs the batch system does not manage.

    None if that is unknown. It is then taken to be so if the job has all the cores.
    """

    def limit(self, machine: Machine) -> Machine:
        return replace(
            machine,
            cores=min(machine.cores, self.cores),
            memory_bytes=min(machine.memory_bytes, self.memory_bytes or machine.memory_bytes),
            gpu_ids=self._gpus_of(machine),
        )

    def _gpus_of(self, machine: Machine) -> list[str]:
        # If just the job's devices can be opened, the driver numbers those from 0.
        if self.gpu_ids and not machine.gpu_variable and len(machine.gpu_ids) > len(self.gpu_ids):
            return list(self.gpu_ids)
        has_all = self.has_all_gpus
        if has_all is None:
            has_all = self.cores >= (machine.installed_cores or math.inf)
        is_known = machine.gpu_variable or self.gpus is not None or has_all
        return machine.gpu_ids[: self.gpus] if is_known else []


@dataclass(frozen=True)
class Shape:
    """The nodes that the user asks for.

    Each figure is per node. For one that is None, nodes get equal parts of what the machine has.
    """

    nodes: int | None = None
    """Nodes on this machine. With None, each of `hosts`, or of the allocation's, gets one."""
    cores: int | None = None
    memory_bytes: int | None = None
    gpus: int | None = None
    resources: Mapping[str, int] = field(default_factory=dict)
    pin: bool = True
    listen: str | None = None
    hosts: Sequence[str] = ()
    triples: Triples | None = None
    host_cores: Mapping[str, int | None] = field(default_factory=dict)
    """The cores of each of `hosts` that has a count of its own. `cores` overrides them."""

    def divide(
        self, beside: Sequence[NodeSettings] = (), machine: Machine | None = None
    ) -> list[NodeSettings]:
        """Settings for each new node. The running nodes `beside` keep their cores and GPUs."""
        machine, nodes = machine or survey(), self.nodes or 1
        unused = [cpu for cpu in machine.cpu_ids if all(cpu not in o.cpu_ids for o in beside)]
        free = machine.cores - sum(other.capacity[CORES] for other in beside)
        cores = max(1, free // nodes) if self.cores is None else self.cores
        # If we are not confined to our CPUs, the first ones may be those that others pin to.
        pins = self.pin and cores * nodes <= free and machine.cores == len(machine.cpu_ids)
        if self.triples:
            cores, pins = self.triples.processes * self.triples.threads, self.pin
            if pins and cores * nodes > (available := min(free, len(unused))):
                raise InputError(
                    f"--triples needs {cores * nodes} cores on {machine.host}, which has "
                    f"{available}. Ask for fewer, or let processes share cores with --no-pin."
                )
        gpu_ids = self._gpu_ids(machine, {gpu for other in beside for gpu in other.gpu_ids})
        gpus = len(gpu_ids) // nodes if self.gpus is None else self.gpus
        memory = self.memory_bytes or machine.memory_bytes // nodes
        return [
            NodeSettings(
                capacity=Amount({CORES: cores, MEMORY: memory, GPUS: gpus, **self.resources}),
                cpu_ids=_part(unused if pins else [], node, cores),
                gpu_ids=_part(gpu_ids, node, gpus),
                listen=self.listen or "127.0.0.1",
                slurm_node=machine.slurm_node,
                numa_nodes=machine.numa_nodes,
                cpu_model=machine.cpu_model,
            )
            for node in range(nodes)
        ]

    def _gpu_ids(self, machine: Machine, taken: set[str]) -> list[str]:
        """Sorted by NUMA node, as the CPUs are, so that a node's GPUs are near its CPUs."""
        wanted = (self.gpus or 0) * (self.nodes or 1)
        places = {gpu: n for n, numa in enumerate(machine.numa_nodes) for gpu in numa.gpu_ids}
        visible = [gpu for gpu in machine.gpu_ids if gpu not in taken]
        visible.sort(key=lambda gpu: places.get(gpu, 0))
        if machine.gpu_variable is None:
            known = {*taken, *visible}
            unseen = (gpu for gpu in map(str, itertools.count()) if gpu not in known)
            return [*visible, *itertools.islice(unseen, max(0, wanted - len(visible)))]
        if wanted > len(visible):
            raise InputError(
                f"--gpus asks for {wanted} GPUs on {machine.host}, and {machine.gpu_variable} "
                f"leaves {len(visible)}."
            )
        return visible


def _part(items: Sequence[T], node: int, size: int) -> tuple[T, ...]:
    return tuple(items[node * size : (node + 1) * size])
