"""The variables that a task sees."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from matrix.launcher.errors import LaunchError, printable
from matrix.launcher.process import gpus
from matrix.launcher.process.spawn import Strings, strings
from matrix.launcher.slurm import variables as slurm
from matrix.launcher.slurm.daemon_step import RANK_PREFIXES
from matrix.model.command import Pattern
from matrix.model.gpu_shares import WHOLE, as_decimal
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt

Variables = Mapping[bytes, bytes]

MARK = b"MATRIX_MARK"
"""Differs for every attempt, so that its orphans can be recognised."""

DEFAULT_PATH = os.fsencode(os.defpath)

_PER_ATTEMPT = (b"_", b"PWD", b"MATRIX_TASK", b"MATRIX_ATTEMPT", MARK)

_THREADS = b"OMP_NUM_THREADS"
_DEFAULT_THREADS = b"MATRIX_DEFAULT_THREADS"
"""Repeats an OMP_NUM_THREADS that we chose. A job submitted by a task inherits both, and must
not mistake ours for the user's."""
_GPU_SHARE = b"MATRIX_GPU_SHARE"
"""How much a task has of each of its GPUs. A task without GPUs does not see it."""
_RANK_VARIABLE_NAMES = b"MATRIX_TEAM_VARIABLES"
"""Lists a process's variables about ranks, which a job that it submits must not inherit."""

_NODE_PREFIXES = (b"SLURM_", b"PBS_")
_NODE_NAMES = {b"TMPDIR", b"HOSTNAME", b"SLURMD_NODENAME", b"NVIDIA_VISIBLE_DEVICES"}
_NODE_NAMES |= {name.encode() for name in gpus.VARIABLES}
_MPI_TYPE = b"SLURM_MPI_TYPE"
"""This variable goes with the submitter's MPI, so it does not describe the node."""


class NodeInfo(NamedTuple):
    """The launcher's node. Paths are absolute."""

    name: bytes
    cluster_dir: bytes
    output_dir: bytes
    step_address: bytes = b""
    """Where the wrapper of srun reaches the launcher, or empty if tasks have no wrapper."""


class ProcessResources(Struct, frozen=True, gc=False):
    """One process's part of a slot, and the variables that tell it about the attempt's ranks."""

    cores: int
    cpu_ids: tuple[int, ...]
    gpu_ids: tuple[str, ...]
    rank_variables: Mapping[bytes, bytes | None] | None = None
    """None unsets a variable."""


class Prepared(Struct, frozen=True, gc=False):
    """The environment of one process."""

    variables: Variables
    """The variables that the user can influence."""
    entries: Strings
    """The first is left for `_`, which names the program."""
    template: object = None
    """Owns the bytes that most of `entries` point to."""


class _Template(NamedTuple):
    """What the processes with the same resources have in common. It is never changed."""

    built_for: object
    variables: Variables
    patterns: dict[bytes, Pattern]
    entries: Strings
    """Begins with a place for each variable that differs."""


class Environment:
    """A group's variables. Only the few that differ between attempts are built for each.

    Several threads may use it at once.
    """

    def __init__(self, node: NodeInfo, job: int, spec: JobSpec) -> None:
        self._spec = spec
        self._ours = {
            b"MATRIX_DIR": node.cluster_dir,
            b"MATRIX_NODE": node.name,
            b"MATRIX_JOB": b"%d" % job,
        }
        if parts := spec.demand.per_node.gpu_parts:
            self._ours[_GPU_SHARE] = as_decimal(min(parts, WHOLE)).encode()
        self._inherited = _inherited(spec.environment)
        if spec.cwd is not None and b"PWD" in self._inherited:
            self._inherited[b"OLDPWD"] = self._inherited[b"PWD"]  # As `cd` would.
        self._wrappers = slurm.SCRIPT_WRAPPERS + b":" if spec.script else b""
        if node.step_address:
            self._wrappers += slurm.WRAPPERS + b":"
            self._ours |= slurm.wrapper_variables(node.step_address)
        if self._wrappers:
            self._inherited[b"PATH"] = self._wrappers + self._inherited.get(b"PATH", DEFAULT_PATH)
        self._template = _Template(None, {}, {}, strings([]))

    def prepare(
        self, attempt: Attempt, directory: bytes, mark: bytes, resources: ProcessResources
    ) -> Prepared:
        template = self._template
        wanted = (resources.cores, resources.gpu_ids, resources.rank_variables)
        if wanted != template.built_for:
            template = self._template = self._build(wanted, resources)
        own: list[Any] = [
            b"PWD=" + directory,
            b"MATRIX_TASK=%d" % attempt.index,
            b"MATRIX_ATTEMPT=%d" % attempt.number,
            MARK + b"=" + mark,
        ]
        variables = template.variables
        if template.patterns:
            filled = {name: self._fill(name, attempt) for name in template.patterns}
            own += map(b"=".join, filled.items())
            variables = {**variables, **filled}
        entries = type(template.entries).from_buffer_copy(template.entries)
        entries[1 : len(own) + 1] = own
        return Prepared(variables, entries, template)

    def for_search(self, attempt: Attempt) -> Prepared:
        """Enough of the attempt's environment to find its program."""
        if b"PATH" in self._spec.env:
            return Prepared({b"PATH": self._fill(b"PATH", attempt)}, strings([]))
        return Prepared(self._inherited, strings([]))

    def _fill(self, name: bytes, attempt: Attempt) -> bytes:
        value = self._spec.env[name].fill(attempt.index, attempt.values)
        if b"\0" in value:
            raise LaunchError(f"cannot set {printable(name)}: its value holds a null byte")
        return self._wrappers + value if name == b"PATH" else value

    def _build(self, wanted: object, resources: ProcessResources) -> _Template:
        """From weakest to strongest: inherited, rank variables, --env, the slot, our names."""
        changes = slurm.process_variables(resources.cores, len(resources.gpu_ids))
        if _THREADS not in self._inherited and _THREADS not in self._spec.env:
            changes |= thread_variables(resources.cores)
        if b"PBS_JOBID" in os.environb:
            changes[b"NCPUS"] = b"%d" % resources.cores
        ours: slurm.Changes = {**self._ours, b"MATRIX_CPUS": b"%d" % resources.cores}
        if resources.rank_variables:
            changes |= resources.rank_variables
            ours[_RANK_VARIABLE_NAMES] = b" ".join(resources.rank_variables)
        if resources.gpu_ids:
            ours |= gpus.gpu_variables(resources.gpu_ids)
        patterns = {
            name: pattern
            for name, pattern in self._spec.env.items()
            if name not in ours and name not in _PER_ATTEMPT
        }
        merged = {**self._inherited, **changes, **ours}
        variables = {name: value for name, value in merged.items() if value is not None}
        varying = [*_PER_ATTEMPT, *patterns]
        for name in varying:
            variables.pop(name, None)
        entries = strings(varying + list(map(b"=".join, variables.items())))
        return _Template(wanted, variables, patterns, entries)


def thread_variables(cores: int) -> dict[bytes, bytes]:
    return dict.fromkeys((_THREADS, _DEFAULT_THREADS), b"%d" % cores)


def _inherited(submitted: Variables) -> dict[bytes, bytes]:
    """The submitter's variables, less those that were about its own node, slot or rank."""
    stale = {
        _RANK_VARIABLE_NAMES,
        _DEFAULT_THREADS,
        _GPU_SHARE,
        *submitted.get(_RANK_VARIABLE_NAMES, b"").split(),
    }
    # PBS exports both, as the cores of the job's first chunk.
    from_pbs = submitted.get(b"NCPUS") if b"PBS_JOBID" in submitted else None
    if submitted.get(_THREADS) in (submitted.get(_DEFAULT_THREADS), from_pbs):
        stale.add(_THREADS)
    if b"SLURM_STEP_ID" in submitted:
        stale |= {name for name in submitted if name.startswith(RANK_PREFIXES)}
    variables = {k: v for k, v in submitted.items() if k not in stale and not _describes_node(k)}
    if b"PATH" in variables:
        variables[b"PATH"] = slurm.without_wrappers(variables[b"PATH"])
    return variables | {k: v for k, v in os.environb.items() if _describes_node(k)}


def _describes_node(name: bytes) -> bool:
    return name in _NODE_NAMES or (name.startswith(_NODE_PREFIXES) and name != _MPI_TYPE)
