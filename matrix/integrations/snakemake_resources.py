"""A Snakemake job's resources, as options of `matrix.Executor`.

The names and their meanings are those of Snakemake's Slurm plugin.
"""

import math
from collections.abc import Mapping
from typing import Any

Resources = Mapping[str, Any]

OVERHEAD_BYTES = 200 << 20
"""For the Snakemake process around each job, which a rule's `mem` does not mean to include."""

_SELECTS_NODES = {"cluster", "clusters", "constraint", "gpu_manufacturer", "gpu_model", "qos"}
_MAX_PRIORITY = 10**9


def options_for(resources: Resources, threads: int, overhead_bytes: int) -> dict[str, Any]:
    """Raises ValueError."""
    named = _named(resources)
    gpus = _gpus(resources)
    ranks, nodes = _ranks_and_nodes(resources, gpus)
    each = math.ceil(ranks / nodes)
    cpus = (
        _count(resources, "cpus_per_task")
        or math.ceil(_count(resources, "cpus_per_gpu") * (gpus or named.get("gpu", 0)) / ranks)
        or max(threads, 1)
    )
    options: dict[str, Any] = {"cpus": cpus}
    if ranks > 1 or resources.get("mpi"):
        # Snakemake runs once, and the rule's command starts the ranks.
        options |= {"ranks": ranks, "launch": "once"}
        if _count(resources, "nodes") or _count(resources, "tasks_per_node"):
            options["ranks_per_node"] = each
    if memory := _memory_on_node(resources, each * cpus):
        options["mem"] = math.ceil((memory + overhead_bytes) / each)
    # `gres` is for each node, as our option is, and `gpu` is for the whole job.
    if on_node := named.pop("gpu", 0) or (gpus if gpus < 1 else math.ceil(gpus / nodes)):
        options["gpus"] = on_node
    if named:
        options["resource"] = named
    if minutes := _count(resources, "runtime"):
        options["timeout"] = 60 * minutes
    return options


def ignored(resources: Resources) -> set[str]:
    """The resources that ask for something which MATRIX does not give."""
    names = {name for name in resources if name in _SELECTS_NODES or name.startswith("slurm_")}
    if any(one.count(":") == 2 for one in str(resources.get("gres", "")).split(",")):
        names.add("the model in gres")
    return names | ({"disk_mb"} & resources.keys())


def priority_for(priority: float) -> int:
    """Three digits are kept, as a job may have only so many different sets of options."""
    return round(float(f"{max(-_MAX_PRIORITY, min(priority, _MAX_PRIORITY)):.3g}"))


def _count(resources: Resources, name: str) -> int:
    """0 if it is not given. A negative number, too, means that to the Slurm plugin."""
    try:
        return max(int(resources.get(name, 0)), 0)
    except ValueError:
        raise ValueError(f"{name} must be a whole number, not {resources[name]!r}") from None


def _gpus(resources: Resources) -> float:
    name = "gpu" if "gpu" in resources else "gpus"
    given = resources.get(name, 1 if "gpu_model" in resources else 0)
    try:
        gpus = float(given)
    except ValueError:
        gpus = math.nan
    if not (0 <= gpus < 1 or (gpus >= 1 and gpus.is_integer())):
        raise ValueError(f'{name} must be a whole number, or a share such as "0.25", not {given!r}')
    return int(gpus) if gpus.is_integer() else gpus


def _named(resources: Resources) -> dict[str, int]:
    """`gres`, which is a list of NAME[:MODEL][:COUNT]."""
    named = {}
    for one in filter(None, str(resources.get("gres", "")).split(",")):
        name, *rest = one.split(":")
        if len(rest) > 2 or (rest and not rest[-1].isdecimal()):
            raise ValueError(f'gres must be like "gpu:2" or "licence:1", not {one!r}')
        named[name] = int(rest[-1]) if rest else 1
    return named


def _ranks_and_nodes(resources: Resources, gpus: float) -> tuple[int, int]:
    nodes, each = _count(resources, "nodes"), _count(resources, "tasks_per_node")
    ranks = (
        _count(resources, "tasks")
        or _count(resources, "tasks_per_gpu") * math.ceil(gpus)
        or (nodes or 1) * (each or 1)
    )
    return ranks, math.ceil(ranks / each) if each else min(nodes or 1, ranks)


def _memory_on_node(resources: Resources, cores: int) -> int:
    """In bytes. Slurm takes these megabytes for MiB, and rules are sized by what it allows."""
    return (_count(resources, "mem_mb_per_cpu") * cores or _count(resources, "mem_mb")) << 20
