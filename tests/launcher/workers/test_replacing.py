"""Workers that are replaced after so many calls, or for the memory that their calls leave."""

from collections import Counter

import pytest

from matrix.model.resources import Demand
from tests.launcher.workers.conftest import Calls

MIB = 1 << 20
SETUP = """
kept = []
def keep(mib):
    kept.append(b'x' * (mib << 20))
    return os.getpid()
"""
LIMITED = Demand(memory_bytes=100 * MIB)


@pytest.fixture
def leak(calls):
    """Makes calls one by one, each of which keeps so many MiB."""
    return lambda group, sizes: [calls.call(group, f"result = keep({mib})") for mib in sizes]


def workers(outcomes):
    assert [outcome.reason for outcome in outcomes] == [None] * len(outcomes)
    return Counter(outcome.value for outcome in outcomes)


def remarks(outcomes):
    return [outcome.caveats.worker for outcome in outcomes if outcome.caveats]


def test_a_worker_makes_exactly_max_calls_and_exits_in_order(calls):
    group = calls.define("import atexit; atexit.register(note, 'exits')", max_calls=7)
    made = workers(calls.finish(group, ["result = os.getpid()"] * 21))
    assert list(made.values()) == [7, 7, 7]
    calls.call(group, "")
    assert {pid.encode() for pid in calls.notes("exits")} >= set(list(made)[:2])


@pytest.mark.slow
def test_a_leaking_worker_is_replaced_before_it_reaches_its_limit(calls, leak):
    outcomes = leak(calls.define(SETUP, demand=LIMITED), [15] * 8)
    assert len(workers(outcomes)) == len(remarks(outcomes)) + 1 > 1
    assert all(remark.startswith("ran in another worker") for remark in remarks(outcomes))


def test_a_call_that_is_killed_for_what_others_left_runs_again(calls, leak):
    group = calls.define(SETUP, demand=LIMITED)
    [first] = leak(group, [50])
    innocent = calls.call(group, "result = keep(50)\nif kept[1:]: wait_for('never')")
    assert len(workers([first, innocent])) == 2
    assert innocent.caveats.worker.startswith("ran again")


def test_a_call_that_exceeds_the_limit_by_itself_fails_in_a_new_worker(calls, leak):
    group = calls.define(SETUP, demand=LIMITED)
    leak(group, [1])
    guilty = calls.call(group, "note('runs'); keep(120); wait_for('never')")
    assert (guilty.reason, len(set(calls.notes("runs")))) == ("memory", 2)


@pytest.mark.slow
def test_a_worker_with_a_cache_near_its_limit_stays(calls, leak):
    assert len(workers(leak(calls.define(SETUP, demand=LIMITED), [0, 60, 0, 2, 2, 0]))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "is_replaced"),
    [([20] * 8, True), ([100, 2, 2, 2], False), ([0, 100, 2, 2, 2], False)],
)
def test_with_no_limit_only_a_leak_that_fills_the_node_is_ended(start_daemon, sizes, is_replaced):
    daemon = start_daemon(patch="from matrix.launcher.workers import leaks; leaks.SAMPLE_S = 0")
    calls = Calls(daemon)
    group = calls.define(SETUP, node_bytes=130 * MIB)
    outcomes = [calls.call(group, f"result = keep({mib})") for mib in sizes]
    assert (len(workers(outcomes)) > 1) == bool(remarks(outcomes)) == is_replaced
