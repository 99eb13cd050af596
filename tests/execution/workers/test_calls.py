import pytest

from matrix.model.outcome import INLINE_BYTES


def test_a_call_gives_its_value_and_frees_its_seat_in_one_report(calls, daemon):
    outcome = calls.call(calls.define("base = 40"), "result = base + 2")
    assert (outcome.reason, outcome.exit_code, outcome.value) == (None, 0, b"42")
    assert daemon.reports[-1].ended
    assert daemon.reports[-1].freed


def test_a_call_that_raises_fails_with_its_value(calls):
    outcome = calls.call(calls.define(), "raise KeyError(7)")
    assert (outcome.reason, outcome.exit_code, outcome.value) == ("exit", 1, b"KeyError(7)")


def test_many_calls_on_several_seats_each_run_once(calls):
    sources = [f"note('ran', {n}); result = {n}" for n in range(1500)]
    outcomes = calls.finish(calls.define(), sources, seats=2)
    assert [int(outcome.value) for outcome in outcomes] == list(range(1500))
    assert sorted(map(int, calls.notes("ran"))) == list(range(1500))
