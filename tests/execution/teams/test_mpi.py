"""Real MPI programs. Set MATRIX_TEST_OPENMPI to the bin directory of another Open MPI to try it."""

import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.execution.harness import ENVIRONMENT

SOURCE = Path(__file__).parent.parent / "allreduce.c"
ADVICE = b"run it through mpirun: matrix run --ranks 3 mpirun ./prog"
SETTINGS = ENVIRONMENT | {
    b"HOME": b"/nonexistent",
    b"OMPI_ALLOW_RUN_AS_ROOT": b"1",
    b"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": b"1",
    b"OMPI_MCA_mpi_yield_when_idle": b"1",
    b"OMPI_MCA_pml": b"ob1",
    b"UCX_NET_DEVICES": b"lo",
}
SLURM = "export SLURM_JOBID=1 SLURM_JOB_ID=1 SLURM_NODELIST=localhost SLURM_TASKS_PER_NODE=1"


def tool(mpi, name):
    other = mpi == "openmpi" and os.environ.get("MATRIX_TEST_OPENMPI")
    path = shutil.which(f"{other}/{name}" if other else f"{name}.{mpi}")
    return path or pytest.skip(f"{name}.{mpi} is not installed")


@cache
def is_open_mpi_5(mpi):
    banner = subprocess.check_output([tool(mpi, "mpiexec"), "--version"], text=True)
    return bool(re.search(r"\(Open MPI\) [5-9]", banner))


def once(mpi):
    """Options for a task that runs mpiexec. The daemons of Open MPI 5 cannot use loopback."""
    loopback = {} if is_open_mpi_5(mpi) else {b"OMPI_MCA_oob_tcp_if_include": b"lo"}
    return {"launch": "once", "environment": SETTINGS | loopback}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    directory = tmp_path_factory.mktemp("programs")

    def build(mpi):
        if not (directory / mpi).exists():
            subprocess.run([tool(mpi, "mpicc"), SOURCE, "-o", directory / mpi], check=True)
        return str(directory / mpi)

    return build


@pytest.mark.parametrize(("ranks", "output"), [([2], "size=2 sum=3"), ([2, 1, 1], "size=4 sum=10")])
def test_an_mpich_program_needs_no_launcher(cluster, build, ranks, output):
    assert cluster.start(ranks, build("mpich"), environment=SETTINGS).output() == output + "\n"


def test_a_script_may_wrap_an_mpich_program(cluster, build):
    task = cluster.start([1, 1], f"cd / && {build('mpich')} | cat", environment=SETTINGS)
    assert task.output() == "size=2 sum=3\n"


@pytest.mark.parametrize(
    ("how", "code", "remark"),
    [("abort", 7, b"rank 1 called MPI_Abort"), ("desert", 1, b"rank 1 exited without calling")],
)
def test_an_mpich_rank_that_leaves_early_fails_the_task(cluster, build, how, code, remark):
    task = cluster.start([1, 1], build("mpich"), how, environment=SETTINGS)
    outcome = task.finish()[1]
    assert (outcome.reason, outcome.exit_code) == ("exit", code)
    assert remark in outcome.stderr


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
@pytest.mark.parametrize(("ranks", "output"), [([3], "size=3 sum=6"), ([2, 2, 2], "size=6 sum=21")])
def test_mpiexec_needs_no_flags_even_inside_an_allocation(cluster, build, mpi, ranks, output):
    cluster.prelude = SLURM
    words = (tool(mpi, "mpiexec"), build(mpi))
    task = cluster.start(ranks, *words, **once(mpi))
    assert task.output() == output + "\n"


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_the_ranks_of_mpiexec_stay_in_the_seats_of_their_pieces(cluster, mpi):
    if is_open_mpi_5(mpi):
        pytest.skip("Open MPI 5 runs one daemon for all the pieces on a host")
    cpus = sorted(os.sched_getaffinity(0))
    seats = [
        {"cpu_ids": (cpus[-1],), "gpu_ids": ("a",)},
        {"cpu_ids": (cpus[0],), "gpu_ids": ("b",)},
    ]
    where = "$(grep Cpus_allowed_list /proc/$$/status)"
    (cluster.work / "report").write_text(f"echo $MATRIX_NODE $CUDA_VISIBLE_DEVICES $FROM {where}")
    script = f"export FROM=script; {tool(mpi, 'mpiexec')} sh report"
    task = cluster.start([1, 1], script, seats=seats, **once(mpi))
    assert sorted(task.output().splitlines()) == [
        f"n0 a script Cpus_allowed_list: {cpus[-1]}",
        f"n1 b script Cpus_allowed_list: {cpus[0]}",
    ]


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_killing_the_pieces_kills_all_that_mpiexec_started(cluster, mpi):
    words = (tool(mpi, "mpiexec"), "sh", "-c", "touch $$; exec sleep 300")
    task = cluster.start([1, 1], *words, grace_s=0.1, **once(mpi))
    task.until(lambda: len(list(cluster.work.iterdir())) == 2)
    task.kill()
    task.finish()
    assert not any(daemon.launcher.children() for daemon in cluster.daemons)


def test_an_open_mpi_program_is_not_started_per_rank(cluster, build):
    shutil.copy(build("openmpi"), cluster.work / "prog")
    failure = cluster.start([2, 1], "./prog", environment=SETTINGS).failure()
    assert failure.reason == "launch"
    assert ADVICE in failure.stderr


def test_a_wrapped_open_mpi_program_fails_rather_than_run_as_singletons(cluster, build):
    task = cluster.start([2, 1], f"TMPDIR=$PWD {build('openmpi')}", environment=SETTINGS)
    assert ADVICE in task.failure().stderr
    assert not any(outcome.stdout for outcome in task.finish())
