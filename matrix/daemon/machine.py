"""What this process may use of the machine that it runs on."""

import math
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


class Machine(Struct, frozen=True):
    host: str
    cpu_ids: list[int]
    cores: int
    """Fewer than `cpu_ids` if the rest are shared with others."""
    memory_bytes: int
    gpu_ids: list[str]
    gpu_variable: str | None
    """What names the GPUs. Without one, they are the devices that can be opened."""
    slurm_node: str | None = None


def survey() -> Machine:
    cpu_ids = sorted(os.sched_getaffinity(0))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Machine(
        socket.gethostname(),
        cpu_ids,
        min([len(cpu_ids), *_core_limits()]),
        min([memory, *_memory_limits()]),
        *_gpus(),
        os.environ.get("SLURMD_NODENAME"),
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


def _gpus() -> tuple[list[str], str | None]:
    for variable in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if variable in os.environ:
            return visible_gpus(os.environ[variable]), variable
    # CUDA numbers the devices that a process may open from 0, whatever their files are called.
    present = sum(map(_can_open, Path("/dev").glob("nvidia[0-9]*")))
    return list(map(str, range(present))), None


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
