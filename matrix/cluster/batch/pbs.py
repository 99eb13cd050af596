"""What PBS or Torque has given the job that this process runs in."""

import os
import re
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from matrix.cluster.batch.tools import TimeLimit, ask, seconds, short_name
from matrix.cluster.bootstrap.process import NodeHost
from matrix.cluster.bootstrap.shape import Allotment

_STALE_S = 600.0
"""If the node file seems older than PBS's time used by more, the clock has stepped."""
_AMOUNT = re.compile(r":(ncpus|mem|ngpus)=(\d+)([kmgtp]?)", re.IGNORECASE)


def read_job() -> tuple[list[NodeHost], TimeLimit | None]:
    file = Path(os.environ["PBS_NODEFILE"])
    lines = file.read_text().split()
    if not lines:
        raise ValueError(f"{file} is empty")
    # A long value continues on the next line, after a tab.
    status = ask("qstat", "-f", os.environ["PBS_JOBID"]).replace("\n\t", "")
    fields = dict(re.findall(r"(?m)^\s*(\S+) = (.*?)\s*$", status))
    allotments = _allotments(fields.get("exec_host", ""), fields.get("exec_vnode", ""))
    gpus = _listed_gpus()
    is_exclusive = "excl" in fields.get("Resource_List.place", "")
    # The file has a line for each MPI rank. NCPUS is the threads of one, if the site sets it.
    least = int(os.environ.get("NCPUS", 1))
    first = {name: index for index, name in reversed(list(enumerate(lines)))}
    hosts = []
    for name, ranks in Counter(lines).items():
        allotment = allotments.get(short_name(name), Allotment(max(ranks, least)))
        if gpus:
            ids = tuple(gpus.get(short_name(name), ()))
            allotment = allotment._replace(gpus=len(ids), gpu_ids=ids)
        elif is_exclusive:
            allotment = allotment._replace(has_all_gpus=True)
        hosts.append(NodeHost(name, "pbsdsh", allotment, first[name]))
    limit = seconds(fields.get("Resource_List.walltime", ""))
    if not (total_s := limit or int(os.environ.get("PBS_WALLTIME", 0))):
        return hosts, None
    # PBS writes the file as the job starts, and updates the time used only now and then.
    used_s = time.time() - file.stat().st_mtime
    told_s = seconds(fields.get("resources_used.walltime", ""))
    if told_s is not None and not told_s <= used_s <= told_s + _STALE_S:
        used_s = told_s
    return hosts, TimeLimit(used_s, total_s)


def _allotments(exec_host: str, exec_vnode: str) -> dict[str, Allotment]:
    """By host. Both arguments have an entry for each of the job's `select` chunks.

    They look like `a/0*2+b/0*2` and `(a[0]:ncpus=2:mem=1gb)+(...)`.
    """
    totals: dict[str, Counter[str]] = {}
    chunks = re.findall(r"\(([^)]*)\)", exec_vnode)
    for host, chunk in zip(exec_host.split("+"), chunks, strict=False):
        total = totals.setdefault(short_name(host.partition("/")[0]), Counter())
        for name, number, unit in _AMOUNT.findall(chunk):
            total[name] += int(number) << 10 * ("", *"kmgtp").index(unit.lower())
    return {
        host: Allotment(total["ncpus"], total["mem"] or None, total.get("ngpus"))
        for host, total in totals.items()
        if total["ncpus"]
    }


def _listed_gpus() -> dict[str, list[str]]:
    """By host. Torque's file has a line such as `node7-gpu2` for each. It may be missing."""
    gpus: dict[str, list[str]] = {}
    with suppress(KeyError, FileNotFoundError):
        text = Path(os.environ["PBS_GPUFILE"]).read_text()
        for host, gpu in dict.fromkeys(re.findall(r"(\S+)-gpu(\d+)\b", text)):
            gpus.setdefault(short_name(host), []).append(gpu)
    return gpus
