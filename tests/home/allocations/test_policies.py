"""The home of the policies keeps their records, and hands out calls on the batch system."""

from itertools import pairwise

import pytest

from matrix.home import keys
from matrix.model import policies as p
from matrix.model.requests import AddPolicy, NextCall, SetPolicy
from tests.home.allocations.centre import AMPLE, HOUR, policy
from tests.home.harness import DONE, Refusal

FIRST_NAME = "matrix-cpu-t-1"
REJECTED = p.Failed("sbatch: error: Invalid account")
TIMED_OUT = p.Failed("the controller does not answer", is_in_doubt=True)


def policies(centre):
    return centre.home.stored(keys.POLICIES, p.Policy)


def refusing(kind, failed, *, on=(True, False)):
    """`on` has the values of `is_on_node` for which the calls fail."""
    return lambda action, is_on_node: failed if type(action) is kind and is_on_node in on else None


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


@pytest.fixture
def deciding(centre):
    """There is work for a policy of one node, and no agent has asked for a call yet."""
    centre.add()
    centre.queue(AMPLE)
    centre.tick(10)
    return centre


# Adding, pausing, resuming and removing.


def test_a_policy_exists_once_it_is_committed(centre):
    assert centre.home.request(AddPolicy(policy())) == []
    centre.fail_over()
    assert policies(centre) == []
    assert centre.request(AddPolicy(policy())) == [DONE]
    centre.fail_over()
    centre.submit()
    assert centre.startable("cpu") == [1]


def test_a_policy_asks_for_nothing_while_nothing_is_queued(centre):
    centre.add(max_nodes=8)
    centre.run(HOUR, step=600)
    centre.settle()
    assert centre.calls == []


def test_a_policy_asks_at_once_for_the_work_that_was_queued_before_it(centre):
    centre.queue(AMPLE)
    centre.add(max_nodes=2)
    assert centre.startable() == [1, 2]


def test_a_name_that_is_taken_is_refused(centre):
    centre.add()
    [refusal] = centre.request(AddPolicy(policy(max_nodes=9)))
    assert "--name" in refusal.reason
    assert policies(centre) == [policy()]


def test_there_is_a_limit_to_the_policies_of_a_directory(centre):
    for number in range(p.MAX_POLICIES):
        assert centre.request(AddPolicy(policy(f"p{number}"))) == [DONE]
    [refusal] = centre.request(AddPolicy(policy()))
    assert f"at most {p.MAX_POLICIES} policies" in refusal.reason


@pytest.mark.parametrize("change", ["pause", "resume", "remove"])
def test_a_policy_that_does_not_exist_cannot_be_changed(centre, change):
    assert centre.request(SetPolicy("cpu", change)) == [
        Refusal("there is no policy cpu. `matrix alloc list` shows them.")
    ]


def test_a_pause_cancels_the_pending_jobs_and_lets_the_running_ones_go_on(centre):
    centre.add(max_nodes=2)
    centre.submit()
    centre.start(1)
    centre.change("pause")
    centre.run(120)
    assert (centre.running(), centre.pending()) == ([1], [])
    assert (centre.state().is_paused, centre.state().reason) == (True, p.BY_USER)


def test_a_pause_outlasts_its_primary_and_a_resume_asks_again(centre):
    centre.add(max_nodes=2)
    centre.submit()
    centre.change("pause")
    centre.fail_over()
    assert centre.settle().troubles == [f"policy cpu is paused: {p.BY_USER}"]
    assert centre.pending() == []

    centre.change("resume")
    assert len(centre.startable()) == 2
    assert centre.settle().troubles == []


def test_a_job_that_is_being_submitted_during_a_pause_is_cancelled_too(deciding):
    call = deciding.ask(agent="slow").call
    assert deciding.request(SetPolicy("cpu", "pause")) == [DONE]
    assert isinstance(deciding.request(SetPolicy("cpu", "remove"))[0], Refusal)
    then = deciding.ask((call.number, deciding.perform(call)), agent="slow").call
    assert then.action == p.CancelJobs(("1",))


def test_a_policy_is_removed_only_when_it_is_paused_and_has_no_pending_job(centre):
    centre.add()
    centre.submit()
    remove = SetPolicy("cpu", "remove")
    assert isinstance(centre.request(remove)[0], Refusal)
    centre.refuses = refusing(p.CancelJobs, TIMED_OUT)
    centre.change("pause")
    assert "pending jobs" in centre.request(remove)[0].reason

    centre.refuses = lambda *_: None
    centre.change("pause")
    assert centre.request(remove) == [DONE]
    centre.fail_over()
    assert (policies(centre), centre.state(), centre.pending()) == ([], p.PolicyState(), [])


def test_the_allocation_of_a_removed_policy_goes_on_until_it_is_idle(centre):
    centre.add()
    centre.submit()
    centre.start(1)
    centre.change("pause")
    centre.change("remove")
    centre.run(120)
    assert (centre.running(), centre.pending()) == ([1], [])
    centre.finish_all()
    centre.run(63)
    assert centre.running() == []


# Calls.


def test_a_job_is_recorded_before_the_call_to_submit_it_leaves(deciding):
    assert deciding.home.request(NextCall()) == []
    assert deciding.state().jobs == ()
    [answer] = deciding.home.commit()
    assert answer.value.call.action == p.SubmitJob(FIRST_NAME, ())
    assert [(job.name, job.id) for job in deciding.state().jobs] == [(FIRST_NAME, None)]


def test_a_decision_that_was_lost_with_its_primary_is_made_again(deciding):
    assert deciding.home.request(NextCall()) == []
    deciding.fail_over()
    deciding.settle()
    assert [deciding.batch[id].name for id in deciding.startable()] == [FIRST_NAME]


@pytest.mark.parametrize("crashes", [True, False], ids=["the primary dies", "the agent dies"])
def test_a_submission_that_nobody_reported_is_found_by_its_name_and_not_doubled(deciding, crashes):
    deciding.perform(deciding.ask(agent="dead").call)
    if crashes:
        deciding.fail_over()
    deciding.settle()
    assert deciding.startable() == [1]
    assert deciding.state().jobs[0].id == "1"


@pytest.mark.parametrize("crashes", [True, False], ids=["the primary dies", "the agent dies"])
def test_a_submission_that_was_never_made_is_replaced_and_is_no_failure(deciding, crashes):
    assert deciding.ask(agent="dead").call.action.name == FIRST_NAME
    if crashes:
        deciding.fail_over()
    deciding.settle()
    assert deciding.startable() == [1]
    assert FIRST_NAME not in [job.name for job in deciding.state().jobs]
    assert (deciding.state().failures, deciding.state().is_paused) == (0, False)


def test_a_new_primary_waits_for_a_submission_that_may_still_be_under_way(deciding):
    call = deciding.ask(agent="slow").call
    deciding.fail_over()
    for _ in range(int(p.STALE_CALL_S + p.CALL_S)):
        deciding.tick()
        deciding.serve()
    assert deciding.batch == {}
    deciding.ask((call.number, deciding.perform(call)), agent="slow")
    deciding.settle()
    assert [deciding.batch[id].name for id in deciding.startable()] == [FIRST_NAME]


@pytest.mark.parametrize(("answer", "ids"), [(p.Submitted("7"), ["7"]), (p.Failed("no"), [])])
def test_a_new_primary_takes_the_answer_to_its_predecessors_submission(deciding, answer, ids):
    call = deciding.ask().call
    deciding.fail_over()
    deciding.request(NextCall((call.number, answer), is_on_node=True, submitted=call.submits))
    assert [job.id for job in deciding.state().jobs if job.name == FIRST_NAME] == ids


@pytest.mark.parametrize("went_through", [True, False])
def test_a_submission_that_timed_out_is_neither_lost_nor_doubled(deciding, went_through):
    call = deciding.ask().call
    if went_through:
        deciding.perform(call)
    assert deciding.ask((call.number, TIMED_OUT)).troubles == [f"policy cpu: {TIMED_OUT.message}"]
    deciding.settle()
    assert deciding.startable() == [1]


def test_an_agent_that_missed_its_answer_gets_the_same_call_again(deciding):
    first = deciding.ask().call
    assert deciding.ask().call == first
    done = first.number, deciding.perform(first)
    second = deciding.ask(done).call
    assert second.number != first.number
    assert deciding.ask(done).call == second
    assert len(deciding.state().jobs) == 2


def test_no_other_agent_gets_a_call_of_a_policy_that_has_one_out(deciding):
    assert deciding.ask(agent="one").call is not None
    assigned = deciding.ask(agent="other")
    assert (assigned.call, assigned.is_settled) == (None, False)


def test_an_answer_to_a_predecessors_call_is_not_taken_for_that_of_a_new_one(centre):
    centre.add(max_nodes=2)
    centre.queue(AMPLE)
    centre.tick(10)
    old = centre.ask(agent="slow").call
    centre.fail_over()
    centre.tick()
    new = centre.ask().call
    centre.ask((old.number, centre.perform(old)), agent="slow")
    assert [job.id for job in centre.state().jobs if job.name == new.action.name] == [None]


def test_a_command_is_not_told_that_all_is_settled_before_its_job_has_been_found(centre):
    centre.add()
    tasks = centre.queue(AMPLE, is_in_transit=True)
    centre.tick()
    since = centre.now
    for _ in range(5):
        assert not centre.serve(since=since, is_on_node=False).is_settled
        centre.tick()
    tasks.is_in_transit = False
    centre.tick()
    assert centre.serve(since=since, is_on_node=False).is_settled
    assert centre.startable() == [1]


# Listings.


def test_the_batch_system_is_asked_about_twice_a_minute_and_nothing_else_is_called(centre):
    centre.add_proven()
    centre.submit()
    centre.start(1)
    centre.calls.clear()
    centre.run(600)
    assert len(centre.calls) == len(centre.times_of(p.ListJobs)) >= 10
    assert min(gaps(centre.times_of(p.ListJobs))) >= 29.9


def test_more_policies_do_not_mean_more_listings(centre):
    for name in "xyz":
        centre.add(name)
    centre.submit()
    for id in centre.startable():
        centre.start(id)
    assert len(centre.running()) == 3
    centre.calls.clear()
    centre.run(600)
    assert len(centre.times_of(p.ListJobs)) <= 21


def test_a_burst_of_commands_does_not_mean_a_burst_of_listings(centre):
    centre.add()
    for _ in range(60):
        centre.submit(1)
        centre.tick()
    assert len(centre.times_of(p.ListJobs)) <= 6


def test_a_job_that_has_ended_is_replaced_only_after_a_listing(centre):
    centre.add_proven(max_nodes=4)
    centre.submit()
    for id in (1, 2, 3, 4):
        centre.start(id)
    centre.calls.clear()
    centre.end(1)
    centre.end(2)
    centre.run(30)
    kinds = [type(action) for _, action in centre.calls]
    assert p.ListJobs in kinds[: kinds.index(p.SubmitJob)]


def test_a_call_that_keeps_failing_is_tried_ever_less_often_but_never_given_up(centre):
    centre.add_proven(time_s=24 * HOUR)
    centre.submit()
    centre.start(1)
    centre.calls.clear()
    centre.refuses = refusing(p.ListJobs, TIMED_OUT)
    centre.run(2 * HOUR, step=30)
    assert gaps(centre.times_of(p.ListJobs)) == pytest.approx(
        [60, 120, 240, 480, 960, 1800, 1800], abs=31
    )
    assert centre.ask().troubles == [f"policy cpu: {TIMED_OUT.message}"]

    centre.refuses = lambda *_: None
    centre.run(1860, step=30)
    assert centre.ask().troubles == []


def test_nothing_is_replaced_while_the_batch_system_cannot_be_listed(centre):
    centre.add_proven(max_nodes=2)
    centre.submit()
    centre.start(1)
    centre.start(2)
    centre.calls.clear()
    centre.refuses = refusing(p.ListJobs, TIMED_OUT)
    centre.end(1)
    centre.run(600, step=30)
    assert centre.settle().troubles == [f"policy cpu: {TIMED_OUT.message}"]
    assert centre.times_of(p.SubmitJob) == []


# Refusals.


def test_a_refusal_on_a_login_node_pauses_the_policy_with_the_batch_systems_message(centre):
    centre.add(max_nodes=8)
    centre.refuses = refusing(p.SubmitJob, REJECTED)
    centre.submit()
    centre.submit()
    assert len(centre.calls) == 1
    state = centre.state()
    assert (state.is_paused, state.reason, state.jobs) == (True, REJECTED.message, ())

    centre.refuses = lambda *_: None
    centre.change("resume")
    assert centre.startable()


def test_a_policy_makes_do_with_the_jobs_that_the_centres_limit_allows(centre):
    centre.add_proven(max_nodes=8)
    too_many = p.Failed("QOSMaxSubmitJobPerUserLimit")
    centre.refuses = lambda action, _: (
        too_many if isinstance(action, p.SubmitJob) and len(centre.pending()) >= 2 else None
    )
    centre.submit()
    assert (centre.pending(), len(centre.calls)) == ([1, 2], 3)
    assert (centre.state().is_paused, centre.state().reason) == (False, too_many.message)


def test_where_nodes_may_not_submit_they_try_seldom_and_the_user_is_told(centre):
    centre.add_proven(max_nodes=3)
    centre.submit()
    centre.refuses = refusing(p.SubmitJob, REJECTED, on=[True])
    centre.calls.clear()
    for id in (1, 2, 3):
        centre.start(id)
    centre.run(1200, step=10)
    assert 2 <= len(centre.times_of(p.SubmitJob)) <= 5
    [trouble] = centre.ask().troubles
    assert "allocations cannot submit" in trouble
    assert REJECTED.message in trouble
    assert not centre.state().is_paused


def test_where_nodes_may_not_submit_a_command_queues_a_bounded_chain_in_advance(centre):
    centre.add_proven(max_nodes=3)
    centre.submit()
    centre.refuses = refusing(p.SubmitJob, REJECTED, on=[True])
    centre.start(1)
    centre.start(2)
    centre.settle()
    assert 10 <= len(centre.pending()) <= 20
    assert centre.startable() == [3]
    centre.finish_all()
    centre.run(70)
    assert centre.pending() + centre.running() == []


def test_removing_an_active_policy_is_refused_with_the_true_reason(centre):
    centre.add()
    [refusal] = centre.request(SetPolicy("cpu", "remove"))
    assert "pending jobs" not in refusal.reason
