"""Whether this process runs in a batch job. Every command asks, so this imports nothing."""

import os


def allocation_name() -> str | None:
    """The batch job in words, or None outside one.

    A login to a node of a job has the job's id but not its nodes, and counts as outside.
    """
    if os.environ.get("SLURM_JOB_ID") and os.environ.get("SLURM_JOB_NODELIST"):
        return f"Slurm job {os.environ['SLURM_JOB_ID']}"
    if os.environ.get("PBS_JOBID") and os.environ.get("PBS_NODEFILE"):
        return f"PBS job {os.environ['PBS_JOBID']}"
    return None
