import heapq
import random

import pytest

from matrix.report.attempts import TimedAttempt
from matrix.report.balance import Balance


def attempt(start, end, *, task=0, **widths):
    widths = widths or {"n0": 1}
    return TimedAttempt(task, tuple(widths), tuple(widths.values()), 1000 + start, 1000 + end)


def times(balance):
    return [lane.seconds for lane in balance.lanes]


def test_lane_time_counts_the_cores_that_had_no_task():
    balance = Balance([attempt(0, 4), attempt(0, 1), attempt(1, 2)], {"n0": 2, "n1": 1})
    assert (balance.seconds, times(balance), balance.utilisation) == (4, [4, 2, 0], 0.5)
    assert balance.lane_time == (0, 2, 2, 4, 4)


@pytest.mark.parametrize("seed", range(5))
def test_the_lanes_of_a_fixed_distribution_are_recovered_from_times_alone(seed):
    draw = random.Random(seed)
    lanes = [[draw.uniform(1, 50) for _ in range(draw.randint(1, 9))] for _ in range(8)]
    attempts = []
    for durations in lanes:
        now = draw.uniform(0, 0.01)
        for duration in durations:
            attempts.append(attempt(now, now + duration))
            now += duration + 1e-4
    draw.shuffle(attempts)
    assert sorted(times(Balance(attempts, {"n0": 8}))) == pytest.approx(sorted(map(sum, lanes)))


def test_a_lane_is_as_wide_as_a_task_and_spare_cores_count_against_utilisation():
    balance = Balance([attempt(0, 5, n0=3), attempt(0, 5, n0=3)], {"n0": 8})
    assert (times(balance), balance.utilisation) == ([5, 5], 0.75)


def test_a_multi_node_task_takes_its_cores_on_each_node():
    balance = Balance([attempt(0, 3, n0=4, n1=1), attempt(0, 2, n1=2)], {"n0": 4, "n1": 4})
    assert times(balance) == [3, 3, 3, 3, 3, 2, 2, 0]
    assert list(balance.attempts.seconds) == [3, 2]


def test_clocks_that_differ_a_little_add_no_lane():
    gangs = [attempt(0, 1.01, n0=1, n1=1), attempt(1, 2, n0=1, n1=1)]
    assert times(Balance(gangs, {"n0": 1, "n1": 1})) == [2, 2]


def test_a_node_that_joined_or_grew_has_the_lanes_that_it_used():
    attempts = [attempt(0, 0.01), attempt(0, 1), attempt(0, 1, n10=1), attempt(0, 1, n9=1)]
    bands = Balance(attempts, {"n0": 1}).bands
    assert [(place.node, rows) for place, rows in bands.items()] == [
        ("n0", 2),
        ("n9", 1),
        ("n10", 1),
    ]


def test_each_host_of_a_node_has_its_own_band_and_takes_over_the_lanes():
    before = [TimedAttempt(task, ("n1",), (1,), 0, 1, hosts=("c3",)) for task in (1, 2)]
    after = TimedAttempt(3, ("n1",), (1,), 1, 2, has_failed=True, hosts=("c7",))
    balance = Balance([*before, after], {"n0": 1, "n1": 3}, {"n0": "c2", "n1": "c3"})
    assert balance.bands == {("n0", "c2"): 1, ("n1", "c3"): 3, ("n1", "c7"): 1}
    assert {one.task: one.rows for one in balance.entries} == {1: [1], 2: [2], 3: [4]}
    assert [row for row, _ in balance.failed] == [4]
    assert (balance.nodes, balance.cores, sorted(times(balance))) == (2, 4, [0, 0, 1, 2])


def test_the_slices_add_up_to_the_time_spent():
    draw, free_at, attempts = random.Random(1), [0.0] * 4, []
    for task in range(500):
        start = free_at[0] + draw.random()
        heapq.heapreplace(free_at, end := start + draw.lognormvariate(0, 2))
        attempts.append(attempt(start, end, task=task, n0=2))
    balance = Balance(attempts, {"n0": 8})
    slices = balance.cores_in_use()
    assert sum(slices) / len(slices) / 8 == pytest.approx(balance.utilisation)
    assert balance.attempts.slowest == sorted(attempts, key=lambda one: -one.seconds)[:5]
