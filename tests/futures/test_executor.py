"""What the standard pools do."""

import asyncio
import gc
import os
import sys
import threading
from concurrent import futures as cf
from concurrent.futures.process import BrokenProcessPool

import pytest

import matrix
from matrix.client.query.reader import read_job
from matrix.client.tables import open_table
from matrix.cluster.directory import Directory
from tests.conftest import until
from tests.futures.gates import block, occupied


def test_calls_give_their_own_results(pool):
    futures = [pool.submit(pow, number, exp=2) for number in range(5000)]
    assert isinstance(pool, cf.Executor) and isinstance(futures[0], cf.Future)
    assert not cf.wait(futures).not_done
    assert [future.result() for future in futures] == [number**2 for number in range(5000)]


def test_an_exception_arrives_with_its_remote_traceback(pool):
    def inner():
        raise KeyError("missing")

    with pytest.raises(KeyError, match="missing") as caught:
        pool.submit(lambda: inner()).result()
    assert "in inner" in str(caught.value.__cause__)
    assert isinstance(pool.submit(sys.exit, 3).exception(), SystemExit)


def test_a_function_is_never_stale(pool):
    number, numbers = 0, []
    scope = {"__name__": "__main__"}
    exec("def helper(): return LEVEL\ndef level(): return helper()", scope)

    def closure():
        return number

    def total():
        numbers.append(100)
        return sum(numbers)

    futures = []
    for number in range(3):
        scope["LEVEL"] = number
        numbers.append(number)
        futures += [pool.submit(function) for function in (closure, scope["level"], total, total)]
    results = [future.result() for future in futures]
    assert results == [0, 0, 100, 100, 1, 1, 101, 101, 2, 2, 103, 103]


def test_a_function_that_is_used_often_stays_right(pool):
    futures = []
    for step in (1, 2):
        futures += [pool.submit(lambda n, step=step: n + step, 0) for _ in range(3)]

        def add(number, step=step):
            return number + step

        futures += [pool.submit(add, 0) for _ in range(1100)]
    assert [future.result() for future in futures] == [1] * 1103 + [2] * 1103


def test_what_cannot_be_pickled_either_way_fails_only_its_future(pool):
    class Bomb:
        def __reduce__(self):
            return int, ("not a number",)

    lock = threading.Lock()
    for future, error, words in [
        (pool.submit(id, lock), TypeError, "cannot pickle"),
        (pool.submit(lambda: lock), TypeError, "cannot pickle"),
        (pool.submit(lambda: threading.Lock()), TypeError, "cannot pickle"),
        (pool.submit(id, Bomb()), ValueError, "not a number"),
        (pool.submit(lambda: Bomb()), ValueError, "not a number"),
    ]:
        with pytest.raises(error, match=words):
            future.result()
    assert pool.submit(abs, -1).result() == 1


def test_a_crash_or_a_timeout_fails_only_its_future(local):
    with matrix.Executor(local.dir) as pool:
        crash = pool.submit(lambda: __import__("ctypes").string_at(0))
        leaves = pool.submit(os._exit, 0)
        slow = pool.options(timeout="200ms").submit(lambda: threading.Event().wait())
        others = [pool.submit(abs, -number) for number in range(50)]
    errors = [future.exception() for future in (crash, leaves, slow)]
    assert all(isinstance(error, matrix.TaskError) for error in errors)
    assert [error.reason for error in errors] == ["signal", "exit", "timeout"]
    assert [future.result() for future in others] == list(range(50))


def test_retries_repeat_a_function_that_raises(pool):
    def third_time():
        assert os.environ["MATRIX_ATTEMPT"] == "3"
        return "lucky"

    assert pool.options(retries=2).submit(third_time).result() == "lucky"


def test_what_a_function_prints_reaches_the_client(pool, capsys):
    pool.submit(lambda: (print("é" * 20_000), print("aside", file=sys.stderr))).result()
    assert capsys.readouterr() == ("é" * 20_000 + "\n", "aside\n")


def test_cancel_is_true_only_for_a_task_that_will_not_run(local, tmp_path):
    with matrix.Executor(local.dir) as pool, occupied(pool, tmp_path) as busy:
        queued = pool.submit((tmp_path / "queued").touch)
        waiting = pool.options(after=busy).submit((tmp_path / "waiting").touch)
        child, kept = pool.submit(id, queued), pool.submit(abs, -1)
        until(lambda: all(future.running() for future in busy))
        assert not queued.running() and not busy[0].cancel()
        assert queued.cancel() and waiting.cancel() and queued.cancel()
        assert cf.wait([queued, waiting], timeout=0).done == {queued, waiting}
        assert isinstance(child.exception(), matrix.DependencyError)
    assert kept.result() == 1 and not kept.cancel() and not busy[0].running()
    assert not (tmp_path / "queued").exists() and not (tmp_path / "waiting").exists()


@pytest.mark.slow
def test_shutdown_can_cancel_what_has_not_started(local, tmp_path):
    pool = matrix.Executor(local.dir)
    with occupied(pool, tmp_path) as busy:
        queued = [pool.submit(abs, number) for number in range(2000)]
        unread = pool.map(abs, range(100))
        foreign = pool.submit(abs, cf.Future())
        pool.shutdown(wait=False, cancel_futures=True)
        cf.wait(queued)
    pool.shutdown()
    assert all(future.cancelled() for future in [*queued, foreign])
    assert [future.result() for future in busy] == [0, 1]
    with pytest.raises(cf.CancelledError):
        next(unread)
    for late in (
        lambda: pool.submit(abs, 1),
        lambda: pool.shell("true"),
        lambda: pool.map(abs, []),
    ):
        with pytest.raises(RuntimeError, match="after shutdown"):
            late()


def test_a_callback_may_submit(pool):
    last = cf.Future()

    def again(future):
        if future.result() == 5:
            last.set_result("done")
        else:
            pool.options(priority=1).submit(abs, future.result() + 1).add_done_callback(again)

    pool.submit(abs, 0).add_done_callback(again)
    assert last.result() == "done"


def test_as_completed_gives_the_quick_one_first(pool, tmp_path):
    with occupied(pool, tmp_path, 1) as (slow,):
        quick = pool.submit(abs, 1)
        order = cf.as_completed([slow, quick])
        assert next(order) is quick
    assert next(order) is slow


async def test_it_serves_an_event_loop(pool):
    loop = asyncio.get_running_loop()
    calls = [loop.run_in_executor(pool, abs, -number) for number in range(10)]
    assert await asyncio.gather(*calls) == list(range(10))


def test_max_workers_bounds_what_runs_at_once(local, tmp_path):
    def alone():
        (tmp_path / "busy").mkdir()
        threading.Event().wait(0.02)
        (tmp_path / "busy").rmdir()

    with matrix.Executor(local.dir, max_workers=1) as pool:
        futures = [pool.options(priority=number % 2).submit(alone) for number in range(12)]
    assert not any(future.exception() for future in futures)


def test_a_max_workers_beyond_the_cores_is_explained_once(local, caplog):
    with matrix.Executor(local.dir, max_workers=2):
        assert not caplog.records
    with matrix.Executor(local.dir, max_workers=8) as pool:
        pool.options(priority=1)
    [message] = caplog.messages
    assert "max_workers is 8" in message and "LocalCluster(cores=8)" in message


@pytest.mark.slow
def test_a_cluster_that_claims_eight_cores_runs_eight_at_once(tmp_path):
    with (
        matrix.LocalCluster(cores=8) as cluster,
        matrix.Executor(cluster.dir, max_workers=8) as pool,
        occupied(pool, tmp_path, 8) as busy,
    ):
        assert not any(future.done() for future in busy)


@pytest.mark.slow
@pytest.mark.parametrize("through", ["submit", "map"])
def test_the_replacement_of_leaking_workers_is_told_once(local, caplog, through):
    def leak(_):
        vars(sys).setdefault("leaked", []).append(b"x" * (20 << 20))
        threading.Event().wait(0.06)

    with matrix.Executor(local.dir, max_workers=1) as pool:
        limited = pool.options(mem="200M")
        if through == "map":
            results = list(limited.map(leak, range(30)))
        else:
            results = [limited.submit(leak, number).result() for number in range(30)]
    assert results == [None] * 30
    assert caplog.text.count("'leak' ran in another worker") == 1


def test_an_initializer_that_fails_breaks_the_executor_and_ends_its_job(local, tmp_path, caplog):
    def initialize():
        block(tmp_path)
        int("x")

    with matrix.Executor(local.dir, initializer=initialize) as pool:
        futures = [pool.shell("sleep 600"), *(pool.submit(abs, n) for n in range(20))]
        futures += pool.submit(abs, futures[-1]), pool.submit(abs, cf.Future())
        results = pool.map(abs, range(100))
        (tmp_path / "open").touch()
        for late in (
            *(future.result for future in futures),
            lambda: next(results),
            lambda: pool.submit(abs, 1),
            lambda: pool.shell("true"),
            lambda: pool.map(abs, [1]),
        ):
            with pytest.raises(BrokenProcessPool, match="initializer failed") as caught:
                late()
            assert 'int("x")' in str(caught.value.__cause__)
    assert ["initializer failed" in message for message in caplog.messages] == [True]
    with open_table(Directory(local.dir)) as table:
        assert read_job(table, pool.job).summary().is_finished


def test_an_executor_that_is_dropped_finishes_its_work_and_ends(local, tmp_path):
    before = set(threading.enumerate())
    future = matrix.Executor(local.dir).options(retries=1).submit(block, tmp_path)
    gc.collect()
    (tmp_path / "open").touch()
    assert future.result() == "task"
    until(lambda: set(threading.enumerate()) <= before)


def test_results_of_more_chunks_than_have_long_polls_are_found_by_their_counts(local, monkeypatch):
    monkeypatch.setattr("matrix.futures.job.MAX_LONG_POLLS", 1)
    monkeypatch.setattr("matrix.futures.submit.outbox.CHUNK_TASKS", 3)
    with matrix.Executor(local.dir) as pool:
        futures = [pool.submit(abs, -number) for number in range(600)]
    assert [future.result() for future in futures] == list(range(600))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"cpu": 1}, TypeError, "no option 'cpu'"),
        ({"cpus": 0}, ValueError, "cpus must be a whole number"),
        ({"cpus": 9}, ValueError, "no node can run this task"),
        ({"gpus": 99}, ValueError, "no node can run this task"),
        ({"mem": "4"}, ValueError, "not a size"),
        ({"timeout": "soon"}, ValueError, "not a duration"),
        ({"timeout": 0}, ValueError, "more than 0"),
        ({"ranks": 1, "nodes": 2}, ValueError, "do not make 2 nodes"),
        ({"launch": "once"}, ValueError, "needs ranks"),
        ({"env": {"A": 1}}, ValueError, "names to strings"),
        ({"after": [1]}, TypeError, "list of futures"),
        ({"inputs": "a"}, ValueError, "options for shell"),
        ({"stream": "no"}, ValueError, "True or False"),
        ({"stdout": 1}, ValueError, "takes a path"),
        ({"stderr": ""}, ValueError, "takes a path"),
    ],
)
def test_bad_options_are_refused_at_once(pool, options, error, words):
    with pytest.raises(error, match=words):
        pool.options(**options).submit(abs, 1)
