"""A job's home releases its chunks, sums their counts, and handles cancel, retry and --after."""

import pytest
from msgspec.structs import replace

from matrix.home import keys
from matrix.model.peer_messages import Cancelled, Retried
from matrix.model.records import Assignment, Cancels, Summary
from matrix.model.requests import (
    Cancel,
    Erase,
    Forget,
    GetSpec,
    PollSummary,
    PutChunks,
    PutSpecs,
    Release,
    Retry,
    Scan,
    SetSettled,
    SpecAndCancels,
)
from tests.home.harness import (
    DONE,
    Answer,
    Ask,
    Refusal,
    chunk,
    commit_job,
    put_counts,
    spec,
    to_all,
)

SUMMARY = PollSummary(1)


def test_a_commit_makes_the_job_exist_and_releases_the_homes_of_its_chunks(home):
    assert home.read(SUMMARY) is None
    assert home.request(commit_job(3, 2)) == []
    assert home.commit() == [Ask(1, Release(1)), Ask(2, Release(1)), DONE]
    assert home.read(SUMMARY) == Summary(5)


def test_a_partition_gets_one_release_however_many_chunks_it_has(home):
    releases = [Ask(partition, Release(1)) for partition in (1, 2, 3, 0)]
    assert home.committed(commit_job(*[1] * 9)) == [*releases, DONE]


def test_a_distribution_is_planned_from_the_nodes_at_the_commit(home):
    assignment = Assignment("cyclic", 9, {"a": 2, "b": 2, "c": 2})
    assert home.committed(commit_job(9, distribution="cyclic")) == [
        Ask(1, Release(1, assignment=assignment)),
        DONE,
    ]


def test_a_job_whose_commit_was_lost_with_its_primary_does_not_exist(home):
    assert home.request(commit_job(3)) == []
    assert home.fail_over() + home.commit() == []
    assert home.read(SUMMARY) is None


def test_a_new_primary_releases_a_job_again_until_it_has_finished(home):
    home.given(commit_job(3))
    assert home.fail_over() == []
    assert home.commit() == [Ask(1, Release(1))]

    home.given(put_counts(2, size=3, succeeded=3))
    assert home.fail_over() + home.commit() == []


def test_the_catalogue_hears_when_a_job_has_succeeded_and_when_it_has_lost_a_success(home):
    home.given(commit_job(3))
    assert home.committed(put_counts(2, size=3, succeeded=2)) == [DONE]
    assert home.request(put_counts(3, size=3, succeeded=3)) == []
    assert home.commit() == [Ask(0, SetSettled(1)), DONE]
    assert home.committed(put_counts(4, size=3, failed=3)) == [Ask(0, SetSettled(1, False)), DONE]


def test_the_summary_is_the_sum_of_each_chunks_latest_counts(home):
    home.given(commit_job(3, 2))
    assert home.committed(put_counts(3, size=3, succeeded=2)) == [DONE]
    assert home.committed(put_counts(2, size=3, succeeded=1)) == [DONE]  # It was overtaken.
    assert home.committed(put_counts(2, chunk=1, size=2, failed=2)) == [DONE]
    assert home.read(SUMMARY) == Summary(5, version=2, succeeded=2, failed=2, counted=5)

    assert home.committed(put_counts(4, size=3, succeeded=3)) == [DONE]
    assert home.read(SUMMARY).is_finished


def test_a_long_poll_is_answered_when_the_summary_changes(home):
    home.given(commit_job(3))
    assert home.committed(PollSummary(1, version=0)) == []
    assert home.committed(put_counts(2, size=3, succeeded=1)) == [
        DONE,
        Answer(Summary(3, version=1, succeeded=1, counted=3)),
    ]


def test_a_long_poll_that_is_resent_is_answered_without_a_change(home):
    home.given(commit_job(3))
    assert home.committed(PollSummary(1, version=0), resent=True) == [Answer(Summary(3))]


@pytest.mark.parametrize(
    ("cancel", "cancels"),
    [
        (Cancel(1), Cancels(job=0)),
        (Cancel(1, position=2), Cancels(tasks={2: 0})),
        (Cancel(1, only_queued=True), Cancels(queued=0)),
    ],
    ids=["job", "task", "queued"],
)
def test_a_cancel_goes_to_every_node_and_ends_no_task_itself(home, cancel, cancels):
    home.given(commit_job(3))
    assert home.committed(cancel) == [*to_all(Cancelled(1, cancels)), DONE]
    assert home.read(SUMMARY) == Summary(3)


def test_a_cancel_is_repeated_in_each_view_until_the_job_has_finished(home):
    home.given(commit_job(3), Cancel(1))
    assert home.new_view() == []
    assert home.commit() == to_all(Cancelled(1, Cancels(job=0)))

    home.given(put_counts(2, size=3, cancelled=3))
    assert home.new_view() + home.commit() == []


def test_a_cancel_also_goes_to_the_homes_of_tasks_that_may_be_waiting(home):
    home.given(commit_job(3, has_parents=True))
    assert home.committed(Cancel(1)) == [
        Ask(1, Release(1, revision=1, cancels=Cancels(job=0))),
        *to_all(Cancelled(1, Cancels(job=0))),
        DONE,
    ]


def test_a_node_that_fetches_a_spec_learns_of_earlier_cancels(home):
    home.given(PutSpecs(1, {1: spec(retries=2)}), commit_job(3), Cancel(1))
    assert home.read(GetSpec(1, 0)) == SpecAndCancels(spec(), Cancels(job=0))
    assert home.read(GetSpec(1, 1)) == SpecAndCancels(spec(retries=2), Cancels(job=0))
    assert home.read(GetSpec(1, 2)) is None


def test_a_retried_job_is_unfinished_until_its_chunks_have_sent_the_new_generations_counts(home):
    home.given(commit_job(3), put_counts(2, size=3, succeeded=3))
    assert home.committed(Retry(1)) == [Ask(1, Release(1, revision=1, generation=1)), DONE]
    assert not home.read(SUMMARY).is_finished

    assert home.committed(put_counts(3, size=3, generation=1, succeeded=3)) == [DONE]
    assert home.read(SUMMARY).is_finished


def test_a_job_that_a_resumed_one_has_taken_over_cannot_be_retried(home):
    home.given(commit_job(3), Cancel(1, supersede=True))
    assert home.committed(Retry(1)) == [
        Refusal("a resumed job has taken over the tasks of job 1: retry that one")
    ]


def test_max_fails_cancels_the_queued_tasks_once(home):
    home.given(commit_job(9, max_fails=2))
    assert home.committed(put_counts(2, size=9, failed=1)) == [DONE]
    assert home.committed(put_counts(3, size=9, failed=2)) == [
        *to_all(Cancelled(1, Cancels(queued=0))),
        DONE,
    ]
    assert home.committed(put_counts(4, size=9, failed=3)) == [DONE]


def test_after_a_retry_max_fails_counts_only_new_failures(home):
    home.given(commit_job(2, 2, max_fails=2), put_counts(2, size=2, failed=2))
    release = Release(1, revision=1, generation=1, cancels=Cancels(queued=0))
    assert home.committed(Retry(1)) == [*to_all(Retried(1)), Ask(1, release), Ask(2, release), DONE]

    # The summary still has chunk 0's two old failures.
    assert home.committed(put_counts(2, chunk=1, size=2, generation=1)) == [DONE]
    assert home.committed(put_counts(3, size=2, generation=1)) == [DONE]
    assert home.committed(put_counts(4, size=2, generation=1, failed=2)) == [
        *to_all(Cancelled(1, Cancels(queued=1))),
        DONE,
    ]


def test_after_waits_for_each_earlier_job_in_turn(home):
    assert home.request(commit_job(3, after=(6, 7))) == [Ask(2, PollSummary(6))]
    assert home.commit() == [Ask(1, Release(1, after_state="closed")), DONE]

    assert home.answer(PollSummary(6), Summary(2, version=4)) == [Ask(2, PollSummary(6, 4))]
    assert home.answer(PollSummary(6, 4), Summary(2, succeeded=2)) == [Ask(3, PollSummary(7))]
    assert home.answer(PollSummary(7), Summary(1, succeeded=1)) == []
    assert home.commit() == [Ask(1, Release(1, revision=1, after_state="open"))]


@pytest.mark.parametrize("earlier", [Summary(1, failed=1), None], ids=["failed", "forgotten"])
@pytest.mark.parametrize(("option", "state"), [("after", "failed"), ("after_any", "open")])
def test_only_after_any_accepts_an_earlier_job_that_did_not_succeed(home, earlier, option, state):
    home.given(commit_job(3, **{option: (6,)}))
    assert home.answer(PollSummary(6), earlier) == []
    assert home.commit() == [Ask(1, Release(1, revision=1, after_state=state))]


def test_a_new_primary_takes_up_the_wait_for_an_earlier_job(home):
    home.given(commit_job(3, after=(6,)))
    assert home.fail_over() == [Ask(2, PollSummary(6))]
    assert home.commit() == [Ask(1, Release(1, after_state="closed"))]


def test_a_job_is_forgotten_only_when_finished_and_erased_only_when_forgotten(home):
    home.given(PutChunks(1, {0: chunk(3)}), commit_job(3))
    assert home.committed(Forget(1)) == [Refusal("job 1 is not finished: cancel it first")]
    home.given(put_counts(2, size=3, succeeded=3))
    assert home.committed(Erase(1)) == [Refusal("job 1 has not been forgotten")]

    assert home.committed(Forget(1)) == [DONE]
    assert home.read(SUMMARY) is None
    assert home.committed(Erase(1)) == [DONE]
    assert home.committed(put_counts(3, size=3, succeeded=3)) == [DONE]  # A late one.
    [answer] = home.committed(Scan(b""), partition=1)
    assert answer.value.items == []


def test_a_jobs_only_chunk_is_committed_with_it_or_not_at_all(home):
    def stored():
        [answer] = home.committed(Scan(keys.job_prefix(1)), partition=1)
        return {key for key, _ in answer.value.items}

    whole = replace(commit_job(3), only_chunk=chunk(3))
    assert home.request(whole) == []
    assert home.fail_over() == []
    assert stored() == set()
    assert home.committed(whole) == [Ask(1, Release(1)), DONE]
    assert {keys.record(1), keys.inputs(1, 0), keys.state(1, 0)} <= stored()


def test_counts_from_before_a_retry_do_not_drop_a_later_cancel(home):
    home.given(commit_job(2), put_counts(2, size=2, failed=2), Retry(1), Cancel(1, 0))
    both = Cancels(tasks={0: 1, 1: 1})
    assert home.committed(Cancel(1, 1)) == [*to_all(Cancelled(1, both)), DONE]
