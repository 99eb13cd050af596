"""`matrix up --triples` and `--stores`, on this machine."""

import os
import shutil
import sys

import pytest

from matrix import Executor, TaskError
from tests.conftest import PATIENCE_S, until
from tests.faults.support import kill_everything, lines

HOG = f"{sys.executable} -c 'import time; x = b\"x\" * (150 << 20); time.sleep(60)'"


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_triples_run_two_at_a_time_on_their_own_cores_with_half_the_memory(matrix, gate):
    matrix("up", "--triples", "1,2,1", "--mem", "200M")
    script = "grep Cpus_allowed_list /proc/self/status >> starts; flock -s gate true"
    client = matrix.start("run", "--array", "1-3", script)
    until(lambda: len(lines(matrix.cwd / "starts")) == 2)
    until(lambda: matrix.json("status", 1)[0]["running"] == 2)
    cpus = sorted(int(line.split()[1]) for line in lines(matrix.cwd / "starts"))
    assert cpus == sorted(os.sched_getaffinity(0))[:2]
    gate.open()
    assert client.wait(PATIENCE_S) == 0
    assert "over its limit of 100.0 MiB" in matrix("run", HOG, status=1).stderr
    with Executor(matrix.dir) as pool, pytest.raises(TaskError) as failure:
        pool.shell(HOG).result()
    assert failure.value.reason == "memory"


@pytest.mark.slow
def test_triples_set_the_threads_of_commands_and_functions(matrix, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert "2 nodes, 12 cores" in matrix("up", "--triples", "2,2,3", "--no-pin").stderr
    with Executor(matrix.dir) as pool:
        assert pool.submit(os.getenv, "OMP_NUM_THREADS").result() == "3"
        assert pool._max_workers == 4


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--triples 1,2", "is not NODES,PPN,THREADS"),
        ("--triples 1,2,1 --cores 2", "Leave one out"),
        ("--triples 3,1,1 --hosts a,b", "asks for 3 nodes, and there are 2"),
    ],
)
def test_shapes_that_make_no_sense_are_refused(matrix, options, said):
    assert said in matrix("up", *options.split(), status=2).stderr


@pytest.mark.slow
def test_local_stores_come_back_at_a_stop_and_are_missed_if_their_disk_is_lost(matrix):
    disk = matrix.cwd / "disk"
    matrix("run", "echo", "kept")
    matrix("up", "--stores", disk)
    assert list(disk.glob("*/CURRENT"))
    matrix("down")
    assert not os.listdir(disk)
    assert matrix("logs", 1).stdout == "kept\n"
    matrix("up", "--stores", disk)
    kill_everything(matrix)
    shutil.rmtree(disk)
    assert "--accept-loss" in matrix("up", status=3).stderr
