import random
from pathlib import Path
from statistics import fmean

import pytest
from msgspec import msgpack

from bench import backfill
from bench.prediction import left_out, score
from matrix.formats.wfformat import read_wfformat
from matrix.planning.prediction import Curve, Predictor, Sample

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs the recorded workloads")


@pytest.mark.parametrize("serial", [0, 0.2, 0.5, 1])
@pytest.mark.parametrize("are_repeats", [True, False])
def test_the_curve_is_inferred_from_repeats_or_through_a_feature(serial, are_repeats):
    draw, samples = random.Random(1), []
    for run in range(40):
        work, cpus = 1 + run % 10 if are_repeats else draw.uniform(1, 10), draw.choice([1, 2, 8])
        seconds = work * Curve(serial).time(cpus) * draw.gauss(1, 0.02)
        known = ({}, work) if are_repeats else ({"x": work}, run)
        samples.append(Sample(seconds, *known, cpus))
    predictor = Predictor(samples, [] if are_repeats else ["x"])
    assert predictor.curve == (pytest.approx(serial, rel=0.06), True)
    guess = predictor.seconds({"x": 5}, 5 if are_repeats else None, 4)
    assert guess.value == pytest.approx(5 * Curve(serial).time(4), rel=0.05)


@pytest.mark.parametrize(("noise", "is_measured"), [(0.1, True), (1.5, False)])
def test_a_few_wide_runs_show_the_curve_unless_noise_hides_it(noise, is_measured):
    draw = random.Random(1)
    times = [(Curve(0.2).time(n) * draw.lognormvariate(0, noise), n) for n in [1] * 60 + [4] * 3]
    curve = Predictor([Sample(seconds, cpus=n) for seconds, n in times], []).curve
    assert curve.is_measured == is_measured
    assert curve.serial == pytest.approx(0.2, abs=0.11)


def test_without_a_measured_curve_the_bound_assumes_the_worst_of_another_width():
    predictor = Predictor([Sample(10, cpus=4)] * 20, [])
    assert predictor.seconds({}, cpus=4).value == pytest.approx(10)
    assert predictor.seconds({}, cpus=16).upper > 10
    assert predictor.seconds({}, cpus=1).upper > 40


def test_a_slow_host_is_found_and_raises_the_bound_but_not_the_estimate():
    draw = random.Random(1)
    runs = [(draw.uniform(1, 9), draw.choice("abc")) for _ in range(90)]
    samples = [Sample(x * (2 if host == "c" else 1), {"x": x}, host=host) for x, host in runs]
    predictor = Predictor(samples, ["x"])
    assert predictor.speeds == pytest.approx({"a": 1, "b": 1, "c": 0.5}, rel=0.05)
    guess = predictor.seconds({"x": 5})
    assert guess.value == pytest.approx(5, rel=0.05)
    assert guess.upper > 10


def test_the_bound_is_for_the_slowest_host_that_may_run_the_task():
    samples = [Sample(10 if host == "c" else 5, host=host) for host in "abc" * 30]

    def bound(*hosts):
        return Predictor(samples, [], hosts).seconds({}).upper

    assert 5 < bound("a", "b") < 6
    assert bound("a", "c") == bound("a", "unknown") == bound() > 10


def test_a_node_name_in_an_older_sample_is_not_taken_for_a_host():
    older = [[10 if node == "n1" else 5, {}, None, 1, node, None] for node in ["n0", "n1"] * 20]
    samples = msgpack.decode(msgpack.encode(older), type=list[Sample])
    assert Predictor(samples, []).speeds == {}
    samples += [Sample(5, node="n0", host=host) for host in ["n1", "n2"] * 20]
    assert Predictor(samples, []).speeds == pytest.approx({"n1": 1, "n2": 1})


def test_memory_is_predicted_only_where_it_was_recorded():
    samples = [Sample(1, {"x": x}, memory_bytes=1000 * x) for x in range(1, 9)]
    assert Predictor(samples, ["x"]).memory({"x": 20}).value == pytest.approx(20_000)
    assert Predictor([Sample(1)], []).memory({}) is None


def test_a_workflow_that_is_left_out_has_no_say_in_the_choice():
    suits_the_first, suits_the_rest = [0.1, 0.9, 0.9], [0.8, 0.7, 0.7]
    assert left_out([suits_the_first, suits_the_rest]) == [0.8, 0.9, 0.9]


@needs_data
def test_recorded_workflows_are_predicted_better_than_by_the_mean():
    files = DATA.glob("wfinstances/*.json")
    ratios = [score(read_wfformat(str(file)))["error_ratio"] for file in files]
    assert fmean(ratios) <= 0.8
    assert max(ratios) <= 1.1


@needs_data
@pytest.mark.slow
def test_a_batch_trace_gives_the_published_slowdown_and_less_with_predictions():
    def slowdown(estimates, shortest_first):
        cores, jobs = backfill.read_trace(str(DATA / "swf" / "KTH-SP2.filtered.swf.gz"))
        backfill.Replay(cores, estimates, shortest_first=shortest_first).run(jobs)
        return backfill.mean_bounded_slowdown(jobs)

    assert slowdown("requested", False) == pytest.approx(92.58, rel=0.01)
    assert slowdown("predicted", True) < 63.5
