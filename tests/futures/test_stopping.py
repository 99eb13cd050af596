"""`kill`, and the tasks that `map` and joblib leave behind."""

import os
import signal
import threading
import time
from concurrent import futures as cf

import joblib
import psutil
import pytest

import matrix
from matrix.futures.submit import abandoned
from tests.conftest import PATIENCE_S, until
from tests.futures.gates import block, occupied, started
from tests.interrupts import interrupted_everywhere

pytestmark = pytest.mark.slow


@pytest.fixture
def gate(tmp_path):
    yield tmp_path
    (tmp_path / "open").touch()


def both_cores_are_free(pool, gate):
    (other := gate / "other").mkdir()
    with occupied(pool, other) as busy:
        pass
    return [future.result() for future in busy] == [0, 1]


def test_kill_ends_a_task_in_any_state_and_no_other(pool, gate):
    done = pool.submit(abs, -1)
    done.result()
    with occupied(pool, gate) as (running, spared):
        before, queued, after = (pool.submit((gate / name).touch) for name in "abc")
        waiting = pool.options(after=spared).submit((gate / "d").touch)
        in_client = pool.submit(abs, cf.Future())
        child = pool.submit(id, running)
        pool.kill(queued, waiting, in_client, done)
        pool.kill(running, running)
        assert all(future.cancelled() for future in (queued, waiting, in_client, running))
        assert isinstance(child.exception(), matrix.DependencyError)
        assert (before.result(), after.result(), done.result()) == (None, None, 1)
    assert spared.result() == 1
    assert [path.name for path in sorted(gate.glob("?"))] == ["a", "c"]


def test_kill_refuses_futures_that_are_not_its_own_and_kills_none(local, pool, gate):
    with matrix.Executor(local.dir) as other, occupied(pool, gate, 1) as (own,):
        for foreign in cf.Future(), other.submit(abs, cf.Future()), 3, [own]:
            with pytest.raises(ValueError, match="futures of this executor"):
                pool.kill(own, foreign)
        other.shutdown(cancel_futures=True)
    assert own.result() == 0


def test_a_task_may_be_killed_as_soon_as_it_is_submitted(pool, gate):
    for number in range(5):
        pool.kill(future := pool.submit(block, gate, number))
        assert future.cancelled()
    assert both_cores_are_free(pool, gate)


def test_kill_returns_once_a_call_that_ignores_sigterm_is_dead(pool, gate):
    def stubborn():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        block(gate, os.getpid())

    future = pool.options(grace=0.2, retries=2).submit(stubborn)
    [path] = until(lambda: list(gate.glob("started-*")))
    pool.kill(future)
    assert future.cancelled() and not psutil.pid_exists(int(path.name.split("-")[1]))
    assert both_cores_are_free(pool, gate) and started(gate) == 1


def test_the_calls_in_a_batch_with_a_killed_one_run_once(pool, gate):
    def work(number):
        return block(gate) if number == 1500 else (gate / str(number)).mkdir()

    futures = [pool.submit(work, number) for number in range(2000)]
    until(lambda: started(gate))
    pool.kill(futures.pop(1500))
    assert [future.result() for future in futures] == [None] * 1999


def test_chains_beside_a_killed_one_get_their_values(pool, gate):
    def step(number, blocks=False):
        return block(gate) if blocks else number + 1

    def chain(blocks):
        last = 0
        for _ in range(50):
            last = pool.submit(step, last)
        return pool.submit(step, last, blocks)

    assert chain(False).result() == 51  # Only calls that are known to be quick are fused.
    ends = [chain(number == 10) for number in range(20)]
    until(lambda: started(gate))
    pool.kill(ends.pop(10))
    assert [end.result() for end in ends] == [51] * 19


def interrupt_when(condition):
    main = threading.main_thread().ident

    def watch():
        until(condition)
        signal.pthread_kill(main, signal.SIGINT)

    threading.Thread(target=watch).start()


@pytest.mark.parametrize("through", ["map", "joblib"])
def test_ctrl_c_stops_the_running_calls_and_says_so(pool, gate, caplog, through):
    with pytest.raises(KeyboardInterrupt):
        interrupt_when(lambda: started(gate) == 2)
        if through == "map":
            list(pool.map(block, [gate] * 50, range(50)))
        else:
            calls = (joblib.delayed(block)(gate, number) for number in range(50))
            joblib.Parallel(backend=pool.joblib_backend())(calls)
    assert both_cores_are_free(pool, gate)
    assert "stopping" in caplog.text and "other tasks are waiting" not in caplog.text


def fail_beside_another(gate, number):
    if number:
        return block(gate, number)
    while not started(gate):
        time.sleep(0.01)
    raise KeyError(number)


def test_a_failure_in_joblib_stops_the_other_batches(pool, gate):
    with pytest.raises(KeyError):
        calls = (joblib.delayed(fail_beside_another)(gate, number) for number in range(2))
        joblib.Parallel(backend=pool.joblib_backend())(calls)
    assert both_cores_are_free(pool, gate)


def abandon(pool, gate, how):
    if how == "failure":
        with pytest.raises(KeyError):
            next(pool.map(fail_beside_another, [gate] * 2, range(2)))
        return
    timeout = 0 if how == "timeout" else None
    results = pool.map(lambda number: number and block(gate), [timeout == 0, 1], timeout=timeout)
    until(lambda: started(gate))
    if how == "timeout":
        with pytest.raises(TimeoutError):
            next(results)
    else:
        next(results)
        results.close()


@pytest.mark.parametrize("how", ["timeout", "failure", "closed"])
def test_an_abandoned_map_gives_way_to_later_tasks(pool, gate, caplog, how):
    abandon(pool, gate, how)
    assert both_cores_are_free(pool, gate)
    assert "of an abandoned map, as other tasks are waiting" in caplog.text


def test_an_abandoned_call_gives_up_its_place_under_max_workers(local, gate):
    with matrix.Executor(local.dir, max_workers=1) as pool:
        results = pool.map(block, [gate], timeout=0)
        until(lambda: started(gate))
        with pytest.raises(TimeoutError):
            next(results)
        assert pool.submit(abs, -1).result(PATIENCE_S) == 1


def test_an_abandoned_call_that_is_in_nobodys_way_finishes(local, gate, caplog, monkeypatch):
    def work(number):
        fail_beside_another(gate, number)
        (gate / "finished").touch()

    looks, queued = [], abandoned._has_queued
    monkeypatch.setattr(abandoned, "_has_queued", lambda *args: looks.append(1) or queued(*args))
    with matrix.Executor(local.dir) as pool:
        with pytest.raises(KeyError):
            next(pool.map(work, range(2)))
        assert pool.submit(abs, -1).result(PATIENCE_S) == 1
        until(lambda: len(looks) > 2)
        (gate / "open").touch()
    assert (gate / "finished").exists() and not caplog.records


@pytest.mark.parametrize("has_parent", [False, True])
def test_ctrl_c_at_any_moment_of_a_submit_leaves_the_executor_working(local, has_parent):
    with matrix.Executor(local.dir) as pool:
        parent = pool.submit(abs, -1000)
        argument = parent if has_parent else parent.result()
        moments = 0
        for moments, _ in enumerate(interrupted_everywhere(lambda: pool.submit(abs, argument))):
            assert pool.submit(abs, -moments).result(PATIENCE_S) == moments
        assert moments > 20
        until(lambda: not pool._job.callbacks.unfinished)
