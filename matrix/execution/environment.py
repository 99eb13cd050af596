"""The variables that a task sees."""

import os
from typing import Any, NamedTuple

from matrix.execution.errors import LaunchError, shown
from matrix.execution.spawn import strings
from matrix.model.job import JobSpec
from matrix.model.launching import Attempt

MARK = b"MATRIX_MARK"
"""Differs for every attempt, so that its orphans can be recognised."""

_PER_ATTEMPT = (b"PWD", b"MATRIX_TASK", b"MATRIX_ATTEMPT", MARK)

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
    """A job's variables. Only the few that differ between attempts are built for each."""

    def __init__(self, site: Site, job: int, spec: JobSpec) -> None:
        ours = {
            b"MATRIX_DIR": site.cluster_dir,
            b"MATRIX_NODE": site.node,
            b"MATRIX_JOB": b"%d" % job,
            b"MATRIX_CPUS": b"%d" % spec.demand.cpus,
        }
        self._patterns = {
            name: pattern
            for name, pattern in spec.env.items()
            if name not in ours and name not in _PER_ATTEMPT
        }
        varying = [*_PER_ATTEMPT, *self._patterns]
        self.variables = {k: v for k, v in (_inherited(spec) | ours).items() if k not in varying}
        """What the user can influence, for the attempt last prepared."""
        self.entries = strings(varying + [b"%b=%b" % item for item in self.variables.items()])
        """The whole environment of the attempt last prepared."""

    def prepare(self, attempt: Attempt, directory: bytes, mark: bytes) -> None:
        entries: list[Any] = [
            b"PWD=" + directory,
            b"MATRIX_TASK=%d" % attempt.index,
            b"MATRIX_ATTEMPT=%d" % attempt.number,
            MARK + b"=" + mark,
        ]
        for name, pattern in self._patterns.items():
            value = self.variables[name] = pattern.fill(attempt.index, attempt.values)
            if b"\0" in value:
                raise LaunchError(f"cannot set {shown(name)}: its value holds a null byte")
            entries.append(name + b"=" + value)
        self.entries[: len(entries)] = entries


def _inherited(spec: JobSpec) -> dict[bytes, bytes]:
    variables = {k: v for k, v in spec.environment.items() if not _describes_node(k)}
    variables |= {k: v for k, v in os.environb.items() if _describes_node(k)}
    our_earlier_choice = variables.pop(_DEFAULT_THREADS, None)
    if _THREADS not in spec.env and variables.get(_THREADS) in (None, our_earlier_choice):
        variables[_THREADS] = variables[_DEFAULT_THREADS] = b"%d" % spec.demand.cpus
    return variables


def _describes_node(name: bytes) -> bool:
    return name in _NODE_NAMES or name.startswith(_NODE_PREFIXES)
