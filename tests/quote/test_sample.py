from collections import Counter
from random import Random

from matrix.formats.chunking import chunk_indexes
from matrix.quote.sample import choose_sample
from matrix.quote.tasks import ListedTasks


def test_a_sample_spans_the_range_of_a_feature():
    sizes = Random(0).sample(range(1000), 1000)
    chosen = choose_sample(["a"] * 1000, [{"n": n} for n in sizes], [()] * 1000, 20)
    assert len(chosen) == 20
    assert {sizes[place] // 100 for place in chosen} == set(range(10))


def test_a_sample_does_not_fall_in_step_with_a_product_of_lists():
    chosen = choose_sample(["a"] * 1024, [{}] * 1024, [()] * 1024, 64)
    assert min(Counter(place % 4 for place in chosen)[rest] for rest in range(4)) >= 10


def test_a_rare_kind_gets_runs_too():
    kinds = ["common"] * 995 + ["rare"] * 5
    chosen = choose_sample(kinds, [{}] * 1000, [()] * 1000, 10)
    assert Counter(kinds[place] for place in chosen) == {"common": 7, "rare": 3}


def test_ancestors_count_towards_a_sample_and_a_merge_of_all_stays_out():
    kinds = ["first"] * 50 + ["second"] * 50 + ["merge"]
    parents = [()] * 50 + [(n,) for n in range(50)] + [range(50, 100)]
    chosen = choose_sample(kinds, [{}] * 101, parents, 10)
    assert Counter(kinds[place] for place in chosen) == {"first": 5, "second": 5}
    assert all(parent in chosen for place in chosen for parent in parents[place])


def test_a_part_of_an_array_keeps_its_indexes_and_fills_one_chunk():
    tasks = ListedTasks(chunk_indexes([range(10, 9000, 2)]))
    (chunk,) = tasks.only([4000, 0, 1500]).chunks
    assert list(chunk.tasks()) == [(10, [b"10"]), (3010, [b"3010"]), (8010, [b"8010"])]
