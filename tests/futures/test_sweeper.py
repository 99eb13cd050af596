import pytest

from matrix.futures import sweeper as module
from matrix.futures.sweeper import Sweeper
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
