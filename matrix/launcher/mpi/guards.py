"""Variables that keep an MPI program from running as singletons.

A program that finds no server of the protocol that it speaks, PMI or PMIx, takes itself for the
only rank, and succeeds. A *guard* is a variable that makes one MPI fail at its start instead. The
MPI then prints the variable's value, which is our advice to the user.
"""

import os
from typing import Literal

Guards = dict[bytes, bytes]
Mpirun = Literal["Hydra", "Open MPI 4", "Open MPI 5"]
"""Hydra is the mpirun of MPICH and its relatives."""


def needs_launcher(subject: str, why: str, ranks: int, launcher: str, program: str) -> str:
    return (
        f"{subject} {why} and cannot be started per rank;"
        f" run it through {launcher}: matrix run --ranks {ranks} {launcher} {program}"
    )


def launcher_in_each_rank(launcher: str) -> str:
    return (
        f"each rank of this task would call {launcher}; to run the command once add --launch once"
    )


def wrong_launcher(mpi: str) -> str:
    return (
        f"this program uses {mpi} and this mpirun is of another MPI; use the program's own mpirun"
    )


def for_rank(rank: int, size: int) -> Guards:
    """The guards of a rank under our PMI-1 server. Only rank 0 may call mpirun."""
    others = "; or through srun --mpi=pmix; a script that calls either needs --launch once"
    open_mpi, pmix = (
        needs_launcher("this program", why, size, "mpirun", "./prog") + others
        for why in ("uses Open MPI", "needs PMIx")
    )
    guards = _against_open_mpi(open_mpi) | _against_pmix(pmix)
    if rank:
        missing_file = _setting(launcher_in_each_rank("mpirun"))
        guards |= dict.fromkeys((b"HYDRA_HOST_FILE", b"I_MPI_HYDRA_HOST_FILE"), missing_file)
    return guards


def for_function() -> Guards:
    """In place of those of `for_rank`, whose advice is for a command."""
    advice = "this MPI needs its mpirun or srun: put that on the PATH and give no option launch"
    return _against_open_mpi(advice) | _against_pmix(advice)


def lifted() -> dict[bytes, None]:
    """Unsets the guards for a Slurm step that a rank starts: its ranks are srun's, not ours."""
    return dict.fromkeys([*for_rank(1, 2), b"PMI_FD", b"PMI_RANK", b"PMI_SIZE"])


def for_step(*, has_pmi: bool, has_pmix: bool) -> Guards:
    """The guards of a rank under srun, whose --mpi option decides which protocol it serves."""
    advice = "this program needs {}; start it with srun --mpi={}".format
    guards = {} if has_pmi else _against_pmi(advice("PMI", "pmi2"))
    return guards if has_pmix else guards | _against_pmix(advice("PMIx", "pmix"))


def for_mpirun(mpirun: Mpirun) -> Guards:
    if mpirun == "Hydra":
        return _against_open_mpi(wrong_launcher("Open MPI"))
    guards = _against_pmi(wrong_launcher("MPICH or a relative"))
    if mpirun == "Open MPI 5":
        # These components of Open MPI 4 do not recognise that mpirun, and would insist on a
        # singleton.
        guards[b"OMPI_MCA_schizo"] = b"^orte,slurm"
    return guards


def _against_open_mpi(advice: str) -> Guards:
    """MPI_Init opens the "hook" framework first, and names a component that it does not find."""
    return {b"OMPI_MCA_hook": _setting(advice)}


def _against_pmix(advice: str) -> Guards:
    """PMIx_Init does the same with "gds". MPICH goes on alone only if PMIx_Init finds no server."""
    return {b"PMIX_MCA_gds": _setting(advice)}


def _against_pmi(advice: str) -> Guards:
    """With no PMI_FD, MPICH and its relatives connect to this host and port."""
    return {b"PMI_PORT": _setting(advice).replace(b":", b"")}


def _setting(advice: str) -> bytes:
    assert "," not in advice, "a comma would split it into several components"
    return os.fsencode(f"matrix: {advice}")
