"""A worker's calls, made in this process and with no cluster to ask."""

import sys
from functools import partial

import cloudpickle
import numpy as np
import pytest
from msgspec import msgpack

from matrix.futures import namespace
from matrix.futures.pickles import load
from matrix.futures.wire import ResultRef, WorkerSetup, input_at
from matrix.futures.worker.__main__ import CallHandler
from matrix.futures.worker.values import WorkerValues
from matrix.model.launcher_messages import Attempt, in_memory

GLOBAL = np.zeros(100_000)


class Parent:
    def __reduce__(self):
        return input_at, (0,)


def call_of(function, parent_value=None, index=1):
    row = [b"name", b"", cloudpickle.dumps(function)]
    if parent_value is None:
        return Attempt(1, index, 1, [*row, cloudpickle.dumps(((), {}))])
    row += map(cloudpickle.dumps, [((Parent(),), {}), [msgpack.encode(ResultRef(0, 5))]])
    return Attempt(1, index, 1, row, parent_values={5: parent_value})


def the_global():
    return GLOBAL


def increment(array):
    array += 1
    return array


@pytest.fixture
def handler(tmp_path, monkeypatch):
    for name, value in {"DIR": tmp_path, "JOB": 1, "NODE": "n7"}.items():
        monkeypatch.setenv(f"MATRIX_{name}", str(value))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(namespace, "of_worker", None)
    return CallHandler(msgpack.encode(WorkerSetup([], None, "values/1")))


def test_a_call_takes_its_parents_value_from_its_attempt_and_names_its_files(handler):
    _, value, file, read = handler.call(call_of(the_global))
    assert (file.writer, read) == ("n7", ())
    succeeded, value, written, read = handler.call(call_of(len, value))
    assert (succeeded, load(value, None), written, read) == (True, len(GLOBAL), None, (file,))


def fuse(handler, first, *others):
    """Makes a chain of calls, and returns what is stored of each."""
    calls = [call_of(first), *(call_of(f, in_memory(n), n + 1) for n, f in enumerate(others, 1))]
    assert all(handler.call_and_keep(call)[0] for call in calls)
    return [handler.store(call) for call in calls]


def value_of(answer):
    return load(answer[1], WorkerValues("values/1"))


def test_only_the_last_of_fused_calls_writes(handler, tmp_path):
    *earlier, last = fuse(handler, the_global, increment, increment, increment)
    assert earlier == [None] * 3
    assert np.array_equal(value_of(last), np.full(len(GLOBAL), 3))
    assert [path.name for path in tmp_path.glob("values/1/*")] == [last[2].name]


SHARED = {
    "a global": lambda: GLOBAL,
    "a view": lambda: GLOBAL[1:],
    "a transposed view": lambda: GLOBAL.reshape(2, -1).T,
    "a small view": lambda: GLOBAL[:10_000],
    "another's buffer": lambda: np.frombuffer(GLOBAL.data),
}


def shared(how):
    return SHARED[how]()


@pytest.mark.parametrize("how", SHARED)
def test_a_fused_call_writes_to_nothing_that_another_can_reach(handler, how):
    assert value_of(fuse(handler, partial(shared, how), increment, np.all)[-1])
    assert not GLOBAL.any()


@pytest.mark.parametrize("how", SHARED)
def test_a_kept_value_is_what_it_was_when_its_call_returned(handler, how):
    handler.call_and_keep(call_of(partial(shared, how)))
    try:
        GLOBAL[:] = 1
        handler.call_and_keep(call := call_of(np.count_nonzero, in_memory(1), 2))
        assert value_of(handler.store(call)) == 0
    finally:
        GLOBAL[:] = 0


def with_address(order):
    array = np.zeros((400, 400), order=order)
    return array, array.ctypes.data


def is_in_place(pair):
    return pair[0].ctypes.data == pair[1]


@pytest.mark.parametrize("order", "CF")
def test_an_array_that_nobody_else_has_goes_to_a_fused_call_uncopied(handler, order):
    assert value_of(fuse(handler, partial(with_address, order), is_in_place)[-1]) is True
