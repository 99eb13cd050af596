"""The variables that a task sees."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from matrix.execution.errors import LaunchError, shown
from matrix.execution.spawn import strings
from matrix.execution.steps import RANK_PREFIXES
from matrix.model.command import Pattern
from matrix.model.job import JobSpec
from matrix.model.launching import Attempt

Variables = Mapping[bytes, bytes]

MARK = b"MATRIX_MARK"
"""Differs for every attempt, so that its orphans can be recognised."""

_PER_ATTEMPT = (b"PWD", b"MATRIX_TASK", b"MATRIX_ATTEMPT", MARK)

_THREADS = b"OMP_NUM_THREADS"
_DEFAULT_THREADS = b"MATRIX_DEFAULT_THREADS"
"""Repeats an OMP_NUM_THREADS that we chose. A job submitted by a task inherits both, and must
not mistake ours for the user's."""
_TEAM_NAMES = b"MATRIX_TEAM_VARIABLES"
"""Names what a process was told about its team, which a job that it submits must not inherit."""

_CUDA, _ROCR = b"CUDA_VISIBLE_DEVICES", b"ROCR_VISIBLE_DEVICES"
_POSITIONS_IN_ROCR = (b"HIP_VISIBLE_DEVICES", b"GPU_DEVICE_ORDINAL")

_NODE_PREFIXES = (b"SLURM_", b"PBS_")
_NODE_NAMES = {
    b"TMPDIR",
    b"HOSTNAME",
    b"SLURMD_NODENAME",
    b"NVIDIA_VISIBLE_DEVICES",
    b"ZE_AFFINITY_MASK",
    _CUDA,
    _ROCR,
    *_POSITIONS_IN_ROCR,
}


class Site(NamedTuple):
    """Where the launcher runs. Paths are absolute, because it changes directory for each task."""

    node: bytes
    cluster_dir: bytes
    output_dir: bytes


class Share(Struct, frozen=True, gc=False):
    """What one process is given of its seat, and is told about its team."""

    cores: int
    cpu_ids: tuple[int, ...]
    gpu_ids: tuple[str, ...]
    team: Variables | None = None


class Environment:
    """A group's variables. Only the few that differ between attempts are built for each."""

    def __init__(self, site: Site, job: int, spec: JobSpec) -> None:
        self._spec = spec
        self._ours = {
            b"MATRIX_DIR": site.cluster_dir,
            b"MATRIX_NODE": site.node,
            b"MATRIX_JOB": b"%d" % job,
        }
        self._inherited = _inherited(spec.environment)
        self._built_for: object = None
        self._patterns: dict[bytes, Pattern] = {}
        self.variables = self._inherited
        """What the user can influence, for the attempt last prepared."""
        self.entries = strings([])
        """The whole environment of the attempt last prepared."""

    def prepare(self, attempt: Attempt, directory: bytes, mark: bytes, share: Share) -> None:
        if (wanted := (share.cores, share.gpu_ids, share.team)) != self._built_for:
            self._build(share)
            self._built_for = wanted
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

    def _build(self, share: Share) -> None:
        """By rising precedence: what was inherited, the team, --env, the seat and our own names."""
        variables = dict(self._inherited)
        cores = b"%d" % share.cores
        if _THREADS not in variables and _THREADS not in self._spec.env:
            variables[_THREADS] = variables[_DEFAULT_THREADS] = cores
        ours = self._ours | {b"MATRIX_CPUS": cores}
        if share.team:
            variables.update(share.team)
            ours[_TEAM_NAMES] = b" ".join(share.team)
        if share.gpu_ids:
            gpus = _ROCR if variables.get(_ROCR) and _CUDA not in variables else _CUDA
            ours[gpus] = os.fsencode(",".join(share.gpu_ids))
            if gpus == _ROCR:
                for name in _POSITIONS_IN_ROCR:
                    variables.pop(name, None)
        self._patterns = {
            name: pattern
            for name, pattern in self._spec.env.items()
            if name not in ours and name not in _PER_ATTEMPT
        }
        variables |= ours
        varying = [*_PER_ATTEMPT, *self._patterns]
        for name in varying:
            variables.pop(name, None)
        self.variables = variables
        self.entries = strings(varying + list(map(b"=".join, variables.items())))


def _inherited(submitted: Variables) -> dict[bytes, bytes]:
    """The submitter's variables, less those that were about its own node, seat or team."""
    stale = {_TEAM_NAMES, _DEFAULT_THREADS, *submitted.get(_TEAM_NAMES, b"").split()}
    if submitted.get(_THREADS) == submitted.get(_DEFAULT_THREADS):
        stale.add(_THREADS)
    if b"SLURM_STEP_ID" in submitted:
        stale |= {name for name in submitted if name.startswith(RANK_PREFIXES)}
    variables = {k: v for k, v in submitted.items() if k not in stale and not _describes_node(k)}
    return variables | {k: v for k, v in os.environb.items() if _describes_node(k)}


def _describes_node(name: bytes) -> bool:
    return name in _NODE_NAMES or name.startswith(_NODE_PREFIXES)
