import heapq

import pytest

from matrix.report.advice import advise
from matrix.report.attempts import TimedAttempt
from matrix.report.balance import Balance
from matrix.report.facts import Facts

STRAGGLERS = [1] * 48 + [8, 8, 8]


def advice(durations, *, lanes=8, cores=None, width=1, gap_s=0, **facts):
    """For tasks that went to the first idle lane, in this order."""
    free_at, attempts = [0.0] * lanes, []
    for task, duration in enumerate(durations, 1):
        attempts.append(TimedAttempt(task, ("n0",), (width,), free_at[0], free_at[0] + duration))
        heapq.heapreplace(free_at, free_at[0] + duration + gap_s)
    return advise(Facts(title="", **facts), Balance(attempts, {"n0": cores or lanes}))


def test_long_tasks_that_came_last_are_counted_and_the_gain_is_estimated():
    assert advice(STRAGGLERS) == [
        "The last 3 tasks took 57% of the time, while 5 of 8 workers were idle. Longest first, "
        "the job would take about 9s: try `--order size`, or `--order longest`."
    ]


@pytest.mark.parametrize(
    ("facts", "remedy"),
    [
        ({"order": "size"}, "try `--order longest`."),
        ({"order": "size", "distribution": "cyclic"}, "try `--distribution steal`."),
        ({"distribution": "block"}, "try `--distribution steal` with `--order size`."),
        ({"order": "size", "distribution": "self", "batch": 4}, "try `--batch 1`."),
    ],
)
def test_the_remedy_is_never_what_the_job_already_did(facts, remedy):
    [text] = advice(STRAGGLERS, **facts)
    assert text.endswith(remedy)


@pytest.mark.parametrize(
    "durations",
    [STRAGGLERS[::-1], [1] * 80, [5] * 9, [each / 100 for each in STRAGGLERS], []],
    ids=["sorted", "even", "no order is better", "brief", "empty"],
)
def test_there_is_none_when_nothing_is_to_be_gained(durations):
    assert advice(durations) == []


def test_a_job_whose_order_was_not_free_gets_none():
    assert advice(STRAGGLERS, is_reorderable=False) == []


def test_one_task_that_is_the_whole_job_is_named():
    [text] = advice([1, 100, *[1] * 20])
    assert text.startswith("Task 2 alone took 100% of the time")


def test_idle_cores_are_explained():
    assert "`--jobs 2` kept most" in advice([1] * 10, lanes=2, cores=8, max_running=2)[0]
    assert "used 2 of 8 workers" in advice([5, 5])[0]
    assert "leave 2 of the 8 cores unused" in advice([1] * 10, lanes=2, cores=8, width=3)[0]


def test_tasks_are_too_short_only_if_the_gaps_between_them_say_so():
    assert "50% of their time between" in advice([0.002] * 800, lanes=2, gap_s=0.002)[0]
    assert advice([0.002] * 1600, lanes=2) == []
    assert advice([0.002] * 8, lanes=2, gap_s=5) == []
