"""Quick calls on large values, which workers fuse once they have seen each function run."""

import operator
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import matrix
from tests.conftest import until

pytestmark = pytest.mark.slow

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
def cluster_dir():
    with matrix.LocalCluster(cores=1) as cluster:
        yield cluster.dir


@pytest.fixture(scope="module")
def own_pool(cluster_dir):
    with matrix.Executor(cluster_dir) as pool:
        yield pool


@pytest.mark.parametrize("add", [operator.add, add_in_place])
def test_a_tree_is_right(own_pool, add):
    for _ in range(2):
        assert np.array_equal(summed(own_pool, add).result(), np.full(ITEMS, sum(range(64))))


def test_an_exception_in_the_middle_is_the_cause(own_pool):
    assert repr(summed(own_pool, raise_at=37).exception().__cause__) == "KeyError(37)"


def test_a_crash_is_blamed_on_the_call_that_crashed(cluster_dir):
    def crash_on(a, b):
        if a[0] == 36:
            os._exit(3)
        return a + b

    with matrix.Executor(cluster_dir) as pool:  # Its own, as it fuses no more after a crash.
        assert "'crash_on' ended its worker" in str(summed(pool, crash_on).exception().__cause__)


def test_a_fused_call_that_hangs_can_be_cancelled(own_pool, cluster_dir, tmp_path):
    def step(array, mark=None):
        if mark:
            mark.with_suffix(".new").write_text(os.environ["MATRIX_TASK"])
            mark.with_suffix(".new").rename(mark)
            signal.pause()
        return array + 1

    def chained(mark):
        last = own_pool.submit(leaf, 0)
        for number in range(10):
            last = own_pool.submit(step, last, mark if number == 7 else None)
        return last

    assert chained(None).result()[0] == 10
    last = chained(mark := tmp_path / "hangs")
    until(mark.exists)
    cancel = ["--dir", cluster_dir, "cancel", str(own_pool.job), mark.read_text()]
    subprocess.run([sys.executable, "-m", "matrix", *cancel], check=True)
    assert isinstance(last.exception(), matrix.DependencyError)
