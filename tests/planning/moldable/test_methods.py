import io
import json
from itertools import combinations, islice, permutations, product
from random import Random

import pytest

from matrix.formats.lines import TextFile
from matrix.formats.plans import read_problem
from matrix.planning.moldable.search import anneal, climb, start
from tests.planning.moldable.support import instance, judge, machine, task


def started(document):
    return start(read_problem(TextFile("-", io.BytesIO(json.dumps(document).encode()))))


def climbed(document):
    first = started(document)
    return [first, *climb(first)][-1]


def annealed(document, steps=1500, seed=0):
    first = started(document)
    return [first, *islice(anneal(first, seed), steps)][-1]


def solved(document):
    pytest.importorskip("ortools")
    from matrix.planning.moldable.exact import Solver

    solver = Solver(started(document), 0)
    solver.solve()
    return solver.best


def placed(schedule):
    return [
        {
            "name": placement.request.task.name,
            "cores": placement.cores,
            "start_s": placement.start_s,
        }
        for placement in schedule.placements
    ]


def judged(document, schedule):
    measures = judge(document, {"placed": placed(schedule)})
    assert (schedule.idle, schedule.loss) == pytest.approx(measures, abs=1e-9)
    assert len(schedule.placements) + len(schedule.unplaced) == len(document["tasks"])
    return measures


def odd_instance(seed, tasks):
    """Unlike a cut rectangle: rigid tasks, serial ones, and some as wide as the machine."""
    random, entries = Random(seed), []
    for number in range(tasks):
        fewest = random.randint(1, 4)
        fraction = random.choice([0, 0.1, 0.5, 1])
        serial_s = random.randint(15, 90) / (fraction + (1 - fraction) / fewest)
        entries.append(
            task(f"t{number}", serial_s, fewest + random.randint(0, 1), fewest, fraction)
        )
    return machine(4, 100, *entries)


def least_loss(document):
    """By trying every list of tasks with every choice of widths."""
    most = 0
    for count in range(1, len(document["tasks"]) + 1):
        for some in combinations(document["tasks"], count):
            work = sum(one["serial_s"] for one in some)
            if work > most and any(fits(order) for order in permutations(some)):
                most = work
    return 1 - most / 400


def fits(order):
    choices = [range(one["memory_mb"] // 2048, min(one["max_cores"], 4) + 1) for one in order]
    for widths in product(*choices):
        free_at = [0] * 4
        for one, n in zip(order, widths, strict=True):
            fraction = one["serial_fraction"]
            end = free_at[n - 1] + one["serial_s"] * (fraction + (1 - fraction) / n)
            free_at = sorted([end] * n + free_at[n:])
        if free_at[-1] <= 100 + 1e-10:
            return True
    return False


@pytest.mark.parametrize(
    ("placements", "rule"),
    [
        ([("a", 2, 0), ("a", 2, 5)], "twice"),
        ([("a", 4, 0)], "width"),
        ([("a", 1, 0)], "memory"),
        ([("a", 2, 5.1)], "window"),
        ([("a", 2, 0), ("b", 3, 4.9)], "cores"),
    ],
)
def test_the_judge_catches_each_broken_rule(placements, rule):
    document = machine(4, 10, task("a", 10, 3, fewest=2), task("b", 10, 3))
    schedule = [
        dict(zip(("name", "cores", "start_s"), placement, strict=True)) for placement in placements
    ]
    with pytest.raises(AssertionError, match=f"^[a-z, ]*{rule}"):
        judge(document, {"placed": schedule})


@pytest.mark.parametrize("seed", range(4))
def test_annealing_comes_close_to_the_known_schedule(seed):
    document, known = instance(seed)
    known_idle, known_loss = judge(document, known)
    assert known_idle < 0.001
    idle, loss = judged(document, annealed(document))
    assert idle <= 0.031 and loss <= known_loss + 0.025


@pytest.mark.parametrize(
    "document", [instance(0, spare=10)[0], instance(1, 30, 16, 5)[0], odd_instance(0, 20)]
)
def test_each_method_improves_on_the_one_before(document):
    first, second, third = (judged(document, f(document))[1] for f in (started, climbed, annealed))
    assert first >= second > third


def test_the_start_is_as_narrow_as_memory_and_the_window_allow():
    document = machine(8, 10, task("any", 9, 8), task("fat", 12, 8, fewest=4), task("long", 25, 8))
    assert placed(started(document)) == [
        {"name": "long", "cores": 3, "start_s": 0},
        {"name": "fat", "cores": 4, "start_s": 0},
        {"name": "any", "cores": 1, "start_s": 0},
    ]


def test_climbing_widens_a_task_to_make_room_for_another():
    document = machine(2, 10, task("a", 10, 2), task("b", 9, 2, fewest=2))
    assert len(started(document).placements) == 1
    assert placed(climbed(document)) == [
        {"name": "a", "cores": 2, "start_s": 0},
        {"name": "b", "cores": 2, "start_s": 5},
    ]


@pytest.mark.parametrize(
    "document",
    [
        machine(4, 10),
        machine(4, 10, task("a", 5, 4), task("b", 5, 4)),
        machine(1, 10, task("a", 10), task("b", 5)),
        machine(1, 0.3, task("a", 0.2), task("b", 0.1)),
    ],
)
def test_nothing_is_searched_when_no_task_or_no_room_is_left(document):
    first = started(document)
    assert first.is_optimal and list(anneal(first, 0)) == []


@pytest.mark.slow
def test_the_seed_fixes_every_step_and_more_steps_are_never_worse():
    first = started(instance(0, spare=10)[0])
    one, again, other = (list(islice(anneal(first, seed), 2000)) for seed in (1, 1, 2))
    assert (
        [x.placements for x in one]
        == [x.placements for x in again]
        != [x.placements for x in other]
    )
    losses = [schedule.loss for schedule in one]
    assert losses == sorted(losses, reverse=True)


def test_annealing_a_few_tasks_ends_by_itself():
    first = started(machine(1, 10, task("a", 6), task("b", 7)))
    assert len(list(islice(anneal(first, 0), 10_000))) < 10_000


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("method", [annealed, solved])
@pytest.mark.slow
def test_tiny_instances_get_the_optimum(method, seed):
    document = odd_instance(seed, 5)
    best = method(document)
    assert judged(document, best)[1] == pytest.approx(least_loss(document))
    assert best.is_optimal or method is annealed


@pytest.mark.slow
def test_exact_finds_a_perfect_fit_that_whole_ticks_cannot_express():
    thirds = [task(f"third-{n}", 1 / 3) for n in range(3)]
    document = machine(1, 1, task("half", 0.5), *thirds)
    assert judged(document, solved(document))[1] == pytest.approx(0)


def test_exact_does_not_take_a_fit_that_only_rounding_allows():
    document = machine(1, 1, task("a", 0.5 + 1e-10), task("b", 0.5), task("c", 0.6))
    best = solved(document)
    assert len(best.placements) == 1 and not best.is_optimal


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 3, 4, 5])  # The proof of 2 is slow.
def test_annealing_is_within_a_point_of_exact_on_small_instances(seed):
    document, _ = instance(seed, tasks=5, cores=8, spare=3)
    optimum = solved(document)
    assert optimum.is_optimal
    gap = judged(document, annealed(document, 50_000))[1] - judged(document, optimum)[1]
    assert -1e-6 <= gap <= 0.01
