"""`Executor.get`, on a cluster."""

import itertools
import operator
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future

import dask
import dask.array as da
import dask.bag
import numpy as np
import pytest
from dask._task_spec import Alias, DataNode, List, Task, TaskRef

import matrix
from matrix.futures.submit.outbox import Outbox
from matrix.futures.submit.serialize import Packer
from tests.conftest import until
from tests.futures.gates import block, started
from tests.futures.stored import files_of_calls

pytestmark = pytest.mark.slow


@pytest.fixture
def added(monkeypatch):
    """The names of the tasks that reach the outbox, in order."""
    names, add = [], Outbox.add

    def noted(self, future, *rest):
        names.append(future.name.decode())
        add(self, future, *rest)

    monkeypatch.setattr(Outbox, "add", noted)
    return names


def test_keys_nest_and_only_tasks_that_are_needed_run(pool, added):
    graph = {
        "data": 2,
        "alias": "data",
        "sum": (sum, ["alias", "data", (abs, -1)]),
        "again": "sum",
        "twice": (operator.mul, "again", 2),
        "unused": (operator.truediv, 1, 0),
    }
    keys = [["twice", "alias"], [["again"]], []]
    assert pool.get(graph, keys, num_workers=3) == ((10, 2), ((5,),), ())
    assert added == ["sum", "twice"]
    assert (pool.get(graph, "again"), pool.get(graph, "data"), pool.get({}, [])) == (5, 2, ())


def test_a_random_graph_gives_what_dask_gives(pool):
    rng, graph = random.Random(1), {("n", 0): DataNode(("n", 0), 1)}
    for number in range(1, 300):
        key, some = ("n", number), [("n", rng.randrange(number)) for _ in range(3)]
        refs = list(map(TaskRef, some))
        graph[key] = rng.choice(
            [
                DataNode(key, number),
                Alias(key, some[0]),
                Task(key, sum, List(*refs), start=refs[0]),
                Task(key, operator.sub, refs[0], Task(None, max, refs[1], Alias(some[2]))),
                Task(key, max, DataNode(None, 7), *refs),
            ]
        )
    keys = rng.sample(list(graph), 60)
    assert pool.get(graph, keys) == dask.get(graph, keys)


def test_chains_of_partitions_are_fused_and_chains_of_calls_are_not(pool, added):
    steps = [("a", 0), ("b", 0), ("c", 0), ("wanted", 0), ("d", 0), ("fork", 0)]
    graph = {key: (operator.add, parent, parent) for parent, key in itertools.pairwise(steps)}
    graph |= {("a", 0): (abs, -1), ("left", 0): (abs, steps[-1]), "one": (str, steps[-1])}
    graph |= {"two": (len, "one")}
    assert pool.get(graph, [("wanted", 0), ("left", 0), "two"]) == (8, 32, 2)
    assert sorted(added) == ["fork", "left", "one", "two", "wanted"]


def test_a_tree_goes_depth_first(pool, added):
    graph = {("leaf", at): (abs, -1) for at in range(4)}
    graph |= {("pair", at): (max, ("leaf", at), ("leaf", at + 2)) for at in range(2)}
    assert pool.get(graph | {"top": (operator.add, ("pair", 0), ("pair", 1))}, "top") == 2
    assert added == ["leaf", "leaf", "pair", "leaf", "leaf", "pair", "top"]


@pytest.mark.parametrize(
    ("graph", "error", "words"),
    [
        ({"b": 1}, KeyError, "'a'"),
        ({"a": Task("a", abs, TaskRef("b"))}, ValueError, "'a' depends on 'b', which is not"),
        ({"a": (abs, "b"), "b": (abs, "a")}, RuntimeError, "Cycle"),
        ({"a": "b", "b": "a"}, RuntimeError, "Cycle"),
        ({"a": (max, "b", threading.Lock()), "b": (abs, 1)}, TypeError, "pickle"),
    ],
)
def test_a_bad_graph_is_refused_and_leaves_nothing_unfinished(pool, graph, error, words):
    with pytest.raises(error, match=words):
        pool.get(graph, "a")
    until(lambda: not pool._job.callbacks.unfinished)


def test_no_intermediate_is_unpickled_in_the_client(pool):
    class NotHere:
        def __reduce__(self):
            return eval, (f"1 / (__import__('os').getpid() != {client})",)

    client = os.getpid()
    assert pool.get({"a": (NotHere,), "b": (str, "a")}, "b") == "1.0"
    with pytest.raises(ZeroDivisionError):
        pool.get({"a": (NotHere,)}, "a")


def test_large_data_is_pickled_once(pool, monkeypatch):
    data, argument, packed = np.arange(100_000), np.ones(100_000), []
    value = Packer.value
    monkeypatch.setattr(Packer, "value", lambda *args: packed.append(args[1]) or value(*args))
    graph = {("dot", at): (np.dot, "data", argument) for at in range(5)} | {"data": data}
    assert pool.get(graph, [("dot", at) for at in range(5)]) == (data.sum(),) * 5
    assert sum(one is data for one in packed) == sum(one is argument for one in packed) == 1


def test_options_apply(pool, tmp_path):
    earlier = Future()
    view = pool.options(env={"WHO": "me"}, after=[earlier])
    earlier.set_result(None)
    assert dask.delayed(os.getenv)("WHO").compute(scheduler=view.get) == "me"
    with pytest.raises(ZeroDivisionError):
        pool.options(after=[pool.submit(divmod, 1, 0)]).get({"a": (abs, 1)}, "a")
    with pytest.raises(matrix.TaskError, match="'block' ran past its timeout"):
        pool.options(timeout=0.1).get({"block": (block, tmp_path)}, "block")


def test_a_failure_is_raised_at_once_and_cancels_only_its_graph(local, tmp_path):
    def failing_once_the_other_runs():
        while not started(tmp_path):
            time.sleep(0.01)
        raise KeyError("the original")

    graph = {
        "slow": (block, tmp_path),
        "later": (lambda _: (tmp_path / "ran").touch(), "slow"),
        "bad": (failing_once_the_other_runs,),
        "worse": (abs, "bad"),
        "all": (max, "worse", "later"),
    }
    with matrix.Executor(local.dir) as pool:
        bystander = pool.submit(abs, later := Future())
        with pytest.raises(KeyError, match="the original") as caught:
            pool.get(graph, "all")
        assert "failing_once_the_other_runs" in str(caught.value.__cause__)
        later.set_result(-1)
        assert (bystander.result(), pool.get({"a": (abs, -2)}, "a")) == (1, 2)
    assert not (tmp_path / "ran").exists()


def test_ctrl_c_cancels_the_graph(pool, tmp_path):
    def interrupt():
        until(lambda: started(tmp_path))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    graph = {("slow", at): (block, tmp_path, at) for at in range(6)}
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            pool.get(graph, list(graph))
    finally:
        signal.signal(signal.SIGINT, before)
    until(lambda: not pool._job.callbacks.unfinished)
    assert pool.submit(abs, -1).result() == 1


def test_every_worker_hashes_alike(pool):
    seed = pool.get({"a": (os.getenv, "PYTHONHASHSEED")}, "a")
    hashed = pool.get({"a": (hash, "word")}, "a")
    line = [sys.executable, "-c", "print(hash('word'))"]
    assert int(subprocess.check_output(line, env=os.environ | {"PYTHONHASHSEED": seed})) == hashed


def test_arrays_persist_and_give_their_space_back(pool, local):
    values = np.arange(1_000_000.0).reshape(1000, 1000)
    x = da.from_array(values, chunks=250)
    with dask.config.set(scheduler=pool.get):
        kept = (x + x.T).persist()
        np.testing.assert_array_equal(kept.compute(), values + values.T)
        spread = (kept - x.mean(axis=0)).std().compute()
    assert spread == pytest.approx((values + values.T - values.mean(axis=0)).std())
    until(lambda: not files_of_calls(local, pool))


@pytest.mark.parametrize("method", [None, "tasks"])
def test_dataframes_and_bags_shuffle(pool, method):
    import dask.dataframe as dd
    import pandas as pd

    frame = pd.DataFrame({"key": np.arange(4000) * 7 % 101, "value": np.arange(4000)})
    words = [f"word {number % 37}" for number in range(400)]
    with dask.config.set({"scheduler": pool.get, "dataframe.shuffle.method": method}):
        indexed = dd.from_pandas(frame, npartitions=5).set_index("key").compute()
        groups = dask.bag.from_sequence(words, npartitions=8).groupby(str).compute()
    assert indexed.index.is_monotonic_increasing
    pd.testing.assert_frame_equal(indexed.sort_values("value"), frame.set_index("key"))
    assert sorted(groups) == sorted((word, [word] * words.count(word)) for word in set(words))
