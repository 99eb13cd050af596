"""Memory by width, speeds by CPU model, and the estimates that carry both to the nodes."""

import math
import random

import pytest
from msgspec import msgpack

from matrix.model.estimate import Estimate
from matrix.planning.prediction import Curve, Predictor, Sample

MB = 1 << 20
MEMORY_LAWS = {
    "flat": lambda x, cpus: 20 + x,
    "a part for each core": lambda x, cpus: 20 + x + 40 * cpus,
    "a share for each core": lambda x, cpus: x * (0.7 + 0.3 * cpus),
}
MODELS = {"old": (0.5, 0.4), "new": (1, 0.05)}
"""Speed and serial share."""


def memory_runs(law, width_of, noise=0.02):
    draw = random.Random(1)
    sizes = [draw.uniform(50, 800) for _ in range(60)]
    runs = [(x, width_of(x, draw)) for x in sizes]
    peaks = [round(law(*run) * MB * draw.gauss(1, noise)) for run in runs]
    return [Sample(9, {"x": x}, None, n, "", m) for (x, n), m in zip(runs, peaks, strict=True)]


@pytest.mark.parametrize("law", MEMORY_LAWS)
@pytest.mark.parametrize(
    "width_of",
    [lambda x, draw: draw.choice([1, 2, 8]), lambda x, draw: 1 + int(x // 200)],
    ids=["any width", "large tasks wide"],
)
def test_memory_is_learned_by_width_and_feature(law, width_of):
    law = MEMORY_LAWS[law]
    predictor = Predictor(memory_runs(law, width_of), ["x"])
    for x, cpus in [(100, 1), (700, 1), (400, 3), (700, 8)]:
        guess, truth = predictor.memory({"x": x}, None, cpus), law(x, cpus) * MB
        assert guess.value == pytest.approx(truth, rel=0.1)
        assert truth < guess.upper < 1.4 * truth
    assert predictor.memory({"x": 100}, None, 32).upper > law(100, 32) * MB


@pytest.mark.parametrize("seed", range(5))
def test_a_delay_to_a_few_short_runs_does_not_bend_the_speedup_curve(seed):
    draw, runs = random.Random(seed), []
    for cpus in (4, 12):
        for x in [5, 10, *(draw.uniform(30, 300) for _ in range(18))]:
            seconds = x * (0.1 + 0.9 / cpus) * draw.gauss(1, 0.03)
            runs.append(Sample(max(seconds, 4.5 * (cpus == 12)), {"x": x}, cpus=cpus))
    predictor = Predictor(runs, ["x"])
    assert predictor.curve.serial == pytest.approx(0.1, abs=0.015)
    assert 300 < predictor.seconds({"x": 300}).upper < 400


def test_one_task_at_two_widths_shows_its_growth():
    runs = [Sample(9, {}, 7, cpus, "", (100 + 50 * cpus) * MB) for cpus in (1, 4)]
    assert Predictor(runs, []).memory({}, 7, 8).value == pytest.approx(500 * MB, rel=0.01)


def test_memory_at_an_unseen_width_is_bounded_by_the_worst_case():
    predictor = Predictor([Sample(9, cpus=4, memory_bytes=100 * MB)] * 40, [])
    narrow, seen, wide = (predictor.memory({}, None, cpus) for cpus in (1, 4, 16))
    assert narrow.value == seen.value == wide.value == 100 * MB
    assert narrow.upper == seen.upper == pytest.approx(wide.upper / 4)


def test_fewer_ranks_may_each_need_more_and_more_ranks_no_less():
    predictor = Predictor([Sample(9, cpus=16, memory_bytes=100 * MB, ranks=8)] * 40, [])
    each = [predictor.memory({}, None, 2, ranks).value / MB for ranks in (2, 8, 32)]
    assert each == [400, 100, 100]


def test_an_older_sample_of_a_task_with_ranks_is_still_for_each_rank():
    older = msgpack.decode(msgpack.encode([9, {}, None, 8, "", 100 * MB]), type=Sample)
    assert 100 < Predictor([older] * 40, []).memory({}, None, 1, 8).upper / MB < 120


def test_runs_too_small_to_measure_count_as_small():
    runs = [Sample(9, {"x": x}, memory_bytes=x * MB if x > 16 else None) for x in [1, 900] * 20]
    assert Predictor(runs, ["x"]).memory({"x": 1}).value == pytest.approx(16 * MB)


def model_runs(models=MODELS, widths=(1, 2, 8)):
    """A job on each model, on so many hosts that none has a speed of its own."""
    draw, runs = random.Random(1), []
    for model in models:
        speed, serial = MODELS[model]
        for at in range(60 if model == "new" else 40):
            x, cpus = draw.uniform(1, 10), draw.choice(widths)
            seconds = x * Curve(serial).time(cpus) / speed * draw.gauss(1, 0.01)
            memory = round((50 * x + 20 * cpus) * MB)
            runs.append(Sample(seconds, {"x": x}, None, cpus, "", memory, f"{model}{at}", model))
    return runs


@pytest.mark.parametrize("model", MODELS)
def test_a_new_host_gets_its_models_speed_and_curve(model):
    speed, serial = MODELS[model]
    estimate = Predictor(model_runs(), ["x"]).estimate({"x": 5}, None, 2)
    assert estimate.on(estimate.cpus, model).serial == pytest.approx(serial, abs=0.011)
    for cpus in (1, 2, 16):
        there, truth = estimate.on(cpus, model), 5 * Curve(serial).time(cpus) / speed
        assert there.seconds == pytest.approx(truth, rel=0.04)
        assert truth < there.upper_s < 1.3 * truth


def test_the_stored_bound_is_for_the_models_that_are_there():
    def bound(**hosts):
        return Predictor(model_runs(widths=[1]), ["x"], hosts, hosts).seconds({"x": 5}).upper

    assert 5 < bound(fresh="new") < 6
    assert 10 < bound(fresh="new", other="old") == bound(fresh="unheard of") == bound() < 12


def test_an_unknown_model_has_the_typical_time_and_the_slowest_bound():
    estimate = Predictor(model_runs(), ["x"], ["a"], {"a": "new"}).estimate({"x": 5}, None, 1)
    assert estimate.on(1, "unheard of").seconds == pytest.approx(5, rel=0.04)
    assert estimate.on(8, "unheard of").upper_s >= estimate.on(8, "old").upper_s


def seconds_on(predictor, features, cpus, model):
    processors, typical = predictor.processors, predictor.seconds(features, None, cpus)
    if model not in processors.models:
        return typical
    there = processors.models[model]
    factor = there.time(cpus) / processors.typical.time(cpus)
    return typical.times(factor, there.worst(cpus) / processors.worst(cpus))


@pytest.mark.parametrize("models", [MODELS, ["new"]])
@pytest.mark.parametrize("widths", [[4], [2, 8]])
def test_a_stored_estimate_agrees_with_the_predictor_at_any_width(models, widths):
    predictor, features = Predictor(model_runs(models, widths), ["x"]), {"x": 5}
    for planned in (1, 4, 16):
        stored = msgpack.encode(predictor.estimate(features, None, planned))
        estimate = msgpack.decode(stored, type=Estimate)
        assert (estimate.by_model is None) == (len(models) == 1)
        for cpus in (1, 3, 4, 32):
            for model in ("old", "new", "unheard of", ""):
                there = estimate.on(cpus, model)
                time = seconds_on(predictor, features, cpus, model)
                assert (there.seconds, there.upper_s) == pytest.approx((time.value, time.upper))
                assert there.mean_s == pytest.approx(time.mean)
                assert there.upper_bytes == predictor.memory(features, None, cpus).upper


def test_a_curve_from_a_few_noisy_runs_is_not_trusted_far_from_them():
    draw, within = random.Random(1), 0
    for _ in range(20):
        times = [(9 * Curve(0.2).time(n) * draw.gauss(1, 0.05), n) for n in [1] * 20 + [2] * 3]
        predictor = Predictor([Sample(seconds, cpus=n) for seconds, n in times], [])
        within += predictor.seconds({}, None, 64).upper > 9 * Curve(0.2).time(64)
    assert within == 20


def test_extreme_runs_give_finite_estimates():
    draw = random.Random(1)
    for _ in range(15):
        runs = [
            Sample(
                draw.choice([1e-6, 1, 1e6]),
                {name: draw.choice([1e-300, 1, 2, 1e18]) for name in "xy"},
                draw.choice([None, run]),
                draw.choice([1, 2, 4096]),
                memory_bytes=draw.choice([None, 1, 1 << 45]),
                cpu_model=draw.choice("ab"),
            )
            for run in range(draw.choice([2, 5, 24]))
        ]
        stored = Predictor(runs, ["x", "y"]).estimate(runs[0].features, None, 2)
        there = msgpack.decode(msgpack.encode(stored), type=Estimate).on(64, "a")
        assert 0 <= there.seconds <= there.upper_s < math.inf
