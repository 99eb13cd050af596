import re

import pytest

from matrix.formats.units import parse_size
from matrix.report.attempts import TimedAttempt
from matrix.report.balance import Balance
from matrix.report.facts import Facts
from matrix.report.job import JobReport
from matrix.report.memory import MemoryUse

M, G = 1 << 20, 1 << 30


def report(*tasks, killed=(), failed=0):
    """Each task is what it used and what it asked for."""
    memory = MemoryUse()
    for task, (used, asked) in enumerate(tasks, 1):
        memory.add(task, used, asked, was_killed=task in killed)
    states = {"succeeded": len(tasks), "failed": failed or len(killed)}
    balance = Balance([TimedAttempt(1, ("n0",), (1,), 0, 0.5)], {})
    return JobReport(Facts(title="job", states=states, memory=memory), balance)


def test_every_form_sets_what_was_used_against_what_was_asked():
    made = report((100 * M, G), (600 * M, G), (200 * M, 4 * G), (None, G))
    rows = [" ".join(line.split()) for line in made.lines()]
    assert "Used 100M 200M 600M task 2" in rows
    assert "Asked 1.0G 1.0G 4.0G task 3" in rows
    assert "Used of asked 5% 10% 59% task 2" in rows
    assert "<td>600M</td>" in made.page()
    fields = made.json()
    assert fields["max_rss_bytes"] == {"minimum": 100 * M, "median": 200 * M, "maximum": 600 * M}
    assert fields["memory_limit_bytes"] == {"minimum": G, "median": G, "maximum": 4 * G}


@pytest.mark.parametrize(
    ("tasks", "more", "advice"),
    [
        ([(260 * M, 250 * M), (30 * M, 250 * M)], {"killed": [1]}, "1 task ran out.*--mem 544M`"),
        ([(G, G), (30 * M, 4 * G)], {"killed": [1]}, "twice as much"),
        ([(30 * M, G), (1000 * M, G)], {}, "Task 2 used 98%.*--mem 1.5G`"),
        ([(100 * M, 8 * G)], {}, "over 2% .*--mem 128M`"),
        ([(100 * M, 8 * G), (G, 4 * G)], {}, r"over 25% .*node\.$"),
        ([(3 * G, None)], {}, "up to 3.0G.*--mem 4G`"),
    ],
)
def test_advice_names_a_better_size(tasks, more, advice):
    [given] = report(*tasks, **more).json()["advice"]
    assert re.search(advice, given)


@pytest.mark.parametrize(
    ("tasks", "more"),
    [
        ([(700 * M, G)], {}),
        ([(100 * M, None)], {}),
        ([(20 * M, 100 * M)], {}),
        ([(None, 8 * G)], {}),
        ([(100 * M, 8 * G)], {"failed": 1}),
    ],
    ids=["it fits", "it is small", "little is spare", "unmeasured", "a task did not get far"],
)
def test_no_advice_is_given_without_grounds(tasks, more):
    assert report(*tasks, **more).json()["advice"] == []


@pytest.mark.parametrize("used", [17 * M, 819 * M, 820 * M, G + 1, 7 * G, 33 * G + 5])
def test_the_advised_size_is_accepted_and_leaves_a_margin(used):
    [given] = report((used, 1000 * G)).json()["advice"]
    assert 1.25 * used <= parse_size(re.search(r"--mem (\S+)`", given)[1]) < 2 * used


def test_tasks_of_mem_auto_are_not_told_to_ask_for_a_size():
    use = MemoryUse()
    use.add(0, 8 << 30, 0, was_killed=False, is_auto=True)
    assert use.advice(int, has_succeeded=True) is None
    use.add(1, 31 << 30, 0, was_killed=True, is_auto=True)
    assert "try nodes with more" in use.advice(int, has_succeeded=False)
