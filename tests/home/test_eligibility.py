"""A job's home keeps which pilots may run the job, and tells surveys of its unfinished jobs."""

import pytest

from matrix.model.peer_messages import Widened
from matrix.model.records import Assignment, Eligibility, Summary
from matrix.model.requests import Close, GetSpec, PollSummary, Release, Retry, Widen
from matrix.model.settings import Pilot
from tests.home.harness import (
    DONE,
    QUEUED,
    Ask,
    Home,
    Refusal,
    active,
    commit_job,
    member,
    put_counts,
    to_all,
)

OWNED = Eligibility(owner="x")
HELP = Widen(1, Eligibility(helpers=("y",)))
SHARED = Eligibility(owner="x", helpers=("y",))


def eligibility(home):
    return home.read(GetSpec(1, 0)).eligibility


def test_a_node_learns_who_may_run_a_job_with_its_spec(home):
    home.given(commit_job(3, eligibility=OWNED))
    assert eligibility(home) == OWNED


def test_every_node_hears_of_a_widening_once_it_is_committed(home):
    home.given(commit_job(3, eligibility=OWNED))
    assert home.committed(HELP) == [*to_all(Widened(1, SHARED)), DONE]
    assert eligibility(home) == SHARED


def test_widening_takes_nothing_away_and_may_be_repeated(home):
    home.given(commit_job(3, eligibility=OWNED), HELP, Widen(1, QUEUED), HELP)
    home.given(Widen(1, Eligibility(owner="z", helpers=("w",))))
    assert eligibility(home) == Eligibility(True, "x", ("w", "y"))


def test_a_widening_is_repeated_in_each_view_until_the_job_has_finished(home):
    home.given(commit_job(3, eligibility=OWNED))
    assert home.new_view() + home.commit() == []
    home.given(HELP)
    assert home.new_view() + home.commit() == to_all(Widened(1, SHARED))
    assert home.fail_over() + home.commit() == [Ask(1, Release(1)), *to_all(Widened(1, SHARED))]

    home.given(put_counts(2, size=3, succeeded=3))
    assert home.new_view() + home.commit() == []


def test_a_widening_that_was_lost_with_its_primary_reached_no_node(home):
    home.given(commit_job(3, eligibility=OWNED))
    assert home.request(HELP) == []
    assert home.fail_over() + home.commit() == [Ask(1, Release(1))]
    assert eligibility(home) == OWNED


def test_a_job_that_does_not_exist_cannot_be_widened(home):
    assert home.committed(HELP) == [Refusal("there is no job 1")]


@pytest.mark.parametrize(
    ("allowed", "nodes"), [(OWNED, "b"), (SHARED, "bc"), (QUEUED, "a")], ids=str
)
def test_a_distribution_is_planned_over_the_nodes_that_may_run_the_job(allowed, nodes):
    x, y = (Pilot(name=name, is_temporary=True) for name in "xy")
    home = Home([member("a"), member("b", x), member("c", y)])
    assignment = Assignment("cyclic", 9, dict.fromkeys(nodes, 2))
    assert home.committed(commit_job(9, distribution="cyclic", eligibility=allowed)) == [
        Ask(1, Release(1, assignment=assignment)),
        DONE,
    ]


def test_a_job_is_active_from_its_commit_until_it_has_finished(home):
    assert home.active_jobs() == []
    home.given(commit_job(3, eligibility=QUEUED), put_counts(2, size=3, succeeded=2))
    assert home.active_jobs() == [active(1, QUEUED)]
    home.given(put_counts(3, size=3, succeeded=2, failed=1))
    assert home.active_jobs() == []


def test_a_job_that_is_retried_is_active_before_its_chunks_have_heard(home):
    home.given(commit_job(3), put_counts(2, size=3, failed=3), Retry(1))
    assert [job.job for job in home.active_jobs()] == [1]


def test_a_job_may_grow_while_some_of_its_tasks_wait_for_their_parents(home):
    home.given(commit_job(3, has_parents=True), put_counts(2, size=3, waiting=2))
    assert home.active_jobs() == [active(may_grow=True)]
    home.given(put_counts(3, size=3, succeeded=1, waiting=2))
    assert home.active_jobs() == [active(has_ready=False, may_grow=True)]
    home.given(put_counts(4, size=3, succeeded=1))
    assert home.active_jobs() == [active()]


def test_a_job_has_no_ready_task_until_the_job_that_it_comes_after_has_ended(home):
    home.given(commit_job(3, after=(2,)))
    assert home.active_jobs() == [active(has_ready=False, may_grow=True)]
    home.answer(PollSummary(2), Summary(1, succeeded=1))
    home.commit()
    assert home.active_jobs() == [active()]


def test_an_open_job_with_no_task_is_active_until_it_is_closed(home):
    home.given(commit_job(open_in_epoch=1))
    assert home.active_jobs() == [active(has_ready=False, may_grow=True)]
    home.given(Close(1, 0))
    assert home.active_jobs() == []


def test_a_node_names_no_jobs_while_one_of_its_partitions_is_not_open(home):
    home.given(commit_job(3))
    home.give_up(2)
    assert home.active_jobs() is None
