"""Tasks that wait for the tasks of an executor of their own, in every way, on real nodes."""

import asyncio
import concurrent.futures
import queue
import time

import pytest

from matrix import Executor, LocalCluster

pytestmark = pytest.mark.slow


def by_result(pool):
    return pool.submit(abs, -7).result()


def by_map(pool):
    return sum(pool.map(abs, [-3, -4]))


def by_as_completed(pool):
    return next(concurrent.futures.as_completed([pool.submit(abs, -7)])).result()


def by_polling(pool):
    future = pool.submit(abs, -7)
    while not future.done():
        time.sleep(0.001)
    return future.result()


def by_timeouts(pool):
    future = pool.submit(abs, -7)
    while True:
        try:
            return future.result(timeout=0.005)
        except TimeoutError:
            continue


def by_callback(pool):
    results = queue.SimpleQueue()
    pool.submit(abs, -7).add_done_callback(results.put)
    return results.get().result()


def by_asyncio(pool):
    async def main():
        return await asyncio.get_running_loop().run_in_executor(pool, abs, -7)

    return asyncio.run(main())


def by_threads(pool):
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        return max(threads.map(by_result, [pool] * 3))


def parent(wait):
    with Executor() as pool:
        return wait(pool)


@pytest.fixture(scope="module")
def one_core():
    with LocalCluster(nodes=1, cores=1) as cluster, Executor(cluster.dir) as pool:
        yield pool


def test_tasks_that_fill_the_cluster_and_wait_for_more_finish(pool):
    assert list(pool.map(parent, [by_result, by_as_completed], chunksize=1)) == [7, 7]


@pytest.mark.parametrize(
    "wait",
    [
        by_result,
        by_map,
        by_as_completed,
        by_polling,
        by_timeouts,
        by_callback,
        by_asyncio,
        by_threads,
    ],
)
def test_a_child_gets_the_only_core_however_its_parent_waits(one_core, wait):
    assert one_core.submit(parent, wait).result() == 7
