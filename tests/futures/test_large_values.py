"""Values in files, from their writing to their deletion."""

import asyncio
import gc
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import joblib
import numpy as np
import pytest

from matrix import Executor, LocalCluster
from matrix.client.value_files import JobFiles
from matrix.cluster.directory import Directory
from matrix.futures import segments, sweeper
from matrix.futures.blobs import Blobs
from matrix.futures.results.downloads import _before_fork
from matrix.futures.watchdog import Watchdog
from tests.conftest import PATIENCE_S, until
from tests.futures.gates import block
from tests.futures.stored import files_of_calls
from tests.futures.test_job import start

FILE, BLOB = 100_000, 10_000
"""Lengths of arrays that are stored in these ways."""


@pytest.fixture
def files(local, pool, monkeypatch):
    """Lists the job's files. All must go when the test ends, with no garbage collection."""

    def names():
        return files_of_calls(local, pool)

    pool.submit(int).result()
    monkeypatch.setattr(sweeper, "LINGER_S", 0.0)
    until(lambda: not names())
    gc.disable()
    try:
        yield names
        until(lambda: pool._job._storage.sweeper.sweep() or not names())
    finally:
        gc.enable()


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: calls.append(name) or real(*args, **kw))
    return calls


def test_a_task_may_write_to_its_arrays_without_affecting_anyone(pool, files):
    def spoil(first, second, third):
        first += 1
        second += 2
        return first[0], second[0], third[0]

    zeros, array = pool.submit(np.zeros, FILE), np.zeros(FILE)
    futures = [pool.submit(spoil, zeros, array, array.copy()) for _ in range(6)]
    assert [future.result() for future in futures] == [(1, 2, 0)] * 6
    zeros.result()[0] = 9
    assert pool.submit(np.any, zeros).result() == np.False_


def test_a_worker_maps_its_arguments_only_for_the_call(pool, files):
    def mapped(*_):
        with open("/proc/self/maps") as lines:
            return sum("/values/" in line for line in lines)

    parent = pool.submit(np.ones, FILE)
    assert [pool.submit(mapped, parent).result() for _ in range(4)] == [1] * 4


@pytest.mark.parametrize("length", [FILE, BLOB])
def test_a_result_is_downloaded_once_and_only_when_asked_for(pool, files, monkeypatch, length):
    downloads = spy(monkeypatch, *((JobFiles, "fetch") if length == FILE else (Blobs, "read")))
    future = pool.submit(np.arange, length)
    assert pool.submit(len, future).result() == length
    assert (future.exception(), future.has_file, downloads) == (None, length == FILE, [])
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(lambda _, future=future: future.result(), range(4))
    assert all(other is first for other in others)
    assert len(downloads) == 1
    del future
    until(lambda: not files())
    assert np.array_equal(first, np.arange(length))


@pytest.mark.parametrize("chunksize", [None, 1, 3])
def test_a_map_downloads_as_it_is_read_and_deletes_the_rest(pool, files, monkeypatch, chunksize):
    downloads = spy(monkeypatch, JobFiles, "fetch")
    results = pool.map(np.full, [FILE] * 6, range(6), chunksize=chunksize)
    until(lambda: not pool._job.callbacks.unfinished)
    assert (len(files()) >= 2, downloads) == (True, [])
    assert [next(results)[-1] for _ in range(4)] == [0, 1, 2, 3]


def test_a_parent_stays_until_its_dependant_is_recorded(pool, files, tmp_path):
    gate = pool.submit(block, tmp_path)
    parent = pool.submit(np.ones, FILE)
    wait([parent])
    child = pool.submit(lambda array, _: array.sum(), parent, gate)
    del parent
    pool._job._storage.sweeper.sweep()
    assert len(files()) == 1
    (tmp_path / "open").touch()
    assert child.result() == FILE
    until(lambda: not files())


def test_failures_and_callbacks_keep_no_value_stored(pool, files):
    def throw(array):
        raise ValueError(array)

    parent, called = pool.submit(np.ones, FILE), threading.Event()
    raised = pool.submit(throw, parent)
    skipped = pool.submit(max, raised, parent, np.zeros(FILE))
    unpicklable = pool.submit(max, parent, threading.Lock())
    parent.add_done_callback(lambda _, parent=parent: called.set())
    del parent
    assert raised.exception().args[0].sum() == FILE
    assert skipped.exception() and unpicklable.exception()
    assert called.wait(PATIENCE_S)
    until(lambda: not files())


def test_a_loop_writes_its_arguments_once(pool, files, monkeypatch):
    monkeypatch.setattr(sweeper, "LINGER_S", 1000)
    writes, arrays = spy(monkeypatch, segments, "write"), [np.zeros(FILE), np.ones(FILE)]
    for turn in range(6):
        array = arrays[turn % 2]
        assert pool.submit(lambda array=array: array[0]).result() == turn % 2
        assert pool.submit(np.max, array).result() == turn % 2
    assert len(writes) == 2


def test_joblib_looks_at_each_array_once_in_a_call(pool, files, monkeypatch):
    looks = spy(monkeypatch, segments, "holds"), spy(monkeypatch, segments, "write")
    array = np.zeros((FILE, 2), order="F")
    with joblib.Parallel(backend=pool.joblib_backend(), batch_size=1) as parallel:
        assert parallel(joblib.delayed(np.sum)(array) for _ in range(8)) == [0] * 8
        assert looks == ([], ["write"])
        array[1, 0] = 1
        assert parallel(joblib.delayed(np.sum)(array) for _ in range(8)) == [1] * 8


def test_a_large_result_that_cannot_be_unpickled_raises_also_through_asyncio(pool, files):
    class Bomb:
        def __reduce__(self):
            return int, ("x" * 10 * FILE,)

    async def awaited():
        with pytest.raises(ValueError, match="invalid literal"):
            await asyncio.wait_for(asyncio.wrap_future(pool.submit(Bomb)), PATIENCE_S)

    asyncio.run(awaited())
    future = pool.submit(Bomb)
    with pytest.raises(ValueError, match="invalid literal"):
        future.result()
    assert isinstance(future.exception(), ValueError)
    del future
    gc.collect()  # The tracebacks that pytest keeps.


def refusing(error, message):
    def refuse(*_):
        raise error(message)

    return refuse


@pytest.mark.parametrize("error", [MemoryError, OSError])
def test_a_download_that_lacked_memory_or_files_can_be_repeated(pool, files, monkeypatch, error):
    async def awaited():
        await asyncio.wait_for(asyncio.wrap_future(pool.submit(np.ones, FILE)), PATIENCE_S)

    future = pool.submit(np.ones, FILE)
    with monkeypatch.context() as patch:
        patch.setattr(segments, "read", refusing(error, "none left"))
        with pytest.raises(error, match="none left"):
            future.result()
        with pytest.raises(error, match="none left"):
            asyncio.run(awaited())
    assert pool.submit(np.sum, future).result() == future.result().sum() == FILE
    gc.collect()  # The tracebacks that pytest keeps.


@pytest.mark.slow
def test_a_result_that_could_not_be_kept_for_a_fork_is_not_lost(local, monkeypatch):
    with Executor(local.dir) as pool:
        wait([early := pool.submit(np.ones, FILE), late := pool.submit(np.ones, FILE)])
        with monkeypatch.context() as patch:
            patch.setattr(JobFiles, "fetch", refusing(OSError, "the disk is full"))
            _before_fork()
        assert early.result().sum() == FILE
    assert late.result().sum() == FILE


@pytest.mark.slow
@pytest.mark.parametrize("mappings", [100, 0])
def test_results_outlive_their_executor_and_its_files(local, monkeypatch, mappings):
    monkeypatch.setattr(segments, "MAX_MAPPINGS", mappings)
    array, lengths = np.arange(FILE), [FILE, BLOB] * 3
    with Executor(local.dir, initializer=len, initargs=[array]) as pool:
        futures = [pool.submit(np.arange, length) for length in lengths]
        slices = pool.map(np.arange, lengths)
    assert not Directory(local.dir).values(pool.job).exists()
    for results in (slices, (future.result() for future in futures)):
        assert [result[-1] + 1 for result in results] == lengths


@pytest.mark.slow
def test_results_outlive_a_local_cluster_that_closes_first():
    with LocalCluster(cores=1) as cluster:
        pool = Executor(cluster.dir)
        wait(futures := [pool.submit(np.arange, length) for length in (FILE, BLOB)])
    assert [future.result()[-1] + 1 for future in futures] == [FILE, BLOB]
    pool.shutdown()


@pytest.mark.slow
def test_results_outlive_matrix_down(matrix):
    matrix("up", "--cores", 1)
    with Executor(matrix.dir) as pool:
        wait(futures := [pool.submit(np.arange, length) for length in (FILE, BLOB) * 2])
        matrix("down")
        assert [future.result()[-1] + 1 for future in futures[:2]] == [FILE, BLOB]
    assert [future.result()[-1] + 1 for future in futures[2:]] == [FILE, BLOB]
    assert not Directory(matrix.dir).values(pool.job).exists()


@pytest.mark.slow
def test_a_forked_child_has_results_that_its_parent_has_deleted(matrix, local):
    source = """
        import os, sys, matrix
        from concurrent.futures import wait

        closed, tell = os.pipe()
        with matrix.Executor(sys.argv[1]) as pool:
            wait(futures := [pool.submit(bytes, size) for size in (800_000, 80_000)])
            if os.fork() == 0:
                os.read(closed, 1)
                print([len(future.result()) for future in futures], flush=True)
                os._exit(0)
            del futures
        os.write(tell, b"x")
        os.wait()
    """
    said = start(matrix, source, local.dir).communicate(timeout=PATIENCE_S)
    assert said[0] == "[800000, 80000]\n", said


@pytest.mark.slow
def test_the_files_of_a_client_that_is_killed_are_deleted(matrix, local):
    source = """
        import sys, matrix

        pool = matrix.Executor(sys.argv[1], initializer=len, initargs=[bytes(500_000)])
        future = pool.submit(bytes, 800_000)
        print(future.exception() or pool.job, flush=True)
        input()
    """
    with start(matrix, source, local.dir) as client:
        folder = Directory(local.dir).values(int(client.stdout.readline()))
        assert len(os.listdir(folder)) == 2
        client.kill()
        until(lambda: not folder.exists())


@pytest.mark.slow
def test_an_executor_of_a_deleted_directory_spares_the_job_that_now_has_its_id(matrix, monkeypatch):
    watchdogs, release = [], Watchdog.release
    monkeypatch.setattr(
        Watchdog, "release", lambda self, **how: watchdogs.append(self) or release(self, **how)
    )
    matrix("up", "--cores", 1)
    old = Executor(matrix.dir)
    matrix("down")
    until(lambda: old._job.callbacks.broken_reason)
    shutil.rmtree(matrix.dir)
    matrix("up", "--cores", 1)
    with Executor(matrix.dir) as new:
        assert new.job == old.job
        wait([future := new.submit(np.ones, FILE)])
        old.shutdown()
        watchdogs[0]._process.wait(PATIENCE_S)
        assert future.result().sum() == new.submit(np.sum, future).result() == FILE
