"""Tasks that submit tasks."""

import os
import signal
from concurrent.futures import as_completed

import pytest

import matrix
from matrix.model.job import CHILD_CHUNKS, MAX_DEPTH
from matrix.model.node_requests import GetStatus
from tests.conftest import until
from tests.futures.durable.calls import fibonacci, gated, noted
from tests.futures.gates import started

pytestmark = pytest.mark.slow


def test_a_recursion_deeper_than_the_cores_finishes(pool):
    assert pool.submit(fibonacci, 4).result() == 3


def test_there_is_no_current_executor_outside_a_task():
    with pytest.raises(RuntimeError, match="for a function that an executor is running"):
        matrix.current_executor()


def use_everything(folder):
    os.chdir(folder)
    with matrix.current_executor() as pool:
        large = pool.submit(bytes, 1_000_000)
        size = pool.options(retries=1).submit(len, large)
        said = pool.shell("echo $MODE; pwd", text=True)
        singly = [pool.submit(abs, -n).result() for n in range(3 * CHILD_CHUNKS)]
        mapped = sum(pool.map(abs, range(3000)))
        [last] = as_completed([pool.submit(print, "from a child")])
    return pool.job, size.result(), said.result().stdout.split(), singly[-1], mapped, last.result()


def test_children_are_tasks_of_the_job_in_their_parents_setting(pool, tmp_path, capsys):
    found = pool.options(env={"MODE": "fast"}).submit(use_everything, tmp_path).result()
    last = 3 * CHILD_CHUNKS - 1
    assert found == (pool.job, 1_000_000, ["fast", str(tmp_path)], last, sum(range(3000)), None)
    assert capsys.readouterr().out == "from a child\n"


def start_and_return(log):
    matrix.current_executor().submit(noted, log, "child")


def test_a_call_that_returns_waits_for_its_children(pool, tmp_path):
    pool.submit(start_and_return, tmp_path / "log").result()
    assert (tmp_path / "log").read_text() == "child\n"


def descend():
    return matrix.current_executor().submit(descend).result()


def test_an_endless_recursion_stops_at_the_stated_depth(pool):
    with pytest.raises(RecursionError, match=f"depth of {MAX_DEPTH}"):
        pool.submit(descend).result()


def crash_once(log):
    pool = matrix.current_executor()
    done, running = pool.submit(noted, log, "done"), pool.submit(gated, log, "running")
    done.result()
    if os.environ["MATRIX_ATTEMPT"] == "1":
        while not running.running():
            pass
        os.kill(os.getpid(), signal.SIGKILL)
    (log.parent / "open").touch()
    return done.result(), running.result()


def test_a_call_that_runs_again_adopts_its_children(tmp_path):
    with matrix.LocalCluster(cores=3) as cluster, matrix.Executor(cluster.dir) as pool:
        log = tmp_path / "log"
        assert pool.options(retries=1).submit(crash_once, log).result() == ("done", "running")
    assert sorted(log.read_text().split()) == ["done", "running"]


def wait_for_ever(log, depth, make_pool):
    below = (wait_for_ever, log, depth - 1, make_pool) if depth else (gated, log, os.getpid())
    with make_pool() as pool:
        return pool.submit(*below).result()


@pytest.mark.parametrize("make_pool", [matrix.current_executor, matrix.Executor])
def test_killing_a_task_cancels_all_that_is_below_it(local, tmp_path, make_pool):
    with matrix.Executor(local.dir) as pool:
        future = pool.submit(wait_for_ever, tmp_path / "log", 1, make_pool)
        until(lambda: started(tmp_path))
        pool.kill(future)
        until(lambda: not any(status.running for status in statuses(pool)))


def statuses(pool):
    return pool._job.session.ask_nodes(GetStatus()).values()


def fail_and_leave(log):
    matrix.current_executor().submit(gated, log, "child")
    raise ValueError("the parent")


def test_the_children_of_a_call_that_raises_are_cancelled_so_that_the_job_can_end(local, tmp_path):
    with matrix.Executor(local.dir) as pool, pytest.raises(ValueError, match="the parent"):
        pool.submit(fail_and_leave, tmp_path / "log").result()


def submit_after_the_gate(log):
    gated(log, "parent")
    pool = matrix.current_executor()
    return pool.submit(abs, pool.submit(int, "-1")).result()


def test_a_running_call_still_finishes_when_queued_ones_are_cancelled(local, tmp_path):
    with matrix.Executor(local.dir, max_workers=1) as pool:
        running = pool.submit(submit_after_the_gate, tmp_path / "log")
        until(lambda: started(tmp_path))
        queued = pool.submit(abs, 0)
        pool.shutdown(wait=False, cancel_futures=True)
        until(queued.cancelled)
        (tmp_path / "open").touch()
    assert running.result() == 1
