"""The variables that say which GPUs a process may use.

ROCR_VISIBLE_DEVICES filters AMD's devices first. The variables in `_AFTER_ROCR` then count within
what it leaves, so naming a device in both would select another, or none. Slurm sets them all alike.
"""

import os
from collections.abc import Sequence

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
ORDINAL, LEVEL_ZERO = "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"
VARIABLES = (CUDA, HIP, ROCR, LEVEL_ZERO, ORDINAL)
_AFTER_ROCR = (HIP, CUDA, ORDINAL)


def visible_gpus(setting: str) -> list[str]:
    """The GPUs in a setting, as CUDA reads it: indexes or UUIDs, up to the first that is neither.

    Level Zero also names a device's tiles, as in 0.1.
    """
    found = []
    for entry in map(str.strip, setting.split(",")):
        if not (entry.replace(".", "", 1).isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        found.append(entry)
    return list(dict.fromkeys(found))


def named_gpus() -> tuple[list[str], str] | None:
    """The GPUs that this process's variables leave it, and the variable whose numbers they have."""
    named = {name: visible_gpus(os.environ[name]) for name in VARIABLES if name in os.environ}
    if not _goes_by_rocr():
        return next(((gpus, name) for name, gpus in named.items()), None)
    gpus = named[ROCR]
    places = next((named[name] for name in _AFTER_ROCR if name in named), gpus)
    if places != gpus:
        by_place = {str(place): gpu for place, gpu in enumerate(gpus)}
        gpus = [by_place[place] for place in places if place in by_place]
    return gpus, ROCR


def gpu_variables(gpu_ids: Sequence[str]) -> dict[bytes, bytes | None]:
    """The variables that confine a process to these of the node's GPUs. None unsets a variable."""
    ids = ",".join(gpu_ids)
    values: dict[str, str | None] = {name: ids for name in VARIABLES if name in os.environ}
    if _goes_by_rocr():
        places = ",".join(map(str, range(len(gpu_ids))))
        values |= {name: places for name in _AFTER_ROCR if name in values}
    else:
        values = (values or {CUDA: ids}) | {ROCR: None}
    return {name.encode(): value.encode() if value else None for name, value in values.items()}


def has_amd_driver() -> bool:
    """False if NVIDIA's is there too: the AMD device is then likely the CPU's own graphics."""
    return os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl")


def _goes_by_rocr() -> bool:
    return ROCR in os.environ and (CUDA not in os.environ or has_amd_driver())
