"""Dependencies between a policy's jobs keep to --max-nodes, and let a successor survive a kill."""

from random import Random

import pytest

from matrix.model import policies as p
from tests.home.allocations.centre import AMPLE, HOUR, Job, policy


def start_all(centre):
    while centre.startable():
        centre.start(centre.startable()[0])


def most_at_once(centre):
    """The most jobs that the batch system could come to run at once, if nobody called it again.

    That is the largest set of which none waits for another, however indirectly.
    """
    live, before = sorted(centre.pending() + centre.running()), {}
    for id in live:
        direct = [one for one in centre.batch[id].after if one in live]
        before[id] = set(direct).union(*(before[one] for one in direct))

    def largest(ids):
        if not ids:
            return 0
        *rest, last = ids
        return max(largest(rest), 1 + largest([id for id in rest if id not in before[last]]))

    return largest(live)


@pytest.mark.parametrize(("max_nodes", "nodes_each", "at_once"), [(1, 1, 1), (5, 1, 5), (7, 2, 3)])
def test_the_batch_system_itself_keeps_a_policy_to_its_max_nodes(
    centre, max_nodes, nodes_each, at_once
):
    centre.add(max_nodes=max_nodes, nodes_each=nodes_each)
    centre.submit()
    for _ in range(3):
        start_all(centre)
        assert len(centre.running()) == most_at_once(centre) == at_once
        centre.end(centre.running()[0])
        centre.run(60)
        assert most_at_once(centre) <= at_once


def test_a_new_policy_asks_for_the_rest_once_its_first_allocation_has_come_up(centre):
    centre.add(max_nodes=8)
    centre.submit()
    assert centre.startable() == [1, 2, 3]
    centre.start(1)
    assert len(centre.startable()) == 7


def test_a_job_that_fails_to_start_is_followed_by_another_with_nobody_logged_in(centre):
    centre.add()
    centre.submit(1)
    centre.fail_to_start(1)
    centre.fail_to_start(2)
    assert centre.startable() == [3]


@pytest.mark.parametrize("tasks", [1, AMPLE], ids=["the last task", "ample work"])
def test_a_successor_outlives_a_kill_of_all_that_runs_and_takes_up_the_work(centre, tasks):
    centre.add_proven(max_nodes=3)
    centre.submit(tasks)
    start_all(centre)
    centre.run(60)
    running = len(centre.running())
    centre.kill_all()
    assert centre.startable()
    centre.start(centre.startable()[0])
    centre.run(60)
    start_all(centre)
    assert len(centre.running()) == running
    assert centre.pending()
    assert centre.ask().troubles == []


def test_an_executors_work_has_no_successor_and_its_agent_replaces_what_is_lost(centre):
    centre.add(max_nodes=2)
    centre.submit(has_agent=True)
    start_all(centre)
    centre.run(120)
    assert (centre.running(), list(centre.batch)) == ([1, 2], [1, 2])
    centre.end(1, is_lost=True)
    centre.run(60)
    assert (centre.startable(), list(centre.batch)) == ([3], [1, 2, 3])
    centre.start(3)
    centre.finish_all()
    centre.run(120, step=1)
    assert list(centre.batch) == [1, 2, 3]


def test_any_work_that_outlives_its_client_brings_the_successors_back(centre):
    centre.add(max_nodes=2)
    centre.submit(has_agent=True)
    start_all(centre)
    centre.submit()
    centre.run(60)
    assert len(centre.pending()) == 3


def test_a_successor_that_fails_to_start_has_one_of_its_own(centre):
    centre.add_proven(max_nodes=2)
    centre.submit()
    start_all(centre)
    centre.kill_all()
    for _ in range(2):
        centre.fail_to_start(centre.startable()[0])
    assert centre.startable()


def test_a_few_successors_are_enough_for_any_number_of_allocations(centre):
    centre.add_proven(max_nodes=6)
    centre.submit()
    start_all(centre)
    centre.run(120)
    assert len(centre.running()) == 6
    assert 1 <= len(centre.pending()) <= 3


def test_the_work_goes_on_from_limit_to_limit_with_nobody_logged_in(centre):
    centre.add(max_nodes=2, time_s=300)
    centre.submit()
    for _ in range(100):
        start_all(centre)
        assert centre.running()
        centre.run(30, step=10)
    assert centre.used_s >= 0.8 * 2 * 3000


def test_the_next_job_of_a_chain_waits_for_one_that_is_still_being_killed(centre):
    centre.add_proven(max_nodes=3)
    centre.submit()
    start_all(centre)
    centre.leave(centre.batch[1].pilot)
    centre.run(120)
    assert (centre.running(), centre.startable()) == ([1, 2, 3], [])
    centre.end(1)
    assert len(centre.startable()) == 1


def test_when_nothing_is_queued_only_the_successors_of_the_running_tasks_are_kept(centre):
    centre.add_proven(max_nodes=4)
    tasks = centre.submit()
    centre.start(1)
    tasks.queued = 0
    centre.run(12)
    assert centre.pending()
    assert all(1 in centre.batch[id].after for id in centre.pending())


def test_the_queue_is_empty_within_the_idle_time_of_the_end_and_no_successor_can_start(centre):
    centre.add(max_nodes=3)
    centre.submit()
    start_all(centre)
    centre.finish_all()
    for _ in range(63):
        centre.run(1)
        assert centre.startable() == []
    assert centre.pending() + centre.running() == []


def test_an_allocation_with_no_idle_time_cancels_its_successor_before_it_leaves(centre):
    centre.add(idle_s=1.0)
    centre.submit()
    centre.start(1)
    centre.finish_all()
    centre.run(5, step=1)
    assert centre.pending() + centre.running() == []


def test_an_idle_allocation_leaves_even_if_its_successor_cannot_be_cancelled(centre):
    centre.add()
    centre.submit()
    centre.start(1)
    centre.refuses = lambda *_: p.Failed("the controller does not answer")
    centre.finish_all()
    centre.run(63)
    assert centre.running() == []


def test_jobs_are_cancelled_newest_first_so_that_none_is_set_free_to_start(centre):
    centre.add()
    centre.submit()
    centre.finish_all()
    centre.settle()
    assert p.CancelJobs(("3", "2", "1")) in [action for _, action in centre.calls]


def test_pending_jobs_keep_their_place_in_the_queue_while_tasks_move_between_nodes(centre):
    centre.add_proven(max_nodes=4)
    tasks = centre.submit()
    centre.start(1)
    tasks.is_in_transit = True
    centre.run(30)
    assert centre.times_of(p.CancelJobs) == []


def test_pending_jobs_keep_their_place_for_the_idle_time_while_a_job_may_grow(centre):
    centre.add_proven(max_nodes=4)
    tasks = centre.submit(may_grow=True)
    centre.start(1)
    tasks.queued = 0
    centre.run(54)
    assert centre.startable() == [2, 3, 4]
    centre.run(12)
    assert centre.startable() == []


def test_a_successor_does_not_keep_a_policy_below_its_max_nodes(centre):
    centre.add_proven(max_nodes=3)
    centre.submit()
    start_all(centre)
    for _ in range(6):
        centre.end(centre.running()[-1])
        centre.run(60)
        start_all(centre)
        assert len(centre.running()) == 3


@pytest.mark.parametrize("seed", range(20))
def test_the_limits_hold_whatever_befalls_the_jobs_the_calls_and_the_primary(centre, seed):
    random = Random(seed)
    chains, nodes_each = random.randint(1, 4), random.randint(1, 2)
    budget_s = random.uniform(2, 8) * nodes_each * 600
    centre.remembers = random.random() < 0.5
    centre.add(max_nodes=chains * nodes_each, nodes_each=nodes_each, time_s=600, budget_s=budget_s)
    centre.submit()

    def to_any(ids, act):
        return lambda: ids() and act(random.choice(ids()))

    def lose_an_answer():
        if (call := centre.ask(agent=str(random.random())).call) and random.random() < 0.5:
            centre.perform(call)

    events = [
        *[to_any(centre.startable, centre.start)] * 4,
        *[lambda: centre.run(random.uniform(1, 300), step=30)] * 3,
        to_any(centre.startable, centre.fail_to_start),
        to_any(centre.running, centre.cancel),
        lambda: centre.change("resume"),
        lose_an_answer,
        centre.fail_over,
        centre.kill_all,
        centre.finish_all,
        centre.submit,
    ]
    for _ in range(60):
        random.choice(events)()
        assert most_at_once(centre) <= chains
        at_stake_s = len(centre.pending() + centre.running()) * nodes_each * 600
        assert centre.used_s + at_stake_s <= budget_s

    centre.finish_all()
    centre.run(120)
    centre.run(HOUR, step=600)
    centre.settle()
    assert centre.pending() + centre.running() == []
    centre.run(60, step=60)
    centre.settle()
    assert centre.state().spent_s >= centre.used_s - 1e-6


def test_a_stray_that_is_the_newest_allocation_does_not_leave_the_policy_without_successor(centre):
    centre.add_proven(max_nodes=2)
    centre.submit(1)
    centre.batch[stray := len(centre.batch) + 1] = Job(policy(), "matrix-cpu-t-99")
    centre.start(stray)
    centre.run(120)
    assert centre.pending()


def test_a_stray_that_runs_counts_against_max_nodes(centre):
    centre.add_proven(max_nodes=1)
    centre.submit()
    centre.batch[stray := len(centre.batch) + 1] = Job(policy(), "matrix-cpu-t-99")
    centre.start(stray)
    centre.run(120)
    assert centre.startable() == []


def test_pending_jobs_that_the_remaining_work_does_not_need_are_cancelled(centre):
    centre.add_proven(max_nodes=20)
    tasks = centre.submit(seconds=600)
    centre.start(1)
    tasks.queued = 2
    centre.run(600)
    assert len(centre.startable()) <= 3


def test_one_pending_job_cancelled_by_hand_does_not_stop_a_working_policy_from_growing(centre):
    centre.add_proven(max_nodes=8)
    tasks = centre.submit(4)
    centre.start(1)
    centre.cancel(centre.pending()[-1])
    centre.run(60)
    tasks.queued = 1000
    centre.run(600)
    first, _ = centre.startable()  # As many as may yet fail in a row.
    centre.start(first)
    centre.run(60)
    assert len(centre.startable()) == 6
