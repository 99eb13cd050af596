import pytest

from matrix.planning.forecast import (
    ForecastTask,
    ends_of,
    pooled_graph_makespan,
    pooled_makespan,
    time_left,
)


def test_a_step_waits_for_its_cores_on_one_node_and_for_its_parents():
    steps = [
        ForecastTask(5, 2),
        ForecastTask(1, 2),
        ForecastTask(1, 2),
        ForecastTask(1, 1, [0]),
        ForecastTask(2, 1),
    ]
    assert ends_of(steps, [3, 3]) == [5, 1, 2, 6, 2]


def test_time_left_sees_the_long_task_that_a_rate_would_miss():
    assert time_left([1, 1, 1, 60], 3, 1, 10) == pytest.approx(50)


def test_a_forecast_is_stretched_as_it_proves_short_and_dropped_when_overdue():
    ends = list(range(1, 101))
    assert time_left(ends, 50, 100, 100) == pytest.approx(100, rel=0.1)
    assert time_left(ends, 0, 0, 101) is None


def test_a_wide_task_waits_for_its_share_of_the_pool():
    assert pooled_makespan([4, 1, 2, 1], [0.5, 0.5, 1.0, 0.5], 1) == 7
    assert pooled_makespan([4, 1, 2, 1], [0.3, 0.3, 0.8, 0.2], 1) == 6


def test_a_ready_task_passes_one_that_waits_for_its_parent():
    assert pooled_graph_makespan([4, 1, 3], [0.5] * 3, 1, [[1], [], []]) == 5
