import itertools
import os
import threading
import time

import pytest

import matrix
from tests.futures.gates import hold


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


def test_a_group_that_turns_out_slow_is_split(pool):
    def task_of(seconds):
        time.sleep(seconds)
        return os.environ["MATRIX_TASK"]

    tasks = list(pool.map(task_of, [0] * 3000 + [0.11] * 6 + [0] * 3000))
    assert len(set(tasks[3000:3006])) == 6


def test_timeout_counts_from_the_call(pool, tmp_path):
    try:
        with pytest.raises(TimeoutError):
            next(pool.map(hold, [tmp_path], timeout=0.05))
    finally:
        (tmp_path / "open").touch()
