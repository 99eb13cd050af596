"""The variables that a task sees."""

import os
from typing import NamedTuple

from matrix.model.job import JobSpec
from matrix.model.launching import Attempt

MARK = b"MATRIX_MARK"
"""Differs for every attempt, so that its orphans can be recognised."""

_THREADS = b"OMP_NUM_THREADS"
_DEFAULT_THREADS = b"MATRIX_DEFAULT_THREADS"
"""Repeats an OMP_NUM_THREADS that we chose. A job submitted by a task inherits both, and must
not mistake ours for the user's."""

_NODE_PREFIXES = (b"SLURM_", b"PBS_")
_NODE_NAMES = {
    b"TMPDIR",
    b"HOSTNAME",
    b"CUDA_VISIBLE_DEVICES",
    b"NVIDIA_VISIBLE_DEVICES",
    b"ROCR_VISIBLE_DEVICES",
    b"HIP_VISIBLE_DEVICES",
    b"GPU_DEVICE_ORDINAL",
    b"ZE_AFFINITY_MASK",
}


class Site(NamedTuple):
    """Where the launcher runs. Paths are absolute, because it changes directory for each task."""

    node: bytes
    cluster_dir: bytes
    output_dir: bytes


class Environment:
    """A job's variables. One dictionary serves all its attempts, since a copy is slow."""

    def __init__(self, site: Site, job: int, spec: JobSpec) -> None:
        variables = {k: v for k, v in spec.environment.items() if not _describes_node(k)}
        variables |= {k: v for k, v in os.environb.items() if _describes_node(k)}
        cpus = b"%d" % spec.cpus
        inherited_default = variables.pop(_DEFAULT_THREADS, None)
        if _THREADS not in spec.env and variables.get(_THREADS) in (None, inherited_default):
            variables[_THREADS] = variables[_DEFAULT_THREADS] = cpus
        ours = {
            b"MATRIX_DIR": site.cluster_dir,
            b"MATRIX_NODE": site.node,
            b"MATRIX_JOB": b"%d" % job,
            b"MATRIX_CPUS": cpus,
        }
        self._variables = variables | ours
        self._patterns = [(k, v) for k, v in spec.env.items() if k not in ours]

    def of(self, attempt: Attempt, directory: bytes, mark: bytes) -> dict[bytes, bytes]:
        """Valid until the next call."""
        variables = self._variables
        for name, pattern in self._patterns:
            variables[name] = pattern.fill(attempt.index, attempt.values)
        variables[b"PWD"] = directory
        variables[b"MATRIX_TASK"] = b"%d" % attempt.index
        variables[b"MATRIX_ATTEMPT"] = b"%d" % attempt.number
        variables[MARK] = mark
        return variables


def _describes_node(name: bytes) -> bool:
    return name in _NODE_NAMES or name.startswith(_NODE_PREFIXES)
