"""The Slurm or PBS allocation that this process runs in."""

import math
import os
import re
import socket
import subprocess
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from matrix.cluster.batch import allocation_name
from matrix.cluster.launch import Host
from matrix.cluster.machine import Grant
from matrix.formats.hosts import expand, expand_counts
from matrix.model.errors import ClusterError, InputError
from matrix.model.settings import Term

MARGIN_S = 60.0
"""Unless that is more than a quarter of the allocation."""
_ASK_S = 30.0
_CLOCK = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_AMOUNT = re.compile(r":(ncpus|mem|ngpus)=(\d+)([kmgtp]?)", re.IGNORECASE)


@dataclass(frozen=True)
class Allocation:
    hosts: list[Host]
    ends_at: float | None
    """In Unix time. None if it has no limit, or the batch system does not tell."""
    whole_s: float = math.inf

    def term(self, margin_s: float | None) -> Term | None:
        if self.ends_at is None:
            return None
        margin_s = min(MARGIN_S, self.whole_s / 4) if margin_s is None else margin_s
        if margin_s >= self.whole_s:
            raise InputError(f"--margin leaves nothing of the allocation's {self.whole_s:.0f}s.")
        return Term(self.ends_at - margin_s, self.whole_s - margin_s)

    def grant_here(self) -> Grant | None:
        here = _short(os.environ.get("SLURMD_NODENAME") or socket.gethostname())
        return next((host.grant for host in self.hosts if _short(host.name) == here), None)


def find_allocation() -> Allocation | None:
    if (name := allocation_name()) is None:
        return None
    try:
        return _slurm() if name.startswith("Slurm") else _pbs()
    except (InputError, ValueError, OSError) as error:
        raise ClusterError(f"cannot read the nodes of {name}: {error}") from error


def _slurm() -> Allocation:
    names = expand(os.environ["SLURM_JOB_NODELIST"])
    counts = expand_counts(os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    if len(names) != len(counts):
        raise ValueError(f"it has {len(names)} nodes, and CPU counts for {len(counts)}")
    per_node, per_cpu = (int(os.environ.get(f"SLURM_MEM_PER_{x}", 0)) for x in ("NODE", "CPU"))
    hosts = [
        Host(name, "srun", Grant(cores, (per_node or per_cpu * cores) << 20 or None))
        for name, cores in zip(names, counts, strict=True)
    ]
    job = os.environ["SLURM_JOB_ID"]
    asked_at = time.time()
    for row in _ask("squeue", "--noheader", f"--jobs={job}", "--format=%A %L %l").splitlines():
        # The first element of an array lends its id to all.
        found, *times = row.split() or [""]
        if found == job:
            left_s, whole_s = map(_seconds, times)
            if left_s is None or whole_s is None:
                return Allocation(hosts, None)
            return Allocation(hosts, asked_at + left_s, whole_s)
    # These are new in Slurm 23.02, and miss a limit that was changed after the start.
    start, end = (int(os.environ.get(f"SLURM_JOB_{x}_TIME", 0)) for x in ("START", "END"))
    return Allocation(hosts, end, end - start) if start and end else Allocation(hosts, None)


def _pbs() -> Allocation:
    file = Path(os.environ["PBS_NODEFILE"])
    lines = file.read_text().split()
    if not lines:
        raise ValueError(f"{file} is empty")
    # Long values go on after a tab.
    status = _ask("qstat", "-f", os.environ["PBS_JOBID"]).replace("\n\t", "")
    fields = dict(re.findall(r"(?m)^\s*(\S+) = (.*?)\s*$", status))
    grants = _grants(fields.get("exec_host", ""), fields.get("exec_vnode", ""))
    # The file has a line for each MPI rank. NCPUS is the threads of one, if the site sets it.
    least = int(os.environ.get("NCPUS", 1))
    first = {name: index for index, name in reversed(list(enumerate(lines)))}
    hosts = [
        Host(name, "pbsdsh", grants.get(_short(name), Grant(max(ranks, least))), first[name])
        for name, ranks in Counter(lines).items()
    ]
    limit = _seconds(fields.get("Resource_List.walltime", ""))
    if not (whole_s := limit or int(os.environ.get("PBS_WALLTIME", 0))):
        return Allocation(hosts, None)
    # PBS writes the file as the job starts, and updates the time used only now and then.
    used_s = _seconds(fields.get("resources_used.walltime", "")) or 0
    return Allocation(hosts, min(file.stat().st_mtime, time.time() - used_s) + whole_s, whole_s)


def _grants(exec_host: str, exec_vnode: str) -> dict[str, Grant]:
    """Both have an entry for each chunk: `a/0*2+b/0*2` and `(a[0]:ncpus=2:mem=1gb)+(...)`."""
    totals: dict[str, Counter[str]] = {}
    chunks = re.findall(r"\(([^)]*)\)", exec_vnode)
    for host, chunk in zip(exec_host.split("+"), chunks, strict=False):
        total = totals.setdefault(_short(host.partition("/")[0]), Counter())
        for name, number, unit in _AMOUNT.findall(chunk):
            total[name] += int(number) << 10 * ("", *"kmgtp").index(unit.lower())
    return {
        host: Grant(total["ncpus"], total["mem"] or None, total.get("ngpus"))
        for host, total in totals.items()
        if total["ncpus"]
    }


def _ask(*command: str) -> str:
    """Nothing, if the batch system does not answer from this node."""
    variables = {name: value for name, value in os.environ.items() if "SQUEUE_" not in name}
    try:
        return subprocess.check_output(
            command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=variables,
            timeout=_ASK_S,
            errors="replace",
        )
    except (OSError, subprocess.SubprocessError):
        return ""


def _seconds(clock: str) -> int | None:
    """[[days-]hours:]minutes:seconds"""
    if (match := _CLOCK.fullmatch(clock)) is None:
        return None
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _short(host: str) -> str:
    return host.partition(".")[0].lower()
