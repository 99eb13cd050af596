"""Keeping Open MPI programs from being started per rank.

They do not speak PMI-1. Each would take itself for the only rank, and succeed.
"""

import re

from matrix.execution.teams import elf

_LIBRARY = re.compile(rb"libmpi(\.so\.[2-9]0|_mpifh\.so|_usempi\w*\.so)")
"""Open MPI numbers its library in tens. MPICH and its relatives have libmpi.so.12."""


def is_linked_to(program: bytes) -> bool:
    return any(map(_LIBRARY.match, elf.needed_libraries(program)))


def advice(subject: str, ranks: int, program: str) -> str:
    return (
        f"{subject} uses Open MPI and cannot be started per rank;"
        f" run it through mpirun: matrix run --ranks {ranks} mpirun {program}"
    )


def singleton_guard(ranks: int) -> dict[bytes, bytes]:
    """For what cannot be told beforehand: a wrapped program, or a library loaded later.

    MPI_Init opens the "hook" framework before anything else. Asked for a component that does not
    exist it fails and prints the name, which is our advice. A comma would split it.
    """
    return {b"OMPI_MCA_hook": f"matrix: {advice('this program', ranks, './prog')}".encode()}
