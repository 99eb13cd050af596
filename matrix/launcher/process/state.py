"""Reading this process's own state. Submitters and launchers both do, and the two are compared."""

import os
import resource
import signal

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


def own_state() -> ProcessState:
    # os.umask could read the mask only by changing it, for every thread.
    with open("/proc/thread-self/status", "rb") as file:
        status = dict(line.split(b":", 1) for line in file)
    return ProcessState(
        int(status[b"Umask"], 8),
        {name: _limit(name) for name in LIMITS},
        os.getpriority(os.PRIO_PROCESS, 0),
        tuple(one for one in _signals(status[b"SigIgn"]) if one not in _IGNORED_BY_PYTHON),
        _signals(status[b"SigBlk"]),
        os.getegid(),
        _machine(),
    )


def set_limit(name: str, soft: int, hard: int) -> None:
    soft, hard = (resource.RLIM_INFINITY if one == UNLIMITED else one for one in (soft, hard))
    resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (soft, hard))


def _limit(name: str) -> tuple[int, int]:
    pair = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
    soft, hard = (one if 0 <= one < UNLIMITED else UNLIMITED for one in pair)
    return soft, hard


def _signals(mask: bytes) -> Signals:
    bits = int(mask, 16)
    return tuple(int(one) for one in sorted(signal.valid_signals()) if bits >> (one - 1) & 1)


def _machine() -> str:
    # The shell of salloc has the job's id too, but is on a login node.
    if "SLURMD_NODENAME" in os.environ and (job := os.environ.get("SLURM_JOB_ID")):
        return f"Slurm job {job}"
    if job := os.environ.get("PBS_JOBID"):
        return f"PBS job {job}"
    return os.uname().nodename
