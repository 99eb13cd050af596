"""The variables that the batch system's programs get, and pass on to the job."""

import os
from collections.abc import Mapping

from matrix.launcher.process import gpus
from matrix.launcher.slurm.daemon_step import RANK_PREFIXES
from matrix.launcher.slurm.variables import without_wrappers

_KEPT_PREFIXES = (b"SLURM_CONF", b"SLURM_JWT", b"SLURM_SACK_", b"SLURM_MPI_TYPE", b"SLURM_UMASK")
_PREFIXES = (
    *(b"SLURM_", b"SLURMD_", b"_SLURM_", b"SRUN_", b"SQUEUE_", b"SCANCEL_"),
    *(b"PBS_JOB", b"PBS_O_", b"PBS_NODE", b"PBS_ARRAY", b"PBS_NUM_"),
)
_NAMES = {
    *(b"PBS_ENVIRONMENT", b"PBS_QUEUE", b"PBS_TASKNUM", b"PBS_VNODENUM", b"PBS_MOMPORT"),
    *(b"PBS_WALLTIME", b"PBS_GPUFILE", b"PBS_NP"),
    *(b"SBATCH_ARRAY_INX", b"SBATCH_WAIT", b"SBATCH_JOB_NAME", b"SBATCH_TIMELIMIT"),
    *(b"SBATCH_CLUSTERS", b"SBATCH_NO_KILL", b"SBATCH_OUTPUT", b"SBATCH_ERROR", b"SBATCH_DEBUG"),
    *(b"HOSTNAME", b"NVIDIA_VISIBLE_DEVICES", *map(os.fsencode, gpus.VARIABLES)),
}
_SIGNS_OF_A_JOB = {b"SLURM_JOB_ID", b"PBS_JOBID", b"MATRIX_JOB"}
_NAMES_IN_A_JOB = {b"TMPDIR", b"ENVIRONMENT", b"NCPUS"}
_PREFIXES_IN_A_JOB = (b"MATRIX_", *RANK_PREFIXES, b"OMPI_COMM_WORLD_")
"""Outside a job or a task, these and `_NAMES_IN_A_JOB` are the user's own."""
_THREADS = b"OMP_NUM_THREADS"


def for_batch_system(variables: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Less those that describe another host, job or task, or would change what a call does."""
    names, prefixes = set(_NAMES), list(_PREFIXES)
    if not _SIGNS_OF_A_JOB.isdisjoint(variables):
        names |= {*_NAMES_IN_A_JOB, *variables.get(b"MATRIX_TEAM_VARIABLES", b"").split()}
        prefixes += _PREFIXES_IN_A_JOB
        from_pbs = variables.get(b"NCPUS") if b"PBS_JOBID" in variables else None
        if variables.get(_THREADS) in (variables.get(b"MATRIX_DEFAULT_THREADS"), from_pbs):
            names.add(_THREADS)
    kept = {
        name: value
        for name, value in variables.items()
        if name.startswith(_KEPT_PREFIXES)
        or not (name in names or name.startswith(tuple(prefixes)))
    }
    if b"PATH" in kept:
        kept[b"PATH"] = without_wrappers(kept[b"PATH"])
    return kept
