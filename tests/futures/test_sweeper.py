from types import SimpleNamespace

import pytest

from matrix.futures import sweeper as module
from matrix.futures.future import TaskFuture
from matrix.futures.results.callback_thread import CallbackThread
from matrix.futures.results.delivery import Delivery
from matrix.futures.sweeper import Sweeper
from matrix.model.outcome import Outcome
from matrix.model.records import Result
from matrix.model.states import StateCode
from matrix.model.values import ValueFile
from tests.conftest import until

A, B, C = (ValueFile(f"client-{digit}", 100) for digit in "abc")


@pytest.fixture
def removed():
    return []


@pytest.fixture
def sweeper(removed, monkeypatch):
    monkeypatch.setattr(module, "LINGER_S", 1000)
    yield (sweeper := Sweeper(removed.extend))
    sweeper.stop()


def test_a_file_goes_with_its_last_handle(sweeper, removed):
    handles = [sweeper.hold(A, "key"), *sweeper.find("key")]
    handles.pop()
    sweeper.sweep()
    assert removed == []
    handles.pop()
    sweeper.sweep()
    assert (removed, sweeper.find("key")) == ([A], [])


def test_only_the_latest_arguments_linger_and_those_can_be_taken_again(sweeper, removed):
    sweeper.let_linger(200)
    for file in (A, B, C):
        sweeper.hold(file, file.name)
    until(lambda: removed == [A])
    [again] = sweeper.find(B.name)
    sweeper.sweep()
    assert (removed, again.stored) == ([A, C], B)


def test_an_argument_lingers_only_for_a_time(sweeper, removed, monkeypatch):
    monkeypatch.setattr(module, "LINGER_S", 0.01)
    sweeper.let_linger(200)
    sweeper.hold(A, "key")
    until(lambda: removed == [A])


def test_the_file_of_a_call_that_failed_after_writing_it_is_deleted(sweeper, removed):
    """As when a function with ranks times out while its ranks exit."""
    callbacks = CallbackThread(lambda: None)
    output = SimpleNamespace(tail=lambda *_: b"")
    delivery = Delivery(callbacks, SimpleNamespace(storage=sweeper), output, None)
    callbacks.admit(future := TaskFuture(None, b"solve"))
    outcome = Outcome("timeout", 143, 0.0, 1.0, value_file=A)
    delivery.on_recorded(future, Result(0, 0, StateCode.FAILED, 1, ("node",), 1, outcome))
    sweeper.sweep()
    assert future.exception(0).reason == "timeout"
    assert removed == [A]
