"""How many allocations each policy asks for. Unless a test says, nodes have 4 cores for an hour."""

from fractions import Fraction

import pytest

from matrix.model.records import Eligibility
from matrix.model.resources import CORES, GPUS, Amount, Demand
from matrix.model.settings import Walltime
from matrix.model.task_classes import TaskClass
from tests.home.allocations.centre import AMPLE, HOUR

ONE_GPU = Demand(per_node=Amount({GPUS: 1}))
QUARTER = Demand(per_node=Amount.of_gpus(Fraction(1, 4)))


def asked(centre, *names):
    """How many allocations run or are free to start, in all or for each of these policies."""
    counts = [len(centre.startable(name) + centre.running(name)) for name in names or [None]]
    return counts if names else counts[0]


@pytest.mark.parametrize(
    ("tasks", "fields", "allocations"),
    [
        pytest.param(1, {}, 1, id="one task"),
        pytest.param(4, {}, 1, id="a node's worth"),
        pytest.param(9, {}, 3, id="of unknown length"),
        pytest.param(AMPLE, {}, 8, id="no more than --max-nodes"),
        pytest.param(600, {"seconds": 1}, 1, id="many short ones"),
        pytest.param(7200, {"seconds": 1}, 3, id="ten minutes for each node"),
        pytest.param(9, {"seconds": 1800}, 3, id="long ones"),
        pytest.param(3, {"demand": Demand(cpus=3)}, 3, id="wide ones"),
        pytest.param(AMPLE, {"max_running": 6}, 2, id="--jobs"),
        pytest.param(AMPLE, {"max_running": 6, "seconds": 1}, 2, id="--jobs of short ones"),
        pytest.param(0, {"may_grow": True}, 0, id="an executor with no call"),
        pytest.param(9, {"demand": Demand(cpus=5)}, 0, id="too wide"),
        pytest.param(9, {"demand": Demand(ranks=8)}, 0, id="wider than an allocation"),
        pytest.param(9, {"demand": ONE_GPU}, 0, id="needs a GPU"),
        pytest.param(9, {"timeout_s": HOUR}, 0, id="too long"),
    ],
)
def test_a_policy_asks_for_what_the_queued_tasks_would_fill(centre, tasks, fields, allocations):
    centre.add_proven(max_nodes=8)
    centre.submit(tasks, **fields)
    assert asked(centre) == allocations
    assert bool(centre.pending()) == bool(allocations)


def of(tasks, seconds, *, place=1.0, cpus=1):
    return TaskClass(tasks, cpus, 0, seconds, seconds or 0, place)


MOLDABLE = Demand(max_cpus=64)
SHORT = of(480, 30)
"""Ten minutes for each of six nodes."""


@pytest.mark.parametrize(
    ("classes", "fields", "allocations"),
    [
        pytest.param([of(1, 1, place=0), of(100, 120)], {}, 6, id="all the work counts"),
        pytest.param([of(1, 3000, place=0), SHORT], {}, 2, id="the rest ends with the longest"),
        pytest.param([SHORT, of(1, 3000)], {}, 7, id="unless that starts last"),
        pytest.param([of(1, 3000, place=0), SHORT], {"may_grow": True}, 7, id="or others wait"),
        pytest.param([of(20, 3000, place=0.04), SHORT], {}, 7, id="a core for each long one"),
        pytest.param([of(5, 600, cpus=3)], {"demand": MOLDABLE}, 5, id="planned widths"),
        pytest.param(
            [of(5, 600, cpus=3), of(7, 600)], {"demand": MOLDABLE}, 6, id="narrow ones fill gaps"
        ),
        pytest.param([of(3, 600, cpus=64)], {"demand": MOLDABLE}, 3, id="planned for large nodes"),
        pytest.param([of(5, None, cpus=2)], {"demand": MOLDABLE}, 3, id="widths with no history"),
        pytest.param([of(3, 3000, place=0), SHORT], {"max_running": 6}, 2, id="--jobs"),
    ],
)
def test_a_policy_goes_by_the_estimates_of_all_queued_tasks(centre, classes, fields, allocations):
    centre.add_proven(max_nodes=8)
    centre.submit(sum(one.tasks for one in classes), classes=classes, **fields)
    assert asked(centre) == allocations


def test_tasks_with_no_estimate_count_as_long_beside_those_that_have_one(centre):
    centre.add_proven(max_nodes=8)
    centre.submit(109, classes=[of(100, 1)])
    assert asked(centre) == 3


def test_wide_tasks_fill_a_node_that_has_not_been_seen_sooner_than_narrow_ones(centre):
    centre.add(max_nodes=8)
    centre.submit(4, demand=Demand(cpus=64))
    assert asked(centre) == 2


def test_small_jobs_share_allocations(centre):
    centre.add_proven(max_nodes=8)
    for _ in range(6):
        centre.submit(1)
    assert asked(centre) == 2


def test_a_multi_node_task_counts_within_one_allocation(centre):
    centre.add_proven(max_nodes=16, nodes_each=2)
    centre.submit(3, demand=Demand(ranks=8))
    assert asked(centre) == 3


def test_a_job_that_runs_all_that_its_limit_allows_gets_no_more_nodes(centre):
    centre.add_proven(max_nodes=8)
    centre.submit(max_running=1)
    centre.start(1)
    centre.run(60)
    assert asked(centre) == 1


def test_more_is_asked_for_when_the_tasks_turn_out_to_be_long(centre):
    centre.add_proven(max_nodes=8)
    tasks = centre.submit(100, seconds=1)
    centre.start(1)
    assert asked(centre) == 1
    tasks.seconds = 600
    centre.run(60)
    assert asked(centre) == 8


@pytest.mark.parametrize(("declared", "allocations"), [({}, 1), ({CORES: 32}, 2)])
def test_a_node_that_has_not_been_seen_is_taken_to_be_large_unless_the_user_says(
    centre, declared, allocations
):
    centre.add(max_nodes=8, declared=Amount(declared))
    centre.submit(64)
    assert asked(centre) == allocations


def test_the_node_that_came_counts_for_more_than_the_one_that_was_declared(centre):
    centre.add_proven(max_nodes=8, declared=Amount({CORES: 32}), cores=4)
    centre.submit(16)
    assert asked(centre) == 4


# Several policies.


@pytest.mark.parametrize(
    ("demand", "allocations"),
    [(Demand(), [2, 0]), (ONE_GPU, [0, 2]), (QUARTER, [0, 2])],
    ids=["cpu", "gpu", "share"],
)
@pytest.mark.parametrize("known", ["seen", "declared", "guessed from the arguments"])
def test_a_cpu_and_a_gpu_policy_each_ask_only_for_their_own_sort_of_task(
    centre, known, demand, allocations
):
    if known == "seen":
        centre.add_proven("gpu", max_nodes=2, gpus=2)
        centre.add_proven("cpu", max_nodes=2)
    elif known == "declared":
        centre.add("gpu", max_nodes=2, declared=Amount({GPUS: 2}))
        centre.add("cpu", max_nodes=2)
    else:
        centre.add("gpu", max_nodes=2, arguments=(b"--gres", b"gpu:2"))
        centre.add("cpu", max_nodes=2)
    centre.submit(demand=demand)
    assert asked(centre, "cpu", "gpu") == allocations


def test_gpu_nodes_are_asked_for_by_their_gpus(centre):
    centre.add_proven("gpu", max_nodes=8, cores=32, gpus=2)
    centre.submit(6, demand=ONE_GPU)
    assert asked(centre) == 3


@pytest.mark.parametrize(("share", "allocations"), [("0.25", 2), ("0.4", 4), ("0.6", 8)])
def test_shares_ask_for_the_devices_that_they_pack_onto(centre, share, allocations):
    centre.add_proven("gpu", max_nodes=16, cores=32, gpus=1)
    centre.submit(8, demand=Demand(per_node=Amount.of_gpus(Fraction(share))))
    assert asked(centre) == allocations


def test_a_gpu_policy_takes_the_plain_tasks_that_no_other_could_run(centre):
    centre.add_proven("gpu", cores=32, gpus=2)
    centre.add_proven("cpu")
    centre.submit(demand=Demand(cpus=16))
    assert asked(centre, "cpu", "gpu") == [0, 1]


def test_pausing_the_cpu_policy_does_not_spend_gpu_hours_on_its_tasks(centre):
    centre.add_proven("gpu", gpus=2)
    centre.add_proven("cpu")
    centre.change("pause")
    centre.submit()
    assert centre.pending() == []


@pytest.mark.parametrize(("tasks", "allocations"), [(4, [1, 0]), (12, [2, 1]), (AMPLE, [2, 2])])
def test_policies_that_are_alike_do_not_both_ask_for_the_same_tasks(centre, tasks, allocations):
    centre.add_proven("one", max_nodes=2)
    centre.add_proven("two", max_nodes=2)
    centre.submit(tasks)
    assert asked(centre, "one", "two") == allocations


def test_a_policy_takes_over_from_a_paused_one_that_is_alike(centre):
    centre.add_proven("one")
    centre.add_proven("two")
    centre.submit(1)
    centre.change("pause", "one")
    assert asked(centre, "one", "two") == [0, 1]


@pytest.mark.parametrize(
    ("fields", "allocations"),
    [
        pytest.param({"upper_s": 60}, [1, 1], id="short"),
        pytest.param({"timeout_s": 2 * HOUR}, [0, 1], id="long by --timeout"),
        pytest.param({"upper_s": 2 * HOUR}, [0, 1], id="long by history"),
        pytest.param({"upper_s": 9 * HOUR}, [0, 1], id="perhaps too long"),
        pytest.param({"timeout_s": 9 * HOUR}, [0, 0], id="surely too long"),
    ],
)
def test_a_long_task_goes_to_the_policy_that_has_time_for_it(centre, fields, allocations):
    centre.add_proven("short", time_s=600)
    centre.add_proven("long", time_s=8 * HOUR)
    centre.submit(**fields)
    assert asked(centre, "short", "long") == allocations


# Pilots that no policy asked for.


@pytest.mark.parametrize(("tasks", "allocations"), [(8, 0), (16, 2)])
def test_a_policy_asks_only_for_what_the_nodes_that_are_there_leave_over(
    centre, tasks, allocations
):
    centre.add_proven(max_nodes=8)
    centre.join("x", cores=8)
    centre.submit(tasks)
    assert asked(centre) == allocations


def test_jobs_do_not_each_count_on_the_same_nodes(centre):
    centre.add_proven(max_nodes=8)
    centre.join("x", cores=8)
    centre.submit(8)
    centre.submit(8)
    assert asked(centre) == 2


@pytest.mark.parametrize(
    ("left_s", "pilot", "fields"),
    [
        pytest.param(120, {}, {}, id="about to end"),
        pytest.param(1200, {}, {"timeout_s": 1800}, id="too short"),
        pytest.param(HOUR, {"cores": 2}, {"demand": Demand(cpus=4)}, id="too small"),
        pytest.param(HOUR, {"paused_below": 9}, {}, id="there for later jobs"),
    ],
)
def test_nodes_that_will_not_run_the_tasks_are_not_counted_on(centre, left_s, pilot, fields):
    centre.add_proven()
    centre.join("x", walltime=Walltime(centre.now + left_s, HOUR), **pilot)
    centre.submit(1, **fields)
    assert asked(centre) == 1


def test_the_job_of_a_run_in_its_own_allocation_is_taken_up_only_when_that_has_gone(centre):
    centre.add_proven()
    centre.join("x", is_temporary=True)
    centre.submit(eligibility=Eligibility(owner="x"))
    assert centre.pending() == []
    centre.leave("x")
    centre.settle()
    assert asked(centre) == 1
