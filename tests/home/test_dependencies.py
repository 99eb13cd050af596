"""A waiting task has no holder: its home makes it ready, skips it or cancels it."""

import pytest

from matrix.model.job import Parent
from matrix.model.peer_messages import ChunkCodes, WatchChunk
from matrix.model.records import Cancels, TaskRange
from matrix.model.requests import CancelWaiting, PutChunks, Release
from matrix.model.states import StateCode
from tests.home.harness import DONE, Answer, To, chunk, counts, grant, record, result, task

PROCESSING, SUCCEEDED, FAILED = StateCode.PROCESSING, StateCode.SUCCEEDED, StateCode.FAILED
WATCH = To("a", WatchChunk(1, 1))
UNWATCH = To("a", WatchChunk(1, 1, is_wanted=False))


def child_of(*parents):
    """Chunk 0 has one task, with these parents."""
    return PutChunks(1, {0: chunk(1, parents={0: list(parents)})})


def codes(*states, generation=0):
    """The states of the parents, which are in chunk 1."""
    return ChunkCodes(1, 1, generation, bytes(states))


def test_a_task_is_granted_when_all_its_parents_have_succeeded(home):
    home.given(PutChunks(1, {0: chunk(2, parents={1: [Parent(1, 0), Parent(1, 1)]})}))
    assert home.request(Release(1)) == [WATCH]
    assert home.commit() == [counts(1, size=2, waiting=1), grant(task(0)), DONE]

    assert home.message("a", codes(SUCCEEDED, PROCESSING)) + home.commit() == []
    assert home.message("a", codes(SUCCEEDED, PROCESSING)) + home.commit() == []  # It counts once.
    assert home.message("a", codes(SUCCEEDED, SUCCEEDED)) == [UNWATCH]
    assert home.commit() == [counts(2, size=2), grant(task(1))]


def test_a_task_is_skipped_when_one_parent_has_failed(home):
    home.given(child_of(Parent(1, 0), Parent(1, 1)), Release(1))
    assert home.message("a", codes(PROCESSING, FAILED)) == []
    assert home.commit() == [counts(2, size=1, skipped=1)]
    assert home.message("a", codes(SUCCEEDED, FAILED)) == [UNWATCH]


@pytest.mark.parametrize(
    ("parent", "output"),
    [
        (FAILED, [counts(2, size=1), grant(task(0))]),
        (StateCode.CANCELLED, [counts(2, size=1, skipped=1)]),
    ],
    ids=["failed", "cancelled"],
)
def test_a_parent_that_may_fail_must_still_have_run(home, parent, output):
    home.given(child_of(Parent(1, 0, may_fail=True)), Release(1))
    assert home.message("a", codes(parent)) == [UNWATCH]
    assert home.commit() == output


def test_a_missing_chunk_of_the_same_job_is_waited_for(home):
    home.given(child_of(Parent(1, 0)), Release(1))
    assert home.message("a", ChunkCodes(1, 1, 0, None)) == []


def test_a_missing_chunk_of_another_job_skips_the_task(home):
    home.given(child_of(Parent(0, 0, job=9)), Release(1))
    assert home.message("a", ChunkCodes(9, 0, 0, None)) == [To("a", WatchChunk(9, 0, False))]
    assert home.commit() == [counts(2, size=1, skipped=1)]


def test_a_retried_task_waits_for_its_parents_chunk_to_be_retried_too(home):
    home.given(child_of(Parent(1, 0)), Release(1))
    assert home.message("a", codes(FAILED)) + home.commit() == [
        UNWATCH,
        counts(2, size=1, skipped=1),
    ]
    assert home.request(Release(1, revision=1, generation=1)) == [WATCH]
    assert home.commit() == [counts(3, size=1, generation=1, waiting=1), DONE]

    assert home.message("a", codes(FAILED)) + home.commit() == []
    assert home.message("a", codes(SUCCEEDED, generation=1)) == [UNWATCH]
    assert home.commit() == [counts(4, size=1, generation=1), grant(task(0, generation=1))]


def test_the_watch_is_renewed_in_each_view_and_a_waiting_task_is_not_recovered(home):
    home.given(child_of(Parent(1, 0)), Release(1))
    assert home.new_view() == [WATCH]
    assert home.reconcile() + home.commit() == []
    assert home.fail_over() == [WATCH]
    assert home.reconcile() + home.commit() == [counts(1, size=1, waiting=1)]


def test_a_cancel_in_a_release_ends_a_waiting_task_for_good(home):
    home.given(child_of(Parent(1, 0)), Release(1))
    cancel = Release(1, revision=1, cancels=Cancels(job=0))
    assert home.committed(cancel) == [counts(2, size=1, cancelled=1), DONE]
    assert home.message("a", codes(SUCCEEDED)) == [UNWATCH]


def test_a_client_cancels_a_task_at_its_home_only_while_it_waits(home):
    home.given(PutChunks(1, {0: chunk(2, parents={1: [Parent(1, 0)]})}), Release(1))
    assert home.committed(CancelWaiting(1, 0, 0)) == [Answer(PROCESSING)]
    assert home.committed(CancelWaiting(1, 0, 2)) == [Answer(None)]
    assert home.committed(CancelWaiting(1, 0, 1)) == [
        counts(2, size=2, cancelled=1),
        Answer(StateCode.CANCELLED),
    ]


def test_the_parents_home_sends_committed_codes_until_the_watch_ends(home):
    home.given(PutChunks(1, {0: chunk(2)}), Release(1))
    assert home.message("b", WatchChunk(1, 0)) == []
    assert home.commit() == [To("b", ChunkCodes(1, 0, 0, bytes([PROCESSING, PROCESSING])))]
    assert home.committed(record(result(0))) == [
        To("b", ChunkCodes(1, 0, 0, bytes([SUCCEEDED, PROCESSING]))),
        counts(2, size=2, batches=1, succeeded=1),
        DONE,
    ]

    assert home.message("b", WatchChunk(1, 0, is_wanted=False)) == []
    assert home.committed(record(result(1))) == [counts(3, size=2, batches=2, succeeded=2), DONE]


def test_the_parents_home_says_if_it_has_no_such_chunk(home):
    assert home.message("b", WatchChunk(1, 0)) == []
    assert home.commit() == [To("b", ChunkCodes(1, 0, 0, None))]


@pytest.mark.parametrize(
    ("state", "output"),
    [
        ("open", [counts(2, size=3), grant(TaskRange(0, 0, 3))]),
        ("failed", [counts(2, size=3, skipped=3)]),
    ],
)
def test_tasks_wait_until_a_release_says_how_after_has_ended(home, state, output):
    home.given(PutChunks(1, {0: chunk(3)}))
    assert home.committed(Release(1, after_state="closed")) == [counts(1, size=3, waiting=3), DONE]
    assert home.committed(Release(1, revision=1, after_state=state)) == [*output, DONE]
