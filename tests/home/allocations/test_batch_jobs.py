"""What a policy makes of its batch jobs: failures, cancels by hand, requeues, and the budget."""

import pytest

from matrix.model import policies as p
from tests.home.allocations.centre import HOUR, Job, policy


def spent_s(centre):
    """Once a listing has told of every end."""
    centre.run(60, step=30)
    centre.settle()
    return centre.state().spent_s


def fails_to_start(centre, id):
    centre.fail_to_start(id)


def dies_with_no_result(centre, id):
    centre.start(id, works=False)
    centre.end(id, is_lost=True)


def runs_nothing(centre, id):
    centre.start(id, works=False)
    centre.run(63)


# Failures.


@pytest.mark.parametrize(
    ("fails", "reason"),
    [
        (fails_to_start, "did not start its nodes"),
        (dies_with_no_result, "no task finished"),
        (runs_nothing, "could run none of the queued tasks"),
    ],
)
def test_three_allocations_in_a_row_that_come_to_nothing_pause_the_policy(centre, fails, reason):
    centre.add()
    centre.submit()
    for id in (1, 2, 3):
        assert not centre.state().is_paused
        fails(centre, id)
        centre.run(30)
        centre.settle()
    assert centre.state().is_paused
    assert reason in centre.state().reason
    assert centre.pending() == []


def test_a_policy_that_has_never_worked_has_only_three_jobs_at_stake(centre):
    centre.add(max_nodes=50)
    centre.submit()
    while centre.startable():
        centre.fail_to_start(centre.startable()[0])
        centre.run(30)
        centre.settle()
    assert len(centre.batch) == 3


@pytest.mark.parametrize("remembers", [True, False], ids=["listed", "purged"])
def test_jobs_that_failed_while_nobody_looked_pause_the_policy_with_their_log(centre, remembers):
    centre.remembers = remembers
    centre.add()
    centre.submit()
    for id in (1, 2, 3):
        centre.fail_to_start(id, log="module: command not found")
    centre.run(HOUR, step=HOUR)
    centre.fail_over()
    centre.submit()
    assert centre.state().is_paused
    assert "allocations/matrix-cpu-t-3.log" in centre.state().reason
    assert "module: command not found" in centre.state().reason
    assert len(centre.batch) == 3


def test_an_allocation_that_finishes_a_task_ends_a_row_of_failures(centre):
    centre.add()
    centre.submit()
    for _ in range(3):
        for _ in range(2):
            centre.fail_to_start(centre.startable()[0])
            centre.run(30)
            centre.settle()
        centre.start(id := centre.startable()[0])
        assert centre.ask().troubles == []
        centre.run(30)
        centre.end(id)
    assert not centre.state().is_paused


def test_allocations_that_came_when_the_work_was_done_are_no_failures(centre):
    centre.add_proven(max_nodes=4)
    centre.submit()
    for id in (1, 2, 3, 4):
        centre.start(id, works=id == 1)
    centre.finish_all()
    centre.run(120)
    assert centre.settle().troubles == []
    assert centre.running() + centre.pending() == []


def test_a_resume_gives_a_policy_three_more_tries(centre):
    centre.add()
    centre.submit()
    for tries in (3, 6):
        for _ in range(3):
            centre.fail_to_start(centre.startable()[0])
        centre.run(30)
        centre.settle()
        assert (centre.state().is_paused, len(centre.batch)) == (True, tries)
        centre.change("resume")


def test_nodes_fail_the_hopeless_tasks_only_once_an_allocation_has_idled_beside_them(centre):
    centre.add()
    centre.submit()
    centre.start(1, works=False)
    centre.run(50, step=1)
    assert not any(survey.gives_up for survey in centre.surveys)
    centre.run(10, step=1)
    assert centre.running() == []
    [prospect] = next(survey for survey in centre.surveys if survey.gives_up).prospects
    assert [sort["cores"] for sort in prospect.sorts] == [4]


# Cancels by hand.


@pytest.mark.parametrize("remembers", [True, False], ids=["listed", "purged"])
def test_cancelling_every_job_by_hand_ends_the_chain_until_a_resume(centre, remembers):
    centre.remembers = remembers
    centre.add(max_nodes=2)
    centre.submit()
    centre.start(1)
    centre.cancel(*centre.pending(), 1)
    centre.run(60)
    centre.submit()
    assert centre.pending() == []
    assert centre.state().is_paused
    assert "cancelled" in centre.state().reason

    centre.change("resume")
    assert len(centre.startable()) == 2


def test_an_allocation_that_outlives_a_cancel_of_all_the_others_does_not_replace_them(centre):
    centre.add_proven(max_nodes=3)
    centre.submit()
    centre.start(1)
    centre.start(2)
    made = len(centre.batch)
    centre.cancel(*centre.pending(), 2)
    centre.run(120)
    assert (len(centre.batch), centre.state().is_paused) == (made, True)


def test_a_resume_is_not_undone_by_cancels_that_nobody_had_noticed_before_it(centre):
    centre.add()
    centre.submit()
    centre.cancel(*centre.pending())
    centre.tick()
    centre.change("resume")
    assert not centre.state().is_paused
    assert len(centre.startable()) == 1


def test_one_running_job_that_is_cancelled_is_replaced(centre):
    centre.add_proven(max_nodes=2)
    centre.submit()
    centre.start(1)
    centre.start(2)
    centre.cancel(1)
    centre.run(60)
    assert (centre.running(), len(centre.startable())) == ([2], 1)
    assert centre.ask().troubles == []


def test_the_policys_own_cancels_do_not_pause_it(centre):
    centre.add(max_nodes=3)
    for _ in range(4):
        centre.submit()
        assert len(centre.startable()) == 3
        centre.finish_all()
        centre.settle()
        assert centre.pending() == []
        centre.run(30)
    assert centre.settle().troubles == []


def test_a_job_that_started_just_as_it_was_cancelled_still_counts(centre):
    centre.add()
    centre.submit()
    centre.finish_all()
    centre.tick()
    call = centre.ask().call
    centre.start_script(1)
    centre.ask((call.number, centre.perform(call)))
    centre.submit()
    assert (centre.running(), centre.startable()) == ([1], [])
    assert centre.pending()


# Requeues and strays.


def test_a_requeued_job_keeps_its_place_and_both_of_its_runs_are_charged(centre):
    centre.add(max_nodes=2)
    centre.submit()
    centre.start(1)
    centre.start(2)
    centre.run(600, step=30)
    centre.requeue(1)
    centre.run(60)
    assert centre.startable() == [1]
    assert [job.is_pending for job in centre.state().jobs if job.id == "1"] == [True]
    centre.start(1)
    centre.run(300, step=30)
    assert centre.ask().troubles == []
    centre.change("pause")
    centre.cancel(1, 2)
    assert centre.used_s <= spent_s(centre) <= centre.used_s + 10


def test_a_job_that_runs_again_before_any_listing_is_charged_for_both_runs(centre):
    centre.add()
    centre.submit()
    centre.start(1)
    centre.run(600, step=30)
    centre.requeue(1)
    centre.run(3)
    centre.start(1)
    centre.change("pause")
    centre.end(1)
    assert centre.used_s <= spent_s(centre) <= centre.used_s + 10


def test_a_pending_job_of_the_policy_that_it_did_not_expect_is_cancelled(centre):
    centre.add()
    centre.submit()
    centre.start(1)
    stray = len(centre.batch) + 1
    centre.batch[stray] = Job(policy(), "matrix-cpu-t-99")
    centre.run(60)
    assert centre.batch[stray].state == "ended"
    assert centre.ask().troubles == []


def test_a_running_job_of_the_policy_that_it_did_not_expect_is_counted_and_charged(centre):
    centre.add_proven(max_nodes=4)
    tasks = centre.submit(4)
    centre.start(1)
    stray = len(centre.batch) + 1
    centre.batch[stray] = Job(policy(), "matrix-cpu-t-99")
    centre.start(stray)
    centre.run(60)
    tasks.queued = 1000
    centre.run(60)
    assert len(centre.running() + centre.startable()) == 4
    centre.change("pause")
    centre.cancel(*centre.running())
    assert spent_s(centre) >= centre.used_s


def test_the_batch_systems_reason_for_a_wait_is_kept_for_the_user(centre):
    centre.add(budget_s=HOUR)
    centre.submit()
    centre.tick(30)
    call = centre.ask().call
    job = p.ListedJob("1", centre.batch[1].name, "pending", why_pending="Priority")
    centre.ask((call.number, p.Listed([job], {})))
    assert [job.why_pending for job in centre.state().jobs] == ["Priority"]


# The budget.


def test_no_more_jobs_are_out_than_the_budget_covers_at_their_time_limits(centre):
    centre.add(max_nodes=16, nodes_each=2, budget_s=5 * HOUR)
    centre.submit()
    centre.start(1)
    centre.run(60)
    assert len(centre.batch) == 2


def test_a_policy_pauses_when_another_allocation_could_exceed_its_budget(centre):
    centre.add(budget_s=2.5 * HOUR)
    centre.submit()
    while centre.startable():
        centre.start(centre.startable()[0])
        centre.run(HOUR, step=300)
    centre.settle()
    assert centre.used_s == pytest.approx(2 * HOUR)
    assert centre.state().is_paused
    assert "2 of its 2.5 node-hours" in centre.state().reason

    centre.change("resume")
    assert (centre.state().is_paused, centre.pending()) == (True, [])


def test_the_time_that_an_allocation_did_not_use_goes_back_to_the_budget(centre):
    centre.add(budget_s=1.5 * HOUR)
    for id in (1, 2, 3, 4):
        centre.submit()
        centre.start(id)
        centre.finish_all()
        centre.run(120)
    assert centre.used_s <= spent_s(centre) <= centre.used_s + 4
    assert not centre.state().is_paused


def test_jobs_that_never_started_cost_nothing(centre):
    centre.add(max_nodes=3)
    centre.submit()
    centre.run(HOUR, step=HOUR)
    centre.change("pause")
    assert (spent_s(centre), centre.state().jobs) == (0, ())


@pytest.mark.parametrize("remembers", [True, False], ids=["listed", "purged"])
@pytest.mark.parametrize("end", ["idle", "limit", "cancel", "kill", "no nodes"])
def test_an_allocation_is_charged_no_less_than_it_used_and_no_more_than_its_limit(
    centre, end, remembers
):
    centre.remembers = remembers
    centre.add(max_nodes=2, nodes_each=2, budget_s=3 * HOUR)
    centre.submit()
    centre.run(500, step=500)
    if end == "no nodes":
        centre.start_script(1)
    else:
        centre.start(1)
    centre.run(HOUR if end == "limit" else 600, step=100)
    if end == "idle":
        centre.finish_all()
        centre.run(66)
    elif end == "kill":
        centre.kill_all()
    else:
        centre.cancel(*centre.running())
    centre.finish_all()
    centre.run(24 * HOUR, step=24 * HOUR)
    assert 0 < centre.used_s <= spent_s(centre) + 1e-6 <= 2 * HOUR + 1


def test_both_runs_of_the_only_allocation_are_charged_when_it_is_requeued(centre):
    centre.add()
    centre.submit()
    centre.start(1)
    centre.run(1800, step=30)
    pilot, centre.batch[1].pilot = centre.batch[1].pilot, None
    centre.requeue(1)  # The whole cluster goes with it, so no survey sees it go.
    centre.home.peers.clock.skip_to(centre.home.peers.clock.now + 120)
    centre.home.fail_over(lost=centre.nodes_of(pilot))
    centre.start(1)
    centre.change("pause")
    centre.end(1)
    centre.run(60)
    centre.settle()
    assert centre.state().spent_s >= centre.used_s


def test_cancelling_by_hand_ends_the_chain_also_after_a_needless_resume(centre):
    centre.add()
    centre.submit()
    centre.start(1)
    centre.run(10)
    centre.change("resume")
    centre.run(120)
    centre.cancel(*centre.pending())
    centre.run(120)
    assert (centre.state().is_paused, centre.pending()) == (True, [])
