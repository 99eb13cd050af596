"""Whether this process runs in a batch job. Every command asks, so this imports little."""

import os

from matrix.model.script import is_in_script


def allocation_name() -> str | None:
    """The batch job in words, or None outside one.

    A login to a node of a job has the job's id but not its nodes, and counts as outside. So does a
    task of `--script`, whose Slurm job is made up.
    """
    if is_in_script(os.environ):
        return None
    if os.environ.get("SLURM_JOB_ID") and os.environ.get("SLURM_JOB_NODELIST"):
        return f"Slurm job {os.environ['SLURM_JOB_ID']}"
    if os.environ.get("PBS_JOBID") and os.environ.get("PBS_NODEFILE"):
        return f"PBS job {os.environ['PBS_JOBID']}"
    return None
