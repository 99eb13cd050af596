"""Whole programs, and what happens when they or their clusters die."""

import ctypes
import operator
import os
import signal
import subprocess
import sys
import textwrap
from concurrent import futures as cf
from pathlib import Path

import pytest

from matrix import Executor
from matrix.model.requests import ABSENT_S
from tests.conftest import PATIENCE_S, until
from tests.faults.support import await_death, daemons, epoch, is_dead, view
from tests.futures.gates import occupied

ROOT = Path(__file__).parents[2]


def start(matrix, source, *arguments):
    (script := matrix.cwd / "script.py").write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, script, *arguments],
        cwd=matrix.cwd,
        env=matrix.env | {"PYTHONPATH": str(ROOT)},
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def test_importing_the_package_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import matrix; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"matrix\n"


@pytest.mark.slow
def test_a_script_starts_its_own_cluster_and_finishes_its_work_at_exit(matrix):
    (matrix.cwd / "beside.py").write_text("def double(x): return 2 * x")
    source = """
        import dataclasses, beside, matrix

        OFFSET = None

        @dataclasses.dataclass
        class Point:
            x: int

        def prepare(offset):
            global OFFSET
            OFFSET = offset

        def move(point):
            return Point(beside.double(point.x) + OFFSET)

        pool = matrix.Executor(initializer=prepare, initargs=[1])
        print(pool.submit(move, Point(2)).result() == Point(5))
        pool.submit(print, pool.submit(beside.double, 21))
    """
    assert start(matrix, source).communicate(timeout=PATIENCE_S) == ("True\n42\n", "")
    (status,) = matrix.json("status")
    assert (status["total"], status["succeeded"]) == (3, 3)
    matrix("submit", "true", status=3)


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_a_client_that_dies_takes_its_tasks_along(matrix, local, death):
    source = """
        import os, sys, time, matrix

        pool = matrix.Executor(sys.argv[1])
        futures = [pool.submit(time.sleep, 1000) for _ in range(5)]
        while not any(future.running() for future in futures):
            time.sleep(0.01)
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        print(pool.job, flush=True)
        futures[0].result()
    """
    with start(matrix, source, local.dir) as client:
        job = int(client.stdout.readline())
        client.send_signal(death)
        matrix("wait", "--dir", local.dir, job, status=1)
        (status,) = matrix.json("status", "--dir", local.dir, job)
        assert status["cancelled"] == status["total"] > 0


@pytest.mark.slow
def test_a_local_cluster_stays_while_its_process_is_silent_and_stops_when_that_dies(matrix):
    source = """
        import ctypes, sys, matrix

        with matrix.LocalCluster(nodes=2, cores=1, dir=".matrix"):
            ctypes.PyDLL(None).sleep(int(sys.argv[1]))  # With the GIL.
            with matrix.Executor() as pool:
                print(pool.submit(abs, -1).result(), flush=True)
            input()
    """
    with start(matrix, source, str(int(3 * ABSENT_S))) as client:
        assert client.stdout.readline() == "1\n"
        assert epoch(matrix).number == 1
        nodes = daemons(matrix).values()
        assert not any(map(is_dead, nodes))
        client.kill()
        await_death(nodes)


@pytest.mark.slow
def test_a_cancel_from_outside_cancels_the_futures(matrix, local, tmp_path):
    with Executor(local.dir) as pool, occupied(pool, tmp_path) as busy:
        futures = [*busy, pool.submit(abs, 1), pool.submit(abs, 2)]
        results = pool.map(abs, range(100_000))
        matrix("cancel", "--dir", local.dir, pool.job)
        futures.append(pool.submit(abs, 3))
        cf.wait(futures)
        assert all(future.cancelled() for future in futures)
        with pytest.raises(cf.CancelledError):
            next(results)


@pytest.mark.slow
def test_keeping_the_gil_costs_no_lease_and_a_stop_leaves_nothing_hanging(matrix, tmp_path):
    def hog():
        ctypes.PyDLL(None).sleep(3)
        return os.environ["MATRIX_ATTEMPT"]

    matrix("up", "--local-nodes", 2, "--cores", 1, "--lease", "2s")
    with Executor(matrix.dir) as pool:
        future = pool.submit(hog)
        ctypes.PyDLL(None).sleep(3)
        assert future.result() == "1"
        assert [node["state"] for node in matrix.json("nodes")] == ["up", "up"]

        with occupied(pool, tmp_path) as busy:
            results = pool.map(abs, range(1000))
            matrix("down")
        assert all(isinstance(future.exception(), cf.BrokenExecutor) for future in busy)
        for late in (lambda: next(results), lambda: pool.submit(abs, 1)):
            with pytest.raises(cf.BrokenExecutor, match="stopped"):
                late()


@pytest.mark.slow
def test_a_graph_completes_while_a_node_is_killed(matrix):
    matrix("up", "--local-nodes", 3, "--cores", 1, "--lease", "2s")
    pid = matrix.json("nodes")[0]["pid"]
    with Executor(matrix.dir) as pool:
        shared = pool.submit(bytes, 3_000_000)
        layers = [[pool.submit(abs, 1) for _ in range(20)]]
        for _ in range(30):
            last = layers[-1]
            layers.append([pool.submit(operator.add, last[i - 1], last[i]) for i in range(20)])
        total = pool.submit(lambda parts, blob: sum(parts) + len(blob), layers[-1], shared)
        layers[3][0].result()
        os.kill(pid, signal.SIGKILL)
        assert total.result() == 20 * 2**30 + 3_000_000
    until(lambda: view(matrix).departed)
