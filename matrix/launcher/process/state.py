"""Reading this process's own state. Submitters and launchers both do, and the two are compared."""

import os
import resource
import signal
from collections.abc import Iterable

from matrix.model.process import UNLIMITED, ProcessState, Signals

LIMITS = {
    "AS": "virtual memory (ulimit -v)",
    "CORE": "core file size (ulimit -c)",
    "CPU": "CPU time (ulimit -t)",
    "DATA": "data size (ulimit -d)",
    "FSIZE": "file size (ulimit -f)",
    "MEMLOCK": "locked memory (ulimit -l)",
    "MSGQUEUE": "message queues (ulimit -q)",
    "NICE": "scheduling priority (ulimit -e)",
    "NOFILE": "open files (ulimit -n)",
    "NPROC": "processes (ulimit -u)",
    "RSS": "resident memory (ulimit -m)",
    "RTPRIO": "real-time priority (ulimit -r)",
    "RTTIME": "real-time CPU time (ulimit -R)",
    "SIGPENDING": "pending signals (ulimit -i)",
    "STACK": "stack size (ulimit -s)",
}
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}
"""It does so as it starts, and keeps no record of how it found them."""
_SIZED_BY_NODE = {"NPROC", "RSS", "SIGPENDING"}
"""Linux and Slurm work these out from a node's memory, so the nodes of one job differ in them."""


def own_state() -> ProcessState:
    """In a batch job, it has only the limits that mean the same on all the job's nodes."""
    with open("/proc/self/status", "rb") as file:
        status = dict(line.split(b":", 1) for line in file)
    ignored = int(status[b"SigIgn"], 16)
    job = _batch_job()
    return ProcessState(
        int(status[b"Umask"], 8) if b"Umask" in status else _umask(),
        {name: _limit(name) for name in LIMITS if not (job and name in _SIZED_BY_NODE)},
        os.getpriority(os.PRIO_PROCESS, 0),
        _signals(n for n in signal.valid_signals() - _IGNORED_BY_PYTHON if ignored >> (n - 1) & 1),
        _signals(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
        os.getegid(),
        job or os.uname().nodename,
    )


def set_limit(name: str, soft: int, hard: int) -> None:
    soft, hard = (resource.RLIM_INFINITY if one == UNLIMITED else one for one in (soft, hard))
    resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (soft, hard))


def _limit(name: str) -> tuple[int, int]:
    pair = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
    soft, hard = (one if 0 <= one < UNLIMITED else UNLIMITED for one in pair)
    return soft, hard


def _umask() -> int:
    """Before Linux 4.7 it can be read only by changing it, for every thread."""
    os.umask(mask := os.umask(0o077))
    return mask


def _signals(numbers: Iterable[int]) -> Signals:
    return tuple(sorted(map(int, numbers)))


def _batch_job() -> str | None:
    # The shell of salloc has the job's id too, but is on a login node.
    if "SLURMD_NODENAME" in os.environ and (job := os.environ.get("SLURM_JOB_ID")):
        return f"Slurm job {job}"
    if job := os.environ.get("PBS_JOBID"):
        return f"PBS job {job}"
    return None
