"""How a cluster and its nodes were set up."""

import math
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from matrix.model.resources import Amount, Demand

FRESH = 0.9
"""So much of its walltime is still left when a new allocation starts its first tasks."""
NO_EARLIER_JOB = 1 << 31
"""Above every job's id. As `paused_below`, it leaves a pilot only the jobs that name it."""


class Walltime(Struct, frozen=True):
    """The time that an allocation gives its nodes."""

    stops_at: float
    """In the cluster's time."""
    usable_s: float
    """The time from the allocation's start until `stops_at`."""


class Pilot(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The nodes that one command has started, usually those of an allocation.

    They leave together and may die together. A multi-node task runs within one pilot.
    """

    name: str
    """The epoch and its first node, as in `3/n0`, so that no other pilot has it."""
    allocation: str | None = None
    """The batch job that it is in, in words."""
    walltime: Walltime | None = None
    began_at: float | None = None
    """From when its cores count as held. The first release does not tell."""
    idle_s: float | None = None
    """For `matrix work`: it leaves when it has run nothing for so long."""
    is_temporary: bool = False
    """It is there for its own clients and their jobs, and leaves when those have ended."""
    paused_below: int = 0
    """It runs no job with a lower id, unless the job names it."""
    batch_job: str | None = None
    """The name under which a policy asked for its allocation."""

    @property
    def stops_at(self) -> float:
        return self.walltime.stops_at if self.walltime else math.inf

    @property
    def usable_s(self) -> float:
        return self.walltime.usable_s if self.walltime else math.inf


def pilot_name(epoch: int, first_node: str) -> str:
    return f"{epoch}/{first_node}"


class ClusterSettings(Struct, frozen=True, kw_only=True):
    """The same on every node, for one epoch: one life of the cluster, from start to stop.

    The fields that `Pilot` has too describe only the epoch's first pilot.
    """

    epoch: int = 1
    lease_s: float = 5.0
    is_temporary: bool = False
    paused_below: int = 0
    neighbours: Literal["free", "random"] = "free"
    """Which nodes are asked for cores first."""
    process: Demand = Demand()
    """What triples mode gives each process."""
    allocation: str | None = None
    walltime: Walltime | None = field(default=None, name="term")
    stores: str | None = None
    """A directory on each node's own disk, where the node keeps its store while it runs."""
    format: int = 1
    """The format of the release that started the epoch, and so of all its daemons."""
    made_in: tuple[str, int] | None = None
    """The path and inode of the epoch's folder, by which a copy of it is told from the original."""
    keeper: tuple[int, int] | None = None
    """The pid and start tick of a process on the nodes' machine.

    A temporary cluster stays up while that process lives, however long it is busy or suspended.
    """

    is_shared: bool = False
    """Every node sees the cluster directory, so any that survive can go on from it."""
    began_at: float | None = None
    idle_s: float | None = None
    batch_job: str | None = None
    is_brief: bool = False
    """The cluster has no cores, and is up only while a command writes. No node joins it."""

    @property
    def first_pilot(self) -> Pilot:
        return Pilot(
            name=pilot_name(self.epoch, "n0"),
            allocation=self.allocation,
            walltime=self.walltime,
            began_at=self.began_at,
            idle_s=self.idle_s,
            is_temporary=self.is_temporary,
            paused_below=self.paused_below,
            batch_job=self.batch_job,
        )

    def for_process(self, demand: Demand) -> Demand:
        """A task gets at least a process's cores, and its memory unless it asks for its own."""
        cpus = max(demand.cpus, self.process.cpus)
        processes = -(-cpus // self.process.cpus)
        default_bytes = 0 if demand.is_memory_auto else processes * self.process.memory_bytes
        return replace(
            demand,
            cpus=cpus,
            max_cpus=demand.max_cpus and max(demand.max_cpus, cpus),
            memory_bytes=demand.memory_bytes or default_bytes,
        )


class NumaNode(Struct, frozen=True):
    cores: tuple[tuple[int, ...], ...]
    """The CPU ids of each core's hardware threads."""
    gpu_ids: tuple[str, ...] = ()
    """The GPUs that are attached to this NUMA node."""


class NodeSettings(Struct, frozen=True, kw_only=True):
    """Every view carries each member's settings, except for `numa_nodes` and `reached_as`."""

    capacity: Amount
    cpu_ids: tuple[int, ...] = ()
    """One CPU id for each core, or none if tasks are not pinned."""
    gpu_ids: tuple[str, ...] = ()
    listen: str = "127.0.0.1"
    pid: int = 0
    slurm_node: str | None = None
    """What Slurm calls the node's machine, which need not be the machine's host name."""
    numa_nodes: tuple[NumaNode, ...] = ()
    """The machine's NUMA nodes, which cover `cpu_ids`. If empty, all CPUs count as alike."""
    boot_time: float | None = None
    """The cluster's Unix time when this host's boot clock read zero.

    A node tells the time by adding the two, so nodes agree whatever their own wall clocks show, and
    none steps. None until it is known: a daemon then goes by its own wall clock as it starts.
    """
    reached_as: str | None = None
    """The name by which the starter's ssh, srun or pbsdsh reached the host."""
    pilot: Pilot | None = None
    """None for the epoch's first pilot, which the cluster's settings describe."""
    values_address: str = ""
    """Where it serves its value files, if the cluster directory is not shared."""
    has_private_part: bool = False
    cpu_model: str = ""
    """The name of the host's processor, if it is known."""
