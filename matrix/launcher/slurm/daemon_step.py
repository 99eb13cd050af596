"""The Slurm step that a daemon runs in, which its tasks must not take for their own.

With its variables, a task's own srun would ask for the daemon's one process and its CPU binding,
and an MPI program would take itself for a rank of that step.
"""

import os
import signal
from collections.abc import Mapping

_OF_A_STEP = (
    *("SLURM_STEP", "SLURM_SRUN_", "SLURM_LAUNCH_", "SLURM_PTY_", "SRUN_DEBUG"),
    *("SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_DISTRIBUTION", "SLURM_PMI", "SLURM_MATRIX_"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS", "SLURM_TASK_PID"),
)
_OF_A_TASKS_STEPS = ("SLURM_HOSTFILE", "SLURM_TASK_PROLOG")
_OF_A_NODE = ("SLURM_NODEID", "SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE", "SLURM_TOPOLOGY_")
RANK_PREFIXES = (b"PMI_", b"PMIX_")
"""What srun tells each process of a step, for MPI."""
ALL_GPUS = {"SLURM_GPUS_PER_SOCKET": "1"}
"""Makes srun give a step all the job's GPUs on each of its nodes, which must all have some.

Slurm does not count a step's GPUs by socket, and gives them all to one that asks it to. A step that
names none gets the job's request applied to its own tasks, and one that names a number for each
node is refused if that is above the job's least. The documented way, --external-launcher, allows
only one task on each node, and ends the whole step when one node is lost.
"""


def was_job_terminated() -> bool:
    """Whether Slurm has sent SIGTERM to this launcher, which blocks it, and so to its tasks."""
    return "SLURM_JOB_ID" in os.environ and signal.SIGTERM in signal.sigpending()


def job_variables() -> dict[str, str]:
    """The Slurm variables that are true of the whole of this process's Slurm job."""
    is_in_task = "SLURM_MATRIX_LAUNCHER" in os.environ
    left_out = _OF_A_STEP + _OF_A_NODE + _OF_A_TASKS_STEPS * is_in_task
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith("SLURM_") and not name.startswith(left_out)
    }


def job_has_gpus_here() -> bool:
    """Whether the job has whole GPUs on this node. A step cannot ask for a part of one."""
    shares = {"SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"}
    return "SLURM_GPUS_ON_NODE" in os.environ and shares.isdisjoint(os.environ)


def leave_step(of_job: Mapping[str, str]) -> None:
    """Give this process, and so its tasks, what the batch script sees."""
    for name in list(os.environ):
        if name.startswith("SLURM_") and not name.startswith(_OF_A_NODE):
            del os.environ[name]
    os.environ.update(of_job)
    if "SLURM_JOB_ID" in of_job:
        # Or a task's srun would wait for the CPUs that other tasks' steps have.
        os.environ["SLURM_OVERLAP"] = "1"
