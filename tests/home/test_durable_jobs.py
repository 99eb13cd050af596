"""A durable job is opened by one run of its script after another, and its tasks have children."""

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.home.counts import PACE_S
from matrix.model import requests as r
from matrix.model.job import CHILD_CHUNKS, CHUNK_TASKS, FIRST_CHILD_CHUNK
from matrix.model.peer_messages import Cancelled
from matrix.model.records import Cancels, ChunkState, Eligibility, ScriptRun, Summary
from matrix.model.requests import Attach, Close, MarkOutdated, PollSummary, Retry
from matrix.model.states import StateCode
from tests.home.harness import (
    ANYONE,
    DONE,
    QUEUED,
    Ask,
    Home,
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

FAILED = StateCode.FAILED
CHILD = FIRST_CHILD_CHUNK
PACE = 2 * PACE_S


def attach(number, eligibility=ANYONE):
    job = commit_job(open_in_epoch=1, has_parents=True, eligibility=eligibility).job
    return Attach(replace(job, run=ScriptRun(number, "sweep.py", "login", (7, 7))))


def summary(home):
    return replace(home.read(PollSummary(1)), version=0)


def releases(output):
    """By partition."""
    asks = (one for one in output if isinstance(one, Ask) and isinstance(one.request, r.Release))
    return {ask.partition: ask.request for ask in asks}


def test_of_two_runs_that_attach_at_once_one_is_refused(home):
    refusal = [Refusal("another program has just opened job 1")]
    assert home.committed(attach(2)) == refusal
    for number in 1, 2:
        home.given(attach(number))
        assert home.committed(attach(number)) == refusal


def test_a_later_run_opens_a_finished_job_and_fences_every_partition(home):
    home.given(attach(1), put_counts(2, size=2, succeeded=2), Close(1, 2, run=1))
    assert summary(home).is_finished
    fence = r.Release(1, revision=1, run=2)
    assert releases(home.committed(attach(2))) == dict.fromkeys(range(4), fence)
    assert summary(home) == Summary(2, succeeded=2, is_open=True, counted=2)


def test_the_fence_is_sent_again_by_a_new_home(home):
    home.given(attach(1), attach(2))
    sent = releases(home.fail_over() + home.commit())
    assert [one.run for one in sent.values()] == [2] * 4


def test_behind_the_fence_only_the_latest_run_and_tasks_append(home):
    home.given(r.Release(1, revision=1, run=2))
    assert home.committed(r.Append(1, 0, chunk(1), run=1)) == [
        Refusal("a later run of the script has taken over job 1")
    ]
    home.given(r.Append(1, 0, chunk(2), run=2), r.Append(1, CHILD, chunk(3)))
    assert (len(home.codes(0)), len(home.codes(CHILD))) == (2, 3)
    home.advance(PACE)


def test_a_lone_call_starts_only_once_no_later_run_can_take_its_number(home):
    assert home.request(r.Append(1, 0, chunk(1), run=1)) == []
    assert home.commit() == [grant(task(0), inputs=chunk(1)), DONE]
    home.advance(PACE)


def test_an_earlier_runs_watchdog_cannot_close_the_job(home):
    home.given(attach(1), attach(2), Close(1, 0, run=1))
    assert summary(home).is_open
    home.given(Close(1, 0, run=2))
    assert summary(home).is_finished


def test_the_next_epoch_closes_the_job_and_cancels_nothing(home):
    home.given(attach(1), put_counts(1, size=2))
    sent = releases(home.fail_over(epoch=2) + home.commit())
    assert [one.cancels for one in sent.values()] == [Cancels()] * 4
    assert summary(home) == Summary(2, counted=2)


@pytest.mark.parametrize("first", [ANYONE, QUEUED, Eligibility(owner="gone")])
def test_a_temporary_cluster_runs_the_earlier_job_that_its_script_opens(first):
    home = Home(is_temporary=True, paused_below=2)
    [(pilot, _)] = (pilots := home.peers.pilots).values()
    for run, is_admitted in (
        (attach(1, first), False),
        (attach(2, QUEUED), False),
        (attach(3), True),
    ):
        home.given(run)
        assert home.read(r.GetSpec(1, 0)).eligibility.admits(pilot, 1, pilots) == is_admitted


def test_a_cancel_does_not_cover_a_later_run_which_revives_nothing(home):
    home.given(attach(1), put_counts(2, size=1, cancelled=1), r.Cancel(1))
    release = releases(home.committed(attach(2)))[1]
    assert (release.generation, release.cancels.job) == (1, 0)
    assert not release.retry_scope.includes(0, 0)
    assert summary(home).behind == 1

    home.given(release, r.Append(1, 4, chunk(2), run=2))
    assert home.codes(4) == [StateCode.PROCESSING] * 2
    home.advance(PACE)


def test_a_retry_waits_for_the_close_and_then_for_every_counted_chunk(home):
    home.given(
        attach(1), put_counts(2, size=1, failed=1), put_counts(2, chunk=CHILD, size=1, succeeded=1)
    )
    assert home.committed(Retry(1)) == [
        Refusal("sweep.py on login still has job 1 open. Retry it when that has ended.")
    ]
    home.given(Close(1, 2, run=1), Retry(1))
    behind = [summary(home).behind]
    for number, version, generation in (0, 3, 1), (1, 1, 0), (CHILD, 3, 1), (1, 2, 1):
        home.given(put_counts(version, chunk=number, size=1, succeeded=1, generation=generation))
        behind.append(summary(home).behind)
    assert behind == [2, 1, 2, 1, 0]
    assert summary(home) == Summary(3, succeeded=3, counted=2, children=1)


def test_an_outdated_task_is_withdrawn_once_it_has_ended_without_success(home):
    home.given(r.Append(1, 0, chunk(3)), record(result(0), result(1, FAILED)))
    home.given(MarkOutdated(1, 0, [0, 1, 2, 3], []))
    assert home.advance(PACE) == [counts(3, size=3, batches=1, succeeded=1, withdrawn=1)]
    home.given(record(result(2, FAILED)))
    assert home.advance(PACE) == [counts(4, size=3, batches=2, succeeded=1, withdrawn=2)]
    home.given(MarkOutdated(1, 0, [], [2]))
    assert home.advance(PACE) == [counts(5, size=3, batches=2, succeeded=1, failed=1, withdrawn=1)]

    retried = home.committed(r.Release(1, revision=1, generation=1))
    assert retried == [grant(task(2, generation=1, attempts=1)), DONE]
    home.advance(PACE)


def test_the_total_has_children_and_lacks_withdrawn_tasks_in_any_order_of_counts(home):
    home.given(attach(1), put_counts(2, size=3, succeeded=1, withdrawn=2), Close(1, 4, run=1))
    assert summary(home).total == 2
    home.given(put_counts(1, chunk=CHILD, size=5, succeeded=5))
    assert (summary(home).total, summary(home).is_finished) == (7, False)
    home.given(put_counts(1, chunk=1, size=1, succeeded=1))
    home.given(put_counts(3, size=3, succeeded=1, failed=1, withdrawn=1))
    assert summary(home) == Summary(8, succeeded=7, failed=1, counted=4, children=5, withdrawn=1)


def reserve(parent, family=b"call", *, adopts=True):
    return r.ReserveChunks(1, parent, family, adopts)


def state_of(number, *codes):
    stored = msgpack.encode(ChunkState(bytearray(codes))) if codes else None
    return r.Get(keys.state(1, number)), stored


def test_a_call_that_runs_again_is_told_the_chunks_of_its_earlier_attempts(home):
    home.given(attach(1))
    blocks = [CHILD + CHILD_CHUNKS * number for number in range(4)]
    assert home.read(reserve(0)) == r.Reserved(blocks[0], [])
    assert home.read(reserve(0, adopts=False)) == r.Reserved(blocks[1], [])
    assert home.read(reserve(1, b"other")) == r.Reserved(blocks[2], [])
    assert home.read(reserve(2)) == r.Reserved(blocks[3], blocks[:2])


def test_the_unfinished_children_of_a_failed_task_are_cancelled(home):
    home.given(attach(1), reserve(0), reserve(1, b"other"), put_counts(2, size=2, failed=1))
    asked = home.answer(*state_of(0, FAILED, StateCode.PROCESSING))
    assert [one.request for one in asked] == [state_of(CHILD + n)[0] for n in range(CHILD_CHUNKS)]
    home.answer(*state_of(CHILD, StateCode.SUCCEEDED, StateCode.PROCESSING))
    for number in range(1, CHILD_CHUNKS):
        home.answer(*state_of(CHILD + number))
    cancels = Cancels(tasks={CHILD * CHUNK_TASKS + 1: 0})
    assert home.commit()[-3:] == to_all(Cancelled(1, cancels))


def test_children_that_another_task_has_adopted_outlive_their_first_parent(home):
    home.given(attach(1), reserve(0), reserve(1), put_counts(2, size=2, cancelled=1))
    assert home.answer(*state_of(0, StateCode.CANCELLED, StateCode.PROCESSING)) == []
