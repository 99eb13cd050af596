"""Every MPI by every route, over two nodes of a real Slurm."""

import sys
from itertools import chain
from pathlib import Path

import pytest

from tests import mpis
from tests.faults.support import lines

pytestmark = pytest.mark.slow

WHOLE = ("-N3", "-n4")
PLUGINS = {"mpich": "pmi2", "openmpi4": "pmix", "openmpi5": "pmix", "intel": "pmi2"}


def run_each(matrix, slurm, commands):
    """Whether each succeeded with three ranks, and all that it printed."""
    matrix.env |= mpis.SETTINGS
    runs = (
        f"matrix run --ranks 3 --timeout 60s {command} &> said{n}; echo $? >> statuses"
        for n, command in enumerate(commands)
    )
    slurm.output("\n".join(["matrix up", *runs, "matrix down"]), *WHOLE)
    statuses = lines(matrix.cwd / "statuses")
    return [(one == "0", (matrix.cwd / f"said{n}").read_text()) for n, one in enumerate(statuses)]


@pytest.mark.parametrize("mpi", mpis.MPIS)
def test_an_allreduce_is_right_by_each_route_that_works_and_fails_by_the_others(matrix, slurm, mpi):
    program = mpis.build(mpi, matrix.cwd)
    routes = ["", *(f"srun --mpi={plugin}" for plugin in ("none", "pmi2", "pmix"))]
    routes += map(mpis.mpiexec, mpis.MPIS)
    working = {mpis.mpiexec(mpi), f"srun --mpi={PLUGINS[mpi]}"}
    working |= set() if mpi.startswith("openmpi") else {""}
    results = run_each(matrix, slurm, [f"{route} {program}" for route in routes])
    for job, (route, (succeeded, said)) in enumerate(zip(routes, results, strict=True), 1):
        sizes = [line for line in said.splitlines() if line.startswith("size=")]
        assert sizes == ["size=3 sum=6"] * succeeded, (route, said)
        assert succeeded or route not in working, (route, said)
        assert not succeeded or len(set(matrix.json("tasks", job)[0]["hosts"])) == 2


@pytest.mark.parametrize(("mpi", "plugin"), [("cray", "cray_shasta"), ("pmix", "pmix")])
def test_srun_starts_a_stand_in_that_only_the_sites_launcher_can(matrix, slurm, mpi, plugin):
    program = mpis.build_stand_in(mpi, matrix.cwd)
    [(succeeded, said)] = run_each(matrix, slurm, [f"srun --mpi={plugin} {program}"])
    ranks = sorted(line for line in said.splitlines() if line.startswith("rank"))
    assert (succeeded, ranks) == (True, [f"rank {n} of 3" for n in range(3)]), said


def test_an_abort_through_slurms_pmi_library_ends_only_its_task(matrix, slurm):
    program = mpis.build("intel", matrix.cwd)
    libraries = Path(mpis.installed("srun")).resolve().parents[1] / "lib"
    found = chain(libraries.glob("libpmi.so.0"), libraries.glob("*/libpmi.so.0"))
    matrix.env["I_MPI_PMI_LIBRARY"] = str(next(found, None) or pytest.skip("libpmi0 is missing"))
    # Any program that is linked to the library can do this, and not only Intel's.
    (matrix.cwd / "abort.py").write_text(
        "import ctypes, sys\n"
        "library = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)\n"
        "library.PMI_Init(ctypes.byref(ctypes.c_int()))\n"
        "library.PMI_Abort(7, b'')"
    )
    alone = f"{sys.executable} abort.py $I_MPI_PMI_LIBRARY"
    results = run_each(matrix, slurm, [f"{program} abort", alone, program])
    assert [succeeded for succeeded, _ in results] == [False, False, True]
    assert "rank 2 called MPI_Abort" in results[0][1]
    assert "job 2: 1 failed" in results[1][1]
    assert "size=3 sum=6" in results[2][1]


FUNCTION = """
import os, shutil, matrix
from matrix.futures.ranks import launch

def allreduce():
    from mpi4py import MPI
    return MPI.COMM_WORLD.allreduce(1), os.environ["MATRIX_NODE"]

with matrix.Executor() as pool:
    for _ in ("mpirun", "srun"):
        sums, nodes = zip(*pool.options(ranks=3, timeout=60).submit(allreduce).result())
        print("sums", sums, "nodes", len(set(nodes)))
        launch._probe = lambda *_: (b"Cray MPICH", shutil.which(b"srun"))
"""


def test_the_ranks_of_a_function_span_nodes_by_mpirun_and_by_srun(matrix, slurm):
    pytest.importorskip("mpi4py")
    mpis.mpiexec("openmpi4")
    matrix.env |= mpis.SETTINGS | {"MPI4PY_LIBMPI": "libmpi.so.40", "SLURM_MPI_TYPE": "pmix"}
    (matrix.cwd / "ranks.py").write_text(FUNCTION)
    said = slurm.output(f"matrix up\n{sys.executable} ranks.py\nmatrix down", *WHOLE)
    assert said.count("sums (3, 3, 3) nodes 2") == 2, said
