"""What this process may use of the machine that it runs on."""

import math
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from matrix.daemon import topology
from matrix.launcher.process.gpus import named_gpus
from matrix.model.settings import NumaNode

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


class Machine(Struct, frozen=True):
    host: str
    cpu_ids: list[int]
    """Sorted by NUMA node and core, so that neighbours in the list are close in the machine."""
    cores: int
    """Fewer than `cpu_ids` has, if a cgroup's quota or the allocation allows only part of them."""
    memory_bytes: int
    gpu_ids: list[str]
    gpu_variable: str | None
    """The variable that names the GPUs. Without one, they are the devices that can be opened."""
    slurm_node: str | None = None
    numa_nodes: tuple[NumaNode, ...] = ()
    installed_cores: int | None = None
    """All of the machine's cores, including those that this process may not use."""
    cpu_model: str = ""


def survey() -> Machine:
    allowed = sorted(os.sched_getaffinity(0))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    devices = topology.gpu_devices()
    gpu_ids, gpu_variable = named_gpus() or (list(map(str, range(len(devices)))), None)
    numa_nodes = topology.numa_nodes(allowed, gpu_ids, devices)
    return Machine(
        socket.gethostname(),
        [cpu for numa in numa_nodes for core in numa.cores for cpu in core],
        min([len(allowed), *_core_limits()]),
        min([memory, *_memory_limits()]),
        gpu_ids,
        gpu_variable,
        os.environ.get("SLURMD_NODENAME"),
        numa_nodes,
        os.cpu_count(),
        topology.cpu_model(),
    )


def _core_limits() -> Iterator[int]:
    for group in _groups("cpu"):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            yield math.ceil(quota[0] / quota[1])


def _memory_limits() -> Iterator[int]:
    for group in _groups("memory"):
        yield from _numbers(group, "memory.max", "memory.limit_in_bytes")


def _groups(controller: str) -> Iterator[Path]:
    """Our cgroups, of version 2 and of version 1, and their ancestors, whose limits bind too."""
    with suppress(FileNotFoundError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                yield from (CGROUPS / controllers / each for each in (group, *group.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """No limit is written as "max" or -1."""
    words = []
    for file in files:
        with suppress(OSError):
            words += (group / file).read_text().split()
    return [int(word) for word in words if word.isdecimal()]
