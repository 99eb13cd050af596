"""Functions with ranks. The cluster has two nodes of one core, so two ranks span both."""

import ctypes.util
import logging
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from matrix import Executor, LocalCluster, TaskError
from matrix.futures.ranks import world
from tests.conftest import until
from tests.futures.stored import files_of_calls
from tests.mpis import installed, mpiexec

pytestmark = pytest.mark.slow


@pytest.fixture
def two(pool):
    """It needs no MPI."""
    return pool.options(ranks=2, launch="rank")


@pytest.fixture(params=["openmpi", *(n for n in ("mpich", "openmpi5"))])
def mpi(request, tmp_path):
    """The variables with which mpi4py loads this MPI."""
    pytest.importorskip("mpi4py")
    if request.param == "openmpi5":
        folder = Path(mpiexec("openmpi5")).parents[1] / "lib"
        return {"MPI4PY_MPIABI": "openmpi", "LD_LIBRARY_PATH": str(folder), "OMPI_MCA_pml": "ob1"}
    installed(f"mpirun.{request.param}")
    if request.param == "openmpi":
        return {"MPI4PY_LIBMPI": "libmpi.so.40", "OMPI_MCA_pml": "ob1"}
    # Debian names the library otherwise than mpi4py's wheel expects.
    [library] = Path("/usr/lib").glob(f"*/{ctypes.util.find_library('mpich')}")
    (tmp_path / "libmpi.so.12").symlink_to(library)
    return {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": str(tmp_path), "UCX_NET_DEVICES": "lo"}


@pytest.fixture
def allreduce():
    def allreduce(x):
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
        return comm.rank, int(os.environ["RANK"]), comm.size, comm.allreduce(x)

    return allreduce


def are_dead(folder):
    pids = [path.name for path in folder.glob("[0-9]*")]
    return len(pids) == 2 and not any(Path("/proc", pid).exists() for pid in pids)


def test_every_rank_is_in_one_world(pool, mpi, allreduce):
    future = pool.options(ranks=2, env=mpi).submit(allreduce, pool.submit(abs, -3))
    assert future.result() == [(0, 0, 2, 6), (1, 1, 2, 6)]


@pytest.mark.parametrize("options", [{"ranks": 3}, {"ranks": 2}, {"nodes": 2, "launch": "once"}])
def test_ranks_may_share_a_node_or_take_whole_ones(mpi, allreduce, options):
    with LocalCluster(nodes=2, cores=2) as cluster, Executor(cluster.dir) as pool:
        size = options.get("ranks", 2)
        results = pool.options(env=mpi, **options).submit(allreduce, 1).result()
        assert results == [(rank, rank, size, size) for rank in range(size)]


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_exception_ends_the_ranks_that_wait_for_it(pool, mpi, culprit, tmp_path, capsys):
    def fail():
        from mpi4py import MPI

        (tmp_path / str(os.getpid())).touch()
        print("rank", MPI.COMM_WORLD.rank)
        MPI.COMM_WORLD.Barrier()
        if MPI.COMM_WORLD.rank == culprit:
            raise KeyError("mine")
        MPI.COMM_WORLD.Barrier()

    error = pool.options(ranks=2, env=mpi).submit(fail).exception()
    assert (type(error), error.args) == (KeyError, ("mine",))
    assert error.__notes__ == [f"Raised in rank {culprit} of 2."]
    assert are_dead(tmp_path)
    assert sorted(capsys.readouterr().out.splitlines()) == ["rank 0", "rank 1"]


def test_an_mpi_that_is_started_the_wrong_way_fails(pool, mpi, allreduce):
    error = pool.options(nodes=2, launch="node", env=mpi).submit(allreduce, 1).exception()
    assert "would be its only rank" in str(error) or "COMM_WORLD has size 1" in str(error)


def test_a_world_of_another_size_is_refused(monkeypatch):
    lone = SimpleNamespace(
        Is_initialized=lambda: True,
        Is_finalized=lambda: False,
        COMM_WORLD=SimpleNamespace(Get_size=lambda: 1),
        get_vendor=lambda: ("Some MPI", ()),
    )
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", lone)
    world.refuse_other_size(1)
    with pytest.raises(RuntimeError, match="has size 1, and the task has 4 ranks: Some MPI"):
        world.refuse_other_size(4)


def test_without_mpi4py_only_a_function_that_imports_it_fails(pool, allreduce, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['mpi4py'] = None")
    lacking = pool.options(ranks=2, env={"PYTHONPATH": str(tmp_path)})
    assert lacking.submit(os.getenv, "MATRIX_RANK").result() == ["0", "1"]
    with pytest.raises(ModuleNotFoundError, match="mpi4py"):
        lacking.submit(allreduce, 1).result()
    with pytest.raises(ValueError, match="mpi4py cannot be imported"):
        lacking.options(launch="once").submit(abs, 1)


@pytest.mark.parametrize("size", [5000, 100_000])
def test_large_values_pass_in_and_out_and_leave_one_file(local, size):
    with Executor(local.dir) as pool:
        scaled = pool.options(ranks=2, launch="rank").submit(
            lambda x: x * (1 + int(os.environ["MATRIX_RANK"])), pool.submit(np.ones, size)
        )
        assert pool.submit(np.sum, scaled).result() == 3 * size
        until(lambda: len(files_of_calls(local, pool)) == (size > 5000))
        assert [part.sum() for part in scaled.result()] == [size, 2 * size]


def test_a_large_exception_of_another_node_is_raised_after_the_retries(two, capsys):
    def fail():
        if os.environ["MATRIX_RANK"] == "1":
            print("attempt", os.environ["MATRIX_ATTEMPT"])
            raise KeyError(bytes(300_000))

    error = two.options(retries=1).submit(fail).exception()
    assert (type(error), error.args) == (KeyError, (bytes(300_000),))
    assert capsys.readouterr().out == "attempt 2\n"


@pytest.mark.parametrize("rank", ["0", "1"])
@pytest.mark.parametrize(
    ("end", "reason", "words"),
    [
        (lambda: os._exit(0), "exit", "exited before its function had returned"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal", "killed by signal 9"),
    ],
)
def test_a_rank_that_does_not_return_fails_the_task(two, rank, end, reason, words):
    error = two.submit(lambda: os.environ["MATRIX_RANK"] == rank and end()).exception()
    assert isinstance(error, TaskError)
    assert error.reason == reason
    assert words in str(error)


def test_a_timeout_and_a_kill_end_every_rank(pool, tmp_path):
    def hang():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    future = pool.options(ranks=2).submit(hang)
    until(lambda: len(list(tmp_path.iterdir())) == 2)
    pool.kill(future)
    assert future.cancelled()
    assert are_dead(tmp_path)
    assert pool.options(ranks=2, timeout=1).submit(hang).exception().reason == "timeout"


def test_each_rank_is_initialized_and_each_item_of_a_map_is_a_call(local):
    with Executor(local.dir, initializer=os.chdir, initargs=["/usr"]) as pool:
        results = pool.options(ranks=2).map(
            lambda x: (x, os.getcwd(), os.environ["MATRIX_RANK"]), "ab", chunksize=2
        )
        assert list(results) == [[(x, "/usr", "0"), (x, "/usr", "1")] for x in "ab"]


def test_all_ranks_print_to_the_file(pool, tmp_path):
    (out := tmp_path / "out").write_text("old\n")
    pool.options(ranks=2, stdout=out).submit(lambda: print(os.environ["MATRIX_RANK"])).result()
    assert sorted(out.read_text().split()) == ["0", "1"]


def test_a_chain_of_dropped_calls_has_every_link(two):
    def step(parts):
        return parts[0] + 1

    last = [np.zeros(100_000)]
    for _ in range(4):
        last = two.submit(step, last)
    assert [part[0] for part in last.result()] == [4, 4]


def test_libraries_that_expect_one_result_refuse_ranks(two):
    with pytest.raises(ValueError, match="ranks give a list"):
        two.get({"x": 1}, "x")


def test_what_every_rank_logs_reaches_our_handlers(two, caplog):
    two.submit(lambda: logging.getLogger("app").warning(os.environ["MATRIX_RANK"])).result()
    assert [record.message for record in caplog.records if record.name == "app"] == ["0", "1"]
