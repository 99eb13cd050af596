"""Chooses how a function's ranks are started, by the MPI that mpi4py would load in them."""

import os
import subprocess
import sys
from functools import lru_cache

from msgspec.structs import replace

from matrix.model.command import Command
from matrix.model.job import JobSpec

PROBE_S = 120.0
_SPEAKS_PMI = b"MPICH or a relative"


def with_launch(spec: JobSpec, *, is_chosen: bool) -> JobSpec:
    """Under "once", the command names an mpirun before the function."""
    if is_chosen and spec.demand.launch != "once":
        return spec
    assert spec.python is not None
    variables = spec.environment | {name: value.fill(0, ()) for name, value in spec.env.items()}
    mpi, mpirun = _probe(spec.python.executable, tuple(variables.items()), tuple(sys.path))
    if is_chosen and not mpirun:
        lack = f"none of {mpi.decode()} is on the PATH" if mpi else "mpi4py cannot be imported"
        raise ValueError(f"launch='once' starts a function with mpi4py's mpirun, and {lack}")
    if not is_chosen and (mpi == _SPEAKS_PMI or not mpirun):
        return spec
    words = [mpirun, b"-n", b"%d" % (spec.demand.ranks or 1)]
    if mpi == b"Open MPI":
        words.append(b"--allow-run-as-root")  # Any other function may.
    command = Command((*words, *spec.command.words))
    return replace(spec, command=command, demand=replace(spec.demand, launch="once"))


@lru_cache(maxsize=16)
def _probe(
    python: bytes, variables: tuple[tuple[bytes, bytes], ...], path: tuple[str, ...]
) -> tuple[bytes, bytes]:
    """The MPI and its mpirun. Either is empty if there is none."""
    words = [python, b"-P", b"-m", b"matrix.futures.ranks.probe", *map(os.fsencode, path)]
    try:
        probe = subprocess.run(
            words,
            env=dict(variables),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ValueError(f"cannot tell which MPI mpi4py loads: {error}") from None
    match probe.stdout.split(b"\0"):
        case [_, mpi, mpirun, _]:
            return mpi, mpirun
    return b"", b""
