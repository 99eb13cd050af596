import pytest

from matrix.model.resources import CORES, MEMORY, Amount, Demand
from matrix.planning.prediction import Curve
from matrix.planning.widths import Moldable, choose_widths, width_range


def widths(works, cores=(8,), serial=0.1, parents=None, jobs=None):
    tasks = [Moldable(work, Curve(serial, is_measured=True), 1, 8) for work in works]
    return choose_widths(tasks, parents or [()] * len(works), cores, jobs)


def test_a_long_queue_runs_narrow_and_a_short_one_fills_the_cores():
    assert widths([1] * 100) == [1] * 100
    assert widths([1, 1]) == [4, 4]
    assert widths([1]) == [8]


def test_with_nothing_known_the_last_tasks_are_wide_enough_to_show_the_curve():
    assert choose_widths([Moldable(1, Curve(), 1, 8)] * 40, [()] * 40, [8]) == [1] * 37 + [4] * 3


def test_only_tasks_that_would_outlast_the_rest_are_widened():
    *short, long = widths([1] * 40 + [20])
    assert (set(short), long) == ({1}, 3)


def test_widths_are_chosen_to_pack_into_nodes():
    assert widths([10] * 3, cores=(8, 8), serial=0.3) == [4, 4, 4]


def test_a_task_that_gains_nothing_stays_narrow():
    assert widths([20, 1], serial=1) == [1, 1]


def test_cores_that_a_limit_on_tasks_would_idle_are_shared_out():
    assert widths([1] * 20, jobs=2) == [4] * 20


def test_a_bottleneck_of_a_graph_is_wide():
    assert widths([1] * 17, parents=[()] * 16 + [range(16)]) == [1] * 16 + [8]


@pytest.mark.parametrize(
    ("asked", "predicted", "expected"),
    [(0, None, (1, 8)), (5, None, (3, 8)), (0, 7, (4, 8)), (2, 15, (1, 8)), (0, 99, (8, 8))],
)
def test_a_share_of_memory_brings_that_share_of_cores(asked, predicted, expected):
    node = Amount({CORES: 8, MEMORY: 16})
    demand = Demand(max_cpus=64, memory_bytes=asked)
    assert width_range(demand, predicted and (lambda cpus: predicted), [node]) == expected


@pytest.mark.parametrize(
    ("base", "each", "expected"), [(0, 1, (1, 8)), (4, 1, (4, 8)), (11, 1, (5, 5)), (0, 3, (5, 5))]
)
def test_memory_that_grows_with_width_bounds_it_from_both_sides(base, each, expected):
    node = Amount({CORES: 8, MEMORY: 16})
    assert width_range(Demand(max_cpus=64), lambda cpus: base + each * cpus, [node]) == expected
