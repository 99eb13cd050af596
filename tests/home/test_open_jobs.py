"""An Executor's client appends chunks to an open job, and long-polls their homes for results."""

from msgspec import msgpack

from matrix.home.counts import PACE_S
from matrix.model.job import CHUNK_TASKS
from matrix.model.peer_messages import Cancelled
from matrix.model.records import Cancels, Summary, TaskRange
from matrix.model.requests import (
    Append,
    Cancel,
    Close,
    GetResults,
    NewResults,
    PeekResult,
    PollResults,
    PollSummary,
    Release,
    Retry,
)
from matrix.model.states import StateCode
from tests.home.harness import (
    DONE,
    Answer,
    Ask,
    Refusal,
    chunk,
    commit_job,
    counts,
    grant,
    put_counts,
    record,
    result,
    task,
    to_all,
)

OPEN = commit_job(open_in_epoch=1)
PAIR = Append(1, 0, chunk(2))
ALONE = Append(1, 0, chunk(1))
SPECULATIVE_START = grant(task(0), inputs=chunk(1))
PACE = 2 * PACE_S
"""Long enough for an open job's counts to be sent."""


def test_an_open_job_grows_with_its_counts_and_finishes_only_when_closed(home):
    assert home.committed(OPEN) == [DONE]
    assert home.committed(put_counts(2, size=2, succeeded=2)) == [DONE]
    assert home.read(PollSummary(1)) == Summary(2, 1, succeeded=2, is_open=True, counted=2)

    assert home.committed(Close(1, total=3)) == [DONE]
    assert not home.read(PollSummary(1)).is_finished
    assert home.committed(put_counts(2, chunk=1, size=1, succeeded=1)) == [DONE]
    assert home.read(PollSummary(1)).is_finished


def test_an_open_job_cannot_be_retried(home):
    home.given(OPEN)
    assert home.committed(Retry(1)) == [
        Refusal("job 1 belongs to a Python program, which alone can repeat it")
    ]


def test_the_next_epoch_cancels_and_closes_an_open_job(home):
    home.given(OPEN, put_counts(1, size=2))
    assert home.fail_over() + home.commit() == []
    assert home.fail_over(epoch=2) == []
    # Once for the cancel itself, and once as in every new view.
    assert home.commit() == to_all(Cancelled(1, Cancels(job=0))) * 2
    assert not home.read(PollSummary(1)).is_open


def test_a_cancel_of_waiting_tasks_goes_to_every_partition(home):
    home.given(commit_job(open_in_epoch=1, has_parents=True))
    cancels = Cancels(job=0)
    releases = [Ask(at, Release(1, revision=1, cancels=cancels)) for at in (1, 2, 3, 0)]
    assert home.committed(Cancel(1)) == [*releases, *to_all(Cancelled(1, cancels)), DONE]


def test_an_appended_chunk_is_granted_once_after_the_commit_with_its_inputs(home):
    assert home.committed(PAIR) == [grant(TaskRange(0, 0, 2), inputs=chunk(2)), DONE]
    assert home.committed(PAIR) == [DONE]
    assert home.advance(PACE) == [counts(1, size=2)]


def test_a_long_poll_brings_the_results_that_the_client_lacks(home):
    home.given(PAIR, record(result(1)))
    assert home.committed(PollResults(1, 0, version=2, first_batch=1)) == []
    assert home.committed(record(result(0))) == [
        DONE,
        Answer(NewResults(3, [msgpack.encode([result(0)])], bytes([StateCode.SUCCEEDED] * 2))),
    ]
    assert home.advance(PACE) == [counts(3, size=2, batches=2, succeeded=2)]


def test_a_long_poll_that_is_resent_is_answered_with_nothing(home):
    poll = PollResults(1, 0, version=0, first_batch=0)
    assert home.committed(poll, resent=True) == [Answer(NewResults(0, [], None))]
    assert home.committed(PeekResult(1, 0)) == []
    assert home.request(PeekResult(1, 0), resent=True) == [Answer(None)]


def test_a_worker_fetches_single_results(home):
    home.given(Append(1, 0, chunk(3)), record(result(2)), record(result(0)))
    assert home.read(GetResults(1, 0, [0, 1, 2, 3])) == [result(0), None, result(2), None]
    assert home.advance(PACE) == [counts(3, size=3, batches=2, succeeded=2)]


def test_a_task_that_comes_alone_starts_and_shows_its_result_before_any_commit(home):
    assert home.request(ALONE) == [SPECULATIVE_START]
    assert home.request(record(result(0))) == []
    assert home.request(PeekResult(1, 0)) == [Answer(msgpack.encode([result(0)]))]
    assert home.commit() == [DONE, DONE]
    assert home.advance(PACE) == [counts(2, size=1, batches=1, succeeded=1)]


def test_there_is_no_speculative_start_during_reconciliation(home):
    assert home.new_view() == []
    assert home.committed(ALONE) == [DONE]
    assert home.reconcile() == []
    assert home.commit() == [grant(task(0))]
    assert home.advance(PACE) == [counts(1, size=1)]


# In the next three, the partition moves between the speculative start and its commit. The client
# resends its Append to a home that has never seen the chunk.


def test_a_new_home_does_not_grant_a_speculative_start_that_a_node_holds(home):
    assert home.request(ALONE) == [SPECULATIVE_START]
    assert home.fail_over() + home.reconcile(b=[task(0)]) == []
    assert home.committed(ALONE) == [DONE]
    assert home.advance(PACE) == [counts(1, size=1)]


def test_a_new_home_keeps_the_early_result_of_a_speculative_start(home):
    assert home.request(ALONE) == [SPECULATIVE_START]
    assert home.fail_over() == []
    assert home.committed(record(result(0))) == [DONE]
    assert home.new_view() + home.reconcile() == []  # Its holder has no more to report.
    assert home.committed(ALONE) == [DONE]
    assert home.read(GetResults(1, 0, [0])) == [result(0)]
    assert home.advance(PACE) == [counts(2, size=1, batches=1, succeeded=1)]


def test_a_new_home_starts_the_task_again_if_it_was_lost_with_the_old_one(home):
    assert home.request(ALONE) == [SPECULATIVE_START]
    assert home.fail_over() + home.reconcile() == []
    assert home.request(ALONE) == [SPECULATIVE_START]
    assert home.commit() == [DONE]
    assert home.advance(PACE) == [counts(1, size=1)]


def test_a_cancel_drops_the_earlier_ones_of_chunks_that_have_ended(home):
    home.given(OPEN, Cancel(1, 0), Cancel(1, CHUNK_TASKS))
    home.given(put_counts(2, size=1, cancelled=1), put_counts(2, chunk=1, size=2, succeeded=1))
    left = Cancels(tasks={CHUNK_TASKS: 0, 2 * CHUNK_TASKS: 0})
    assert home.committed(Cancel(1, 2 * CHUNK_TASKS)) == [*to_all(Cancelled(1, left)), DONE]
