"""Divides this machine among the nodes that are to run on it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from matrix.model.errors import InputError
from matrix.model.resources import CORES, GPUS, MEMORY, Amount
from matrix.model.settings import NodeSettings

T = TypeVar("T")


@dataclass(frozen=True)
class Shape:
    """Each figure is per node. One that is None is the node's part of what the machine has."""

    nodes: int = 1
    cores: int | None = None
    memory_bytes: int | None = None
    gpus: int | None = None
    resources: Mapping[str, int] = field(default_factory=dict)
    pin: bool = True
    listen: str = "127.0.0.1"

    def divide(self, beside: Sequence[NodeSettings] = ()) -> list[NodeSettings]:
        """`beside` are the nodes that already run here, and keep their cores and GPUs."""
        cpus = sorted(os.sched_getaffinity(0))
        unused = [cpu for cpu in cpus if all(cpu not in other.cpu_ids for other in beside)]
        free = len(unused) - sum(other.capacity[CORES] for other in beside if not other.cpu_ids)
        cores = self.cores or max(1, free // self.nodes)
        pinned = unused if self.pin and cores * self.nodes <= free else []
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        gpu_ids = self._gpu_ids({gpu for other in beside for gpu in other.gpu_ids})
        gpus = len(gpu_ids) // self.nodes if self.gpus is None else self.gpus
        counts = {CORES: cores, MEMORY: self.memory_bytes or memory // self.nodes, GPUS: gpus}
        return [
            NodeSettings(
                capacity=Amount({**counts, **self.resources}),
                cpu_ids=_part(pinned, node, cores),
                gpu_ids=_part(gpu_ids, node, gpus),
                listen=self.listen,
            )
            for node in range(self.nodes)
        ]

    def _gpu_ids(self, taken: set[str]) -> list[str]:
        wanted = (self.gpus or 0) * self.nodes
        for variable in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
            if variable in os.environ:
                visible = [gpu for gpu in visible_gpus(os.environ[variable]) if gpu not in taken]
                if wanted > len(visible):
                    raise InputError(
                        f"--gpus asks for {wanted} GPUs on this machine, and {variable} leaves "
                        f"{len(visible)}."
                    )
                return visible
        # CUDA numbers the devices that a process may open from 0, whatever their files are called.
        present = [path for path in Path("/dev").glob("nvidia[0-9]*") if _can_open(path)]
        numbers = map(str, range(max(wanted + len(taken), len(present))))
        return [gpu for gpu in numbers if gpu not in taken]


def visible_gpus(setting: str) -> list[str]:
    """As CUDA reads it: indexes or UUIDs, up to the first entry that is neither."""
    found = []
    for entry in map(str.strip, setting.split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        found.append(entry)
    return list(dict.fromkeys(found))


def _can_open(device: Path) -> bool:
    """A batch system hides other jobs' GPUs with a cgroup, which only opening them reveals."""
    try:
        os.close(os.open(device, os.O_RDONLY))
    except OSError:
        return False
    return True


def _part(items: Sequence[T], node: int, size: int) -> tuple[T, ...]:
    return tuple(items[node * size : (node + 1) * size])
