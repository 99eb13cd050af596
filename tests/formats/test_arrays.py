import random

import pytest

from matrix.model.job import CHUNK_TASKS, MAX_TASKS
from tests.formats.support import lines, read, refusal, tasks


def test_an_index_is_also_the_tasks_value():
    got = lines("p", "{}", "{#}", array="9,0,5-8:2,007")
    assert got == ["p 0 0", "p 5 5", "p 7 7", "p 9 9"]


@pytest.mark.parametrize(("array", "limit"), [("1-9", None), ("1-9%4", 4), ("[1,5-9:2]%10", 10)])
def test_a_percent_limits_how_many_run(array, limit):
    assert read("p", array=array).max_running == limit


def test_any_ranges_give_their_sorted_union():
    draw = random.Random(0).randint
    for _ in range(300):
        starts = [draw(0, 1500) for _ in range(draw(1, 5))]
        spans = [range(start, start + draw(1, 1500), draw(1, 6)) for start in starts]
        array = ",".join(f"{span.start}-{span.stop - 1}:{span.step}" for span in spans)
        chunks = list(read("p", array=array).chunks)
        assert [i for chunk in chunks for i in chunk.all_indexes()] == sorted(set().union(*spans))
        assert all(len(chunk) == CHUNK_TASKS for chunk in chunks[:-1])


def test_large_ranges_stay_ranges_even_when_they_overlap():
    chunks = list(read("p", array="1-1000000,2-1000000:2,500000").chunks)
    assert sum(map(len, chunks)) == 1_000_000
    assert sum(len(chunk.indexes) for chunk in chunks) < len(chunks) + 5
    assert all(chunk.rows is None for chunk in chunks)


def test_the_limit_is_on_tasks_not_on_indexes():
    assert len(next(read("p", array=f"1-{MAX_TASKS},1-{MAX_TASKS}").chunks)) == CHUNK_TASKS
    assert len(tasks(read("p", array=f"0-{10**15}:{10**14}"))) == 11
    assert "at most 100,000,000" in refusal("p", array=f"0-{MAX_TASKS}")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        *((array, "is not N,") for array in ["", "a", "1,", "1-", "-1", "1:2", "1..5", "1.5"]),
        ("9-1", "runs backwards"),
        ("1-9:0", "step of 0"),
        ("1-9%0", "how many tasks"),
        ("1-9%", "how many tasks"),
        (f"1-{2**64}", "largest index"),
    ],
)
def test_a_malformed_array_is_refused(array, cause):
    assert cause in refusal("p", array=array)
