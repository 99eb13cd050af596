"""Quick calls on large values, which workers fuse once they have seen each function run."""

import operator
import os

import numpy as np
import pytest

import matrix

ITEMS = 50_000


def leaf(number, raise_at=None):
    if number == raise_at:
        raise KeyError(number)
    return np.full(ITEMS, float(number))


def add_in_place(a, b):
    a += b
    return a


def summed(pool, add=operator.add, **faults):
    level = [pool.submit(leaf, number, **faults) for number in range(64)]
    while len(level) > 1:
        level = [pool.submit(add, *level[at : at + 2]) for at in range(0, len(level), 2)]
    return level.pop()


@pytest.fixture(scope="module")
def own_pool():
    with matrix.LocalCluster(cores=1) as cluster, matrix.Executor(cluster.dir) as pool:
        yield pool


@pytest.mark.parametrize("add", [operator.add, add_in_place])
def test_a_tree_is_right(own_pool, add):
    for _ in range(2):
        assert np.array_equal(summed(own_pool, add).result(), np.full(ITEMS, sum(range(64))))


def test_an_exception_in_the_middle_is_the_cause(own_pool):
    assert repr(summed(own_pool, raise_at=37).exception().__cause__) == "KeyError(37)"


def test_a_crash_is_blamed_on_the_call_that_crashed(own_pool):
    def crash_on(a, b):
        if a[0] == 36:
            os._exit(3)
        return a + b

    assert "'crash_on' ended its worker" in str(summed(own_pool, crash_on).exception().__cause__)
