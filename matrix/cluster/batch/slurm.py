"""What Slurm has given the job that this process runs in."""

import math
import os
import re
import time

from matrix.cluster.batch.tools import TimeLimit, ask, seconds
from matrix.cluster.bootstrap.process import NodeHost
from matrix.cluster.bootstrap.shape import Allotment
from matrix.formats.hosts import expand, expand_counts
from matrix.formats.number_lists import expand_numbers
from matrix.launcher.slurm.daemon_step import job_has_gpus_here

_ALLOTTED = re.compile(r"(?m)^\s*Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+)(?: GRES=(\S*))?")
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)(?:\(IDX:([\d,-]+)\))?(?=$|[,(])")
_NODE = re.compile(r"(?m)^NodeName=(\S+) .*?CPU(?:Efctv|Tot)=(\d+) .*? Gres=(\S+)")
_GPU_REQUESTS = {"SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK"}


def read_job() -> tuple[list[NodeHost], TimeLimit | None]:
    job, listed = os.environ["SLURM_JOB_ID"], os.environ["SLURM_JOB_NODELIST"]
    names = expand(listed)
    counts = expand_counts(os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    if len(names) != len(counts):
        raise ValueError(f"it has {len(names)} nodes, and CPU counts for {len(counts)}")
    allotments = _allotments(job, listed)
    hosts = [
        NodeHost(
            name, "srun", allotments.get(name, Allotment(0, _memory(cores)))._replace(cores=cores)
        )
        for name, cores in zip(names, counts, strict=True)
    ]
    return hosts, _time_limit(job)


def has_gpus(host: NodeHost) -> bool:
    """Whether the job has GPUs on this host. Without scontrol, whether it has any at all."""
    assert host.allotment is not None
    if host.allotment.has_all_gpus is None:
        return job_has_gpus_here() or not _GPU_REQUESTS.isdisjoint(os.environ)
    return bool(host.allotment.gpus)


def _allotments(job: str, listed: str) -> dict[str, Allotment]:
    """From scontrol. The variables give only requests, and may be those of the submitting job."""
    records = re.split(r"(?m)^JobId=", ask("scontrol", "--details", "show", "job", job))
    # The first element of an array, and the first component of a job, share their id with all.
    record = next((record for record in records if record.startswith(f"{job} ")), "")
    nodes = ask("scontrol", "--oneliner", "show", "node", listed)
    unmanaged = {name: int(cpus) for name, cpus, gres in _NODE.findall(nodes) if "gpu" not in gres}
    allotments = {}
    for names, cpus, megabytes, gres in _ALLOTTED.findall(record):
        cores, gpus = len(expand_numbers(cpus)), _GPUS.findall(gres)
        allotment = Allotment(
            cores,
            int(megabytes) << 20 or None,
            sum(int(count) for count, _ in gpus) or None,
            tuple(str(gpu) for _, indexes in gpus for gpu in expand_numbers(indexes)),
        )
        for name in expand(names):
            allotments[name] = allotment._replace(
                has_all_gpus=cores >= unmanaged.get(name, math.inf)
            )
    return allotments


def _memory(cores: int) -> int | None:
    """If both variables are set, one is left from the submitting job. The lesser is safe."""
    per_node, per_cpu = (int(os.environ.get(f"SLURM_MEM_PER_{x}", 0)) for x in ("NODE", "CPU"))
    return min(filter(None, (per_node, per_cpu * cores)), default=0) << 20 or None


def _time_limit(job: str) -> TimeLimit | None:
    """squeue, too, subtracts the controller's time of the start from this host's clock."""
    for row in ask("squeue", "--noheader", f"--jobs={job}", "--format=%A %L %l").splitlines():
        found, *times = row.split() or [""]
        if found == job:
            left_s, total_s = map(seconds, times)
            if left_s is None or total_s is None:
                return None
            return TimeLimit(total_s - left_s, total_s)
    # These are new in Slurm 23.02, and miss a limit that was changed after the start.
    start, end = (int(os.environ.get(f"SLURM_JOB_{x}_TIME", 0)) for x in ("START", "END"))
    return TimeLimit(time.time() - start, end - start) if start and end else None
