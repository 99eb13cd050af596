"""Real MPI programs, and stand-ins for those of other sites."""

import os
import shutil
from functools import partial

import pytest

from tests import mpis
from tests.launcher.harness import ENVIRONMENT
from tests.mpis import mpiexec

ADVICE = b"run it through mpirun: matrix run --ranks 3 mpirun ./prog"
SETTINGS = ENVIRONMENT | {b"HOME": b"/nonexistent"}
SETTINGS |= {name.encode(): value.encode() for name, value in mpis.SETTINGS.items()}
SLURM = "export SLURM_JOBID=1 SLURM_JOB_ID=1 SLURM_NODELIST=localhost SLURM_TASKS_PER_NODE=1"
FROM_RECENT_SLURM = {
    b"HYDRA_BOOTSTRAP": b"slurm",
    b"HYDRA_LAUNCHER_EXTRA_ARGS": b"--external-launcher",
    b"I_MPI_HYDRA_BOOTSTRAP": b"slurm",
    b"I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": b"--external-launcher",
}
OPENMPI5, INTEL = (pytest.param(mpi, marks=pytest.mark.slow) for mpi in ("openmpi5", "intel"))


def once(mpi):
    """Options for a task that runs mpiexec. The daemons of Open MPI 5 cannot use loopback."""
    loopback = {} if mpi == "openmpi5" else {b"OMPI_MCA_oob_tcp_if_include": b"lo"}
    return {"launch": "once", "environment": SETTINGS | loopback | FROM_RECENT_SLURM}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return partial(mpis.build, directory=tmp_path_factory.mktemp("programs"))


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


@pytest.mark.parametrize("mpi", ["openmpi4", "mpich", OPENMPI5, INTEL])
@pytest.mark.parametrize(("ranks", "output"), [([3], "size=3 sum=6"), ([2, 2, 2], "size=6 sum=21")])
def test_mpiexec_needs_no_flags_even_inside_an_allocation(cluster, build, mpi, ranks, output):
    cluster.prelude = SLURM
    words = (mpiexec(mpi), build(mpi))
    task = cluster.start(ranks, *words, **once(mpi))
    assert task.output() == output + "\n"


@pytest.mark.parametrize("mpi", ["openmpi4", "mpich", INTEL])
def test_the_ranks_of_mpiexec_stay_in_the_slots_of_their_pieces(cluster, mpi):
    """Open MPI 5 runs one daemon for all the pieces on a host."""
    cpus = sorted(os.sched_getaffinity(0))
    slots = [
        {"cpu_ids": (cpus[-1],), "gpu_ids": ("a",)},
        {"cpu_ids": (cpus[0],), "gpu_ids": ("b",)},
    ]
    where = "$(grep Cpus_allowed_list /proc/$$/status)"
    (cluster.work / "report").write_text(f"echo $MATRIX_NODE $CUDA_VISIBLE_DEVICES $FROM {where}")
    script = f"export FROM=script; {mpiexec(mpi)} sh report"
    task = cluster.start([1, 1], script, slots=slots, **once(mpi))
    assert sorted(task.output().splitlines()) == [
        f"n0 a script Cpus_allowed_list: {cpus[-1]}",
        f"n1 b script Cpus_allowed_list: {cpus[0]}",
    ]


@pytest.mark.parametrize("mpi", ["openmpi4", "mpich", OPENMPI5, INTEL])
def test_killing_the_pieces_kills_all_that_mpiexec_started(cluster, mpi):
    words = (mpiexec(mpi), "sh", "-c", "touch $$; exec sleep 300")
    task = cluster.start([1, 1], *words, grace_s=0.1, **once(mpi))
    task.until(lambda: len(list(cluster.work.iterdir())) == 2)
    task.kill()
    task.finish()
    assert not any(daemon.launcher.children() for daemon in cluster.daemons)


def test_an_open_mpi_program_is_not_started_per_rank(cluster, build):
    shutil.copy(build("openmpi4"), cluster.work / "prog")
    failure = cluster.start([2, 1], "./prog", environment=SETTINGS).failure()
    assert failure.reason == "launch"
    assert ADVICE in failure.stderr


@pytest.mark.parametrize("mpi", ["openmpi4", OPENMPI5])
def test_a_wrapped_open_mpi_program_fails_rather_than_run_as_singletons(cluster, build, mpi):
    task = cluster.start([2, 1], f"TMPDIR=$PWD {build(mpi)}", environment=SETTINGS)
    assert ADVICE in task.failure().stderr
    assert not any(outcome.stdout for outcome in task.finish())


@pytest.mark.parametrize(
    ("mpi", "command", "advice"),
    [
        ("cray", "{}", b"uses Cray MPICH and cannot be started per rank; run it through srun"),
        ("cray", "cd / && {} 300; true", b"uses Cray MPICH"),
        ("pmix", "{}", b"needs PMIx and cannot be started per rank"),
        ("pmix", "cd / && {}", b"needs PMIx and cannot be started per rank"),
        ("deaf", "{}", b"ignored our PMI-1 server and cannot be started per rank"),
    ],
)
def test_an_mpi_that_ignores_pmi_1_fails_with_advice(cluster, tmp_path, mpi, command, advice):
    command = command.replace("{}", mpis.build_stand_in(mpi, tmp_path))
    assert advice in cluster.start([2, 1], command, environment=SETTINGS).failure().stderr


def test_a_single_rank_of_any_mpi_may_run_alone(cluster, tmp_path):
    assert cluster.start([1], mpis.build_stand_in("cray", tmp_path)).output() == "rank 0 of 1\n"


@pytest.mark.parametrize(
    ("launch", "command", "advice"),
    [
        ("once", "{}", b"put mpirun or srun before it"),
        ("node", "{}", b"use --ranks-per-node 1"),
        ("node", "cd / && {} 300; true", b"use --ranks-per-node 1"),
    ],
)
def test_an_mpi_program_is_not_started_as_if_it_were_a_launcher(
    cluster, tmp_path, launch, command, advice
):
    command = command.replace("{}", mpis.build_stand_in("deaf", tmp_path))
    assert advice in cluster.start([2, 1], command, launch=launch).failure().stderr


def test_each_node_may_have_an_mpirun_of_its_own(cluster, build):
    script = f"{mpiexec('mpich')} -n 2 {build('mpich')}"
    task = cluster.start([2, 2], script, launch="node", environment=SETTINGS)
    assert task.output() == "size=2 sum=3\n" * 2


@pytest.mark.parametrize("mpi", ["openmpi4", "mpich", OPENMPI5, INTEL])
def test_a_script_that_calls_mpirun_is_not_run_for_each_rank(cluster, build, mpi):
    task = cluster.start([1, 1], f"{mpiexec(mpi)} -n 1 {build(mpi)}", environment=SETTINGS)
    assert b"--launch once" in task.failure().stderr


@pytest.mark.parametrize(("launcher", "mpi"), [("mpich", "openmpi4"), ("openmpi4", "mpich")])
def test_the_mpirun_of_another_mpi_starts_no_singletons(cluster, build, launcher, mpi):
    task = cluster.start([1, 1], mpiexec(launcher), build(mpi), **once(launcher))
    task.failure()
    outcomes = task.finish()
    assert not any(b"size=" in outcome.stdout for outcome in outcomes)


def test_the_mpirun_of_another_mpi_is_caught_inside_a_script(cluster, tmp_path):
    script = f"cd /; {mpiexec('openmpi4')} {mpis.build_stand_in('deaf', tmp_path)} 300"
    failure = cluster.start([2], script, **once("openmpi4")).failure()
    assert b"this mpirun is of another MPI" in failure.stderr


def test_srun_outside_an_allocation_is_refused(cluster):
    (cluster.work / "srun").write_text("#!/bin/sh\n")
    (cluster.work / "srun").chmod(0o700)
    failure = cluster.start([2], "./srun", "prog", launch="once").failure()
    assert b"inside a Slurm allocation" in failure.stderr


@pytest.mark.slow
def test_a_script_does_not_start_open_mpi_4_through_the_mpirun_of_5(cluster, build):
    script = f"cd /; {mpiexec('openmpi5')} {build('openmpi4')} wait"
    failure = cluster.start([2], script, **once("openmpi5")).failure()
    assert b"this mpirun is of another MPI" in failure.stderr
