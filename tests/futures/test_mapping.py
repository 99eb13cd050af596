import itertools
import os
import pickle
import threading
import time

import pytest

import matrix
from matrix.client.query.reader import read_job
from matrix.client.tables import open_table
from matrix.cluster.directory import Directory
from matrix.futures.submit.mapping import SLICES_PER_SLOT
from matrix.home import keys
from tests.futures.gates import block, started

pytestmark = pytest.mark.slow


def test_results_come_in_order_from_few_tasks(pool):
    def tagged(number):
        return number, os.environ["MATRIX_TASK"]

    numbers, tasks = zip(*pool.map(tagged, range(50_000)), strict=True)
    assert numbers == tuple(range(50_000))
    assert len(set(tasks)) < 5000


def test_iterables_end_with_the_shortest(pool):
    assert list(pool.map(pow, [1, 2, 3], itertools.repeat(2))) == [1, 4, 9]
    assert list(pool.map(abs, [])) == []


def test_chunksize_is_honoured(pool):
    tasks = pool.map(lambda _: os.environ["MATRIX_TASK"], range(25), chunksize=10)
    assert [len(list(run)) for _, run in itertools.groupby(tasks)] == [10, 10, 5]


@pytest.mark.parametrize(
    ("bad", "function", "error"),
    [
        (0, lambda number: 1 // number, ZeroDivisionError),
        (threading.Lock(), lambda number: 1, TypeError),
        (0, lambda number: number or threading.Lock(), TypeError),
    ],
    ids=["raises", "bad item", "bad result"],
)
def test_an_items_failure_is_raised_at_its_place(pool, bad, function, error):
    results = pool.map(function, [1] * 777 + [bad] + [1] * 100)
    assert list(itertools.islice(results, 777)) == [1] * 777
    with pytest.raises(error):
        next(results)


def test_all_the_work_is_done_though_nobody_reads_and_an_item_fails(local, tmp_path):
    with matrix.Executor(local.dir) as pool:
        pool.map(lambda number: (tmp_path / str(1000 // number and number)).mkdir(), range(300))
    assert len(os.listdir(tmp_path)) == 299


def test_a_slice_that_turns_out_slow_is_split(pool):
    def task_of(seconds):
        time.sleep(seconds)
        return os.environ["MATRIX_TASK"]

    tasks = list(pool.map(task_of, [0] * 3000 + [0.11] * 6 + [0] * 3000))
    assert len(set(tasks[3000:3006])) == 6


def test_timeout_counts_from_the_call(pool, tmp_path):
    try:
        with pytest.raises(TimeoutError):
            next(pool.map(block, [tmp_path], timeout=0.05))
    finally:
        (tmp_path / "open").touch()


def test_items_that_travel_alone_keep_their_order_and_their_failures(pool):
    results = pool.map(divmod, range(3000), [7] * 2500 + [0] * 500, chunksize=1)
    assert list(itertools.islice(results, 2500)) == [divmod(number, 7) for number in range(2500)]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_few_slow_items_are_in_flight_and_no_more_go_once_the_reader_gives_up(local, tmp_path):
    with matrix.Executor(local.dir) as pool:
        try:
            with pytest.raises(TimeoutError):
                next(pool.map(block, [tmp_path] * 500, range(500), chunksize=1, timeout=0.05))
        finally:
            (tmp_path / "open").touch()
    assert started(tmp_path) <= 2 * SLICES_PER_SLOT


@pytest.mark.parametrize("table", [bytes(2000), bytearray(2000)], ids=["frozen", "mutable"])
def test_the_function_of_many_tasks_is_stored_once(local, table):
    with matrix.Executor(local.dir) as pool:
        assert list(pool.map(lambda at: table[at], range(1000), chunksize=1)) == [0] * 1000
    with open_table(Directory(local.dir)) as stored:
        rows = [row for _, chunk in read_job(stored, pool.job).all_inputs() for row in chunk.rows]
    assert len(rows) == 1000
    assert max(len(b"".join(row)) for row in rows) < 200


def test_small_calls_take_little_room_in_the_table(local):
    with matrix.Executor(local.dir) as pool:
        pool.map(abs, range(3000), chunksize=1)
    with open_table(Directory(local.dir)) as table:
        stored = (table.scan(at, keys.job_prefix(pool.job)) for at in range(table.partitions))
        size = sum(len(value) for items in stored for _, value in items)
        values = [task.result.outcome.value for task in read_job(table, pool.job).tasks()]
    assert sorted(map(pickle.loads, values)) == list(range(3000))
    assert size < 3000 * 70  # It is over 120 for each without deflation.
