"""A worker's calls, made in this process and with no cluster to ask."""

import sys
from functools import partial

import cloudpickle
import numpy as np
import pytest
from msgspec import msgpack

from matrix.futures.pickles import load
from matrix.futures.wire import ResultRef, WorkerSetup, input_at
from matrix.futures.worker.__main__ import CallHandler
from matrix.futures.worker.values import WorkerValues
from matrix.model.launcher_messages import IN_MEMORY, Attempt

GLOBAL = np.zeros(100_000)


class Parent:
    def __reduce__(self):
        return input_at, (0,)


def call_of(function, parent_value=None):
    row = [b"name", b"", cloudpickle.dumps(function)]
    if parent_value is None:
        return Attempt(1, 1, 1, [*row, cloudpickle.dumps(((), {}))])
    row += map(cloudpickle.dumps, [((Parent(),), {}), [msgpack.encode(ResultRef(0, 5))]])
    return Attempt(1, 1, 1, row, parent_values={5: parent_value})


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
    return CallHandler(msgpack.encode(WorkerSetup([], None, "values/1")))


def test_a_call_takes_its_parents_value_from_its_attempt_and_names_its_files(handler):
    _, value, file, read = handler.call(call_of(the_global), None)
    assert (file.writer, read) == ("n7", ())
    succeeded, value, written, read = handler.call(call_of(len, value), None)
    assert (succeeded, load(value, None), written, read) == (True, len(GLOBAL), None, (file,))


def test_fused_calls_get_private_copies_and_only_the_last_writes(handler, tmp_path):
    go_on = partial(next, iter([call_of(increment, IN_MEMORY)] * 3), None)
    _, value, file, _ = handler.call(call_of(the_global), go_on)
    assert np.array_equal(load(value, WorkerValues("values/1")), np.full(len(GLOBAL), 3))
    assert not GLOBAL.any()
    assert [path.name for path in tmp_path.glob("values/1/*")] == [file.name]


def test_a_small_result_ends_a_chain_of_fused_calls(handler):
    following = [call_of(len, IN_MEMORY), call_of(abs, IN_MEMORY)]
    _, value, file, _ = handler.call(call_of(the_global), partial(following.pop, 0))
    assert (load(value, None), file, len(following)) == (len(GLOBAL), None, 1)
