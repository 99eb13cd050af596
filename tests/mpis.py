"""The real MPIs that are installed, and stand-ins for those that cannot be."""

import shutil
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
TOOLS = TESTS.parent / ".venv/tools"
MPIS = ("mpich", "openmpi4", "openmpi5", "intel")
SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "UCX_NET_DEVICES": "lo",
    "I_MPI_ROOT": str(TOOLS / "intel"),
    # Its shared memory cannot tell apart the nodes of one machine.
    "I_MPI_FABRICS": "ofi",
    "FI_PROVIDER": "tcp",
}
_DEBIANS = {"mpich": "mpich", "openmpi4": "openmpi"}


def installed(program):
    return shutil.which(str(program)) or pytest.skip(
        f"{program} is not installed; .ci/run installs it"
    )


def mpiexec(mpi):
    return installed(f"mpiexec.{_DEBIANS[mpi]}" if mpi in _DEBIANS else TOOLS / mpi / "bin/mpiexec")


def build(mpi, directory):
    """Compile tests/launcher/allreduce.c with this MPI, and return the program's path."""
    program, prefix = directory / mpi, TOOLS / mpi
    words = [TESTS / "launcher/allreduce.c", "-o", program]
    if mpi in _DEBIANS:
        words = [installed(f"mpicc.{_DEBIANS[mpi]}"), *words]
    else:
        mpiexec(mpi)
        paths = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
        words = [installed("gcc"), *words, *paths, "-lmpi"]
    if not program.exists():
        subprocess.run(words, check=True)
    return str(program)


def build_stand_in(mpi, directory):
    """A program that prints "rank R of N", and then sleeps for as many seconds as it is given."""
    library = {"cray": "libmpi_gnu_123.so.12"}.get(mpi, "libmpich.so.12")
    (home := directory / mpi).mkdir()
    gcc, source, more = installed("gcc"), TESTS / "launcher/stand_in.c", []
    if mpi == "pmix":
        asked = subprocess.run(
            [installed("pkg-config"), "--cflags", "--libs", "pmix"], stdout=subprocess.PIPE
        )
        more = asked.stdout.split() or pytest.skip("PMIx is not installed")
    shared = ["-shared", "-fPIC", f"-D{mpi.upper()}", f"-Wl,-soname,{library}"]
    subprocess.run([gcc, source, *shared, "-o", home / library, *more], check=True)
    linked = ["-DPROGRAM", home / library, f"-Wl,-rpath,{home}"]
    subprocess.run([gcc, source, *linked, "-o", home / "prog"], check=True)
    return str(home / "prog")
