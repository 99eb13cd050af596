"""How the kernel says that a machine's CPUs and GPUs are laid out."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from matrix.formats.number_lists import expand_numbers
from matrix.model.settings import NumaNode

ROOT = Path("/")
_CPUINFO_BYTES = 2048
"""Enough for the first processor's name. The whole file takes long to make on a large machine."""
_MODEL_CHARACTERS = 64


class Device(NamedTuple):
    """A GPU that this process can open."""

    uuid: str
    numa_node: int
    """-1 if the kernel does not say."""


def cpu_model() -> str:
    """The name of the first processor. It is empty if the kernel does not say."""
    try:
        with (ROOT / "proc/cpuinfo").open("rb", buffering=0) as file:
            text = file.read(_CPUINFO_BYTES).decode(errors="replace")
    except OSError:
        return ""
    fields = dict(reversed(re.findall(r"(?m)^(\w[\w ]*?)[ \t]*:[ \t]*(.*)\n", text)))
    return " ".join(_model_name(fields).split())[:_MODEL_CHARACTERS]


def _model_name(fields: Mapping[str, str]) -> str:
    if "CPU part" in fields:  # ARM's "model name", if there is one, is only the instruction set.
        return f"ARM {fields.get('CPU implementer', '')} part {fields['CPU part']}"
    if name := fields.get("model name"):
        # A hypervisor may give processors of many generations one name, such as "AMD EPYC".
        is_vague = not re.search(r"\d\d\d", name) and "cpu family" in fields
        return f"{name} {fields['cpu family']}/{fields.get('model', '')}" if is_vague else name
    # POWER's is like "POWER9 (architected), altivec supported". RISC-V has "uarch".
    return re.split(r"[,(]", fields.get("cpu", ""))[0] or fields.get("uarch", "")


def gpu_devices() -> list[Device]:
    """In the order in which the driver numbers them from 0, whatever their files are called."""
    return _nvidia_devices() or _amd_devices()


def numa_nodes(
    cpu_ids: Sequence[int], gpu_ids: Sequence[str], devices: Sequence[Device]
) -> tuple[NumaNode, ...]:
    """Where these CPUs and GPUs are. If the kernel does not say, all are in one NUMA node."""
    system = ROOT / "sys/devices/system"
    node_of = {
        cpu: int(directory.name.removeprefix("node"))
        for directory in system.glob("node/node[0-9]*")
        for cpu in expand_numbers(_read(directory / "cpulist"))
    }
    cores: dict[int, dict[int, list[int]]] = {}
    for cpu in sorted(cpu_ids):
        threads = expand_numbers(_read(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
        core = min(threads, default=cpu)
        cores.setdefault(node_of.get(cpu, 0), {}).setdefault(core, []).append(cpu)
    gpu_nodes = _numa_nodes_by_gpu(devices)
    return tuple(
        NumaNode(
            tuple(map(tuple, cores[node].values())),
            tuple(gpu for gpu in gpu_ids if gpu_nodes.get(gpu) == node),
        )
        for node in sorted(cores)
    )


def _numa_nodes_by_gpu(devices: Sequence[Device]) -> Mapping[str, int]:
    """Each GPU's NUMA node, by its number and by its UUID."""
    return {
        name: device.numa_node
        for number, device in enumerate(devices)
        for name in (str(number), device.uuid)
    }


def _nvidia_devices() -> list[Device]:
    """CUDA numbers GPUs of one model by their PCI address."""
    usable = {file.name for file in ROOT.glob("dev/nvidia[0-9]*") if _can_open(file)}
    described = []
    for directory in sorted(ROOT.glob("proc/driver/nvidia/gpus/*")):
        fields = dict(re.findall(r"(?m)^(.+?):\s*(\S+)", _read(directory / "information")))
        if (file := f"nvidia{fields.get('Device Minor')}") in usable:
            usable.remove(file)
            pci = ROOT / "sys/bus/pci/devices" / directory.name
            described.append(Device(fields.get("GPU UUID", ""), _numa_node_of(pci)))
    return described + [Device("", -1)] * len(usable)


def _amd_devices() -> list[Device]:
    """ROCm numbers GPUs in the order of its topology, which lists processors too."""
    devices = []
    nodes = ROOT.glob("sys/class/kfd/kfd/topology/nodes/*")
    for node in sorted(nodes, key=lambda node: int(node.name)):
        fields = dict(re.findall(r"(\w+) (\d+)", _read(node / "properties")))
        file = f"renderD{fields.get('drm_render_minor')}"
        if int(fields.get("simd_count", 0)) and _can_open(ROOT / "dev/dri" / file):
            uuid = f"GPU-{int(fields.get('unique_id', 0)):016x}"
            devices.append(Device(uuid, _numa_node_of(ROOT / "sys/class/drm" / file / "device")))
    return devices


def _numa_node_of(device: Path) -> int:
    return int(_read(device / "numa_node") or -1)


def _read(file: Path) -> str:
    """Containers and cgroups hide some of these files."""
    with suppress(OSError):
        return file.read_text(errors="replace").strip()
    return ""


def _can_open(device: Path) -> bool:
    """A batch system hides other jobs' GPUs with a cgroup, which only opening them reveals."""
    try:
        os.close(os.open(device, os.O_RDONLY))
    except OSError:
        return False
    return True
