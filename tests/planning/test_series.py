import math
import random
from statistics import NormalDist

import pytest

from matrix.planning.series import Series


def taught(law, names=("x",), count=60, noise=0.02):
    draw, series = random.Random(1), Series(names)
    for _ in range(count):
        features = {name: draw.uniform(1, 100) for name in names}
        series.add(features, law(**features) * draw.gauss(1, noise))
    return series


@pytest.mark.parametrize(
    "law", [lambda x: 7, lambda x: 3 * x, lambda x: 50 + x, lambda x: x * x, lambda x: 300 - x]
)
@pytest.mark.parametrize("x", [20, 90, 130])
def test_common_laws_are_found_and_reach_beyond_the_runs(law, x):
    guess = taught(law).predict({"x": x})
    assert guess.value == pytest.approx(law(x), rel=0.06)
    assert law(x) < guess.upper < 2 * law(x)


@pytest.mark.parametrize("law", [lambda x, y: x * y, lambda x, y: 5 + x + 4 * y, lambda x, y: y])
def test_two_features_are_combined_or_one_is_ignored(law):
    guess = taught(law, ("x", "y")).predict({"x": 80, "y": 30})
    assert guess.value == pytest.approx(law(80, 30), rel=0.05)


def test_a_changed_program_is_followed():
    series = Series([])
    for value in [100] * 50 + [10] * 6:
        series.add({}, value)
    assert series.predict({}).value == 10


def test_a_chance_slope_among_like_inputs_is_not_extrapolated():
    series = Series(["x"])
    for x, value in [(1529, 16.7), (1542, 17.9), (1533, 16.7), (1538, 17.8)]:
        series.add({"x": x}, value)
    assert series.predict({"x": 1470}).value == pytest.approx(17, rel=0.1)


def test_the_bound_is_right_for_about_95_in_100():
    draw, series, within = random.Random(2), Series([]), 0
    series.add({}, 1)
    for _ in range(1000):
        value = draw.lognormvariate(0, 0.5)
        within += value <= series.predict({}).upper
        series.add({}, value)
    assert 940 <= within <= 990


@pytest.mark.parametrize("law", [lambda x: 3 * x, lambda x: 20 + x, lambda x: x * x])
def test_twenty_exact_runs_give_a_tight_bound(law):
    assert law(60) < taught(law, count=20, noise=0).predict({"x": 60}).upper < 1.15 * law(60)


def test_a_short_run_that_started_late_loosens_the_bound_only_of_short_tasks():
    draw, series = random.Random(1), Series(["x"])
    for at in range(40):
        x = draw.uniform(1, 2) if at % 2 else draw.uniform(30, 60)
        series.add({"x": x}, x + 3 * (at == 31))
    assert 40 < series.predict({"x": 40}).upper < 48
    assert series.predict({"x": 1.5}).upper > 3


def test_the_bound_holds_for_skewed_values_after_twenty_runs():
    draw, within = random.Random(1), 0
    for _ in range(300):
        series = Series([], recent=20)
        for _ in range(20):
            series.add({}, draw.lognormvariate(0, 1))
        within += NormalDist().cdf(math.log(series.predict({}).upper))
    assert within / 300 >= 0.95


def test_a_few_unlike_values_do_not_put_the_bound_far_beyond_them():
    series = Series([])
    for value in [107, 607, 607, 907]:
        series.add({}, value)
    assert 907 < series.predict({}).upper <= 2 * 907


def test_values_count_for_the_runs_that_they_stand_for():
    series = Series([], recent=100)
    for at in range(100):
        series.add({}, *((1, None, 100) if at % 10 != 9 else (901, None, 1)))
    guess = series.predict({})
    assert guess.upper < 1.1
    assert guess.mean == pytest.approx(2, rel=0.1)


def test_a_few_distinct_sizes_are_told_apart_whatever_their_law():
    costs, series = {1: 5, 2: 90, 3: 20}, Series(["x"])
    for x in [1, 2, 3] * 10:
        series.add({"x": x}, costs[x])
    assert {x: series.predict({"x": x}).value for x in costs} == costs


def test_a_first_repeat_has_a_tight_bound_if_the_kind_has_no_noise():
    series = Series(["x"])
    for x in range(1, 41):
        series.add({"x": x}, 3 * x, task=x)
    assert 30 < series.predict({"x": 10}, 10).upper < 33


def test_a_task_without_the_feature_gets_a_bound_for_any_task():
    assert taught(lambda x: x).predict({}).upper > 90


def test_a_repeated_task_goes_by_its_own_runs_unless_those_are_noise():
    series = Series([])
    for task, value in enumerate([1, 1, 50, 1]):
        series.add({}, value, task)
    assert [series.predict({}, task).value for task in (1, 2, "new")] == [1, 50, 1]
    for task, value in enumerate([1, 50, 1, 1]):
        series.add({}, value, task)
    assert series.predict({}, 2).value == 1


def test_extreme_numbers_give_finite_predictions():
    draw = random.Random(3)
    for _ in range(100):
        series = Series(["x", "y"])
        for _ in range(8):
            features = {name: draw.choice([0, -1e18, 1e18, 1e-300, 1e-160, 1, 2]) for name in "xy"}
            if series:
                guess = series.predict(features)
                assert 0 <= guess.value <= guess.upper < float("inf")
            series.add(features, draw.choice([0, 1e-6, 1, 1e6]))


@pytest.mark.parametrize("count", [10, 100])
@pytest.mark.parametrize("speeds", [(10, 100), (100, 10)])
@pytest.mark.parametrize("is_repeated", [False, True])
def test_the_mean_counts_a_change_of_speed_once(count, speeds, is_repeated):
    series, (before, now) = Series([], recent=count), speeds
    for seconds in (before, now, now) if is_repeated else speeds:
        for task in range(count):
            series.add({}, seconds, task if is_repeated else None)
    assert series.predict({}, 0).mean == pytest.approx(now, rel=0.05)


def test_the_likely_value_is_that_of_the_whole_prediction():
    draw, series, methods = random.Random(1), Series(["x"]), set()
    for count in range(200):
        x, task = draw.choice([1, 2, 3, 4, 5 + draw.random()]), draw.randrange(20)
        if count:
            guess = series.predict({"x": x}, (x, task))
            assert series.likely({"x": x}, (x, task)) == guess.value
            methods.add(guess.method)
        series.add({"x": x}, 1 + x % 2 * 9, (x, task))
    assert methods > {"this task's own runs", "the runs with the same features"}
