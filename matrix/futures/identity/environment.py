"""Which environment variables count among a function's inputs."""

import os

from matrix.futures.identity.bytecode import plain
from matrix.futures.identity.guards import Guards
from matrix.futures.script.inherited import Inherited

_PASSING_PREFIXES = (
    *("MATRIX_", "SLURM_", "SLURMD_", "PBS_", "LSB_", "LSF_", "SGE_", "FLUX_", "COBALT_"),
    *("OMPI_", "PMI_", "PMIX_", "PALS_", "SSH_", "XDG_", "JPY_"),
)
_PASSING_SUFFIXES = ("_NUM_THREADS", "_MAXIMUM_THREADS", "_VISIBLE_DEVICES")
_PASSING = {
    *("TMPDIR", "TMP", "TEMP", "HOST", "HOSTNAME", "DISPLAY", "OLDPWD", "SHLVL", "_"),
    *("PYTHONHASHSEED", "NCPUS", "NSLOTS", "JOB_ID", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"),
}


def is_lasting_variable(name: str) -> bool:
    """False for those that differ by task, allocation or login, and say nothing of the work."""
    return not (
        name in _PASSING or name.startswith(_PASSING_PREFIXES) or name.endswith(_PASSING_SUFFIXES)
    )


def encode_variables(names: set[str], guards: Guards, inherited: Inherited) -> bytes:
    """Reads `environb`, which unlike `environ` returns the same object until a value changes."""
    lasting = sorted(map(os.fsencode, filter(is_lasting_variable, names)))
    environment = os.environb if inherited.environment is None else inherited.environment
    values = {name: guards.entry(environment, name) for name in lasting}
    return plain([(name, value) for name, value in values.items() if isinstance(value, bytes)])
