"""`python -m matrix.futures.ranks.probe PATH...`: prints which MPI mpi4py loads, and its mpirun.

It is a process of its own, because the client must not load an MPI, and tasks may have other
variables than the client. The arguments go in front of `sys.path`.
"""

import os
import shutil
import sys
from importlib import import_module

from matrix.launcher.mpi import detection
from matrix.launcher.mpi.detection import Mpi
from matrix.launcher.mpi.guards import Mpirun

_DEBIANS_SUFFIX = {"Open MPI": b".openmpi", "MPICH or a relative": b".mpich"}


def _library() -> tuple[Mpi, bytes] | None:
    try:
        import_module("mpi4py").rc.initialize = False
        import_module("mpi4py.MPI")
    except (ImportError, RuntimeError):
        return None  # A function that imports it raises the same.
    return detection.loaded_library(os.getpid())


def _flavour(mpi: Mpi) -> Mpirun:
    """Open MPI 5 hangs under the mpirun of version 4."""
    if mpi != "Open MPI":
        return "Hydra"
    return "Open MPI 4" if import_module("mpi4py.MPI").get_vendor()[1] < (5,) else "Open MPI 5"


def _mpirun(mpi: Mpi, library: bytes) -> bytes | None:
    """One that is known to be of this MPI, or else a site's own script."""
    if mpi == "Cray MPICH":
        return shutil.which(b"srun")
    beside = os.path.join(os.path.dirname(os.path.dirname(library)), b"bin")
    folders = os.pathsep.join([os.fsdecode(beside), *os.get_exec_path()])
    names = (b"mpirun", b"mpiexec", b"mpirun" + _DEBIANS_SUFFIX[mpi])
    found = filter(None, (shutil.which(name, path=folders) for name in names))
    flavours = {os.path.abspath(path): detection.flavour_of_mpirun(path) for path in found}
    paths = (
        path for wanted in (_flavour(mpi), None) for path in flavours if flavours[path] == wanted
    )
    return next(paths, None)


if __name__ == "__main__":
    sys.path[:0] = sys.argv[1:]
    if library := _library():
        sys.stdout.buffer.write(b"\0%b\0%b\0" % (library[0].encode(), _mpirun(*library) or b""))
