"""A job's home announces what `update` and `hold` change, and retries some tasks."""

from msgspec import msgpack

from matrix.home import keys
from matrix.model.job import CHUNK_TASKS, MAX_SPECS, Limits
from matrix.model.overrides import Change, Overrides, RetryScope, Variant, bitmaps_of
from matrix.model.peer_messages import Overridden, OverridesSeen, PermitGrant, PermitRequest
from matrix.model.records import Result
from matrix.model.requests import (
    GetSpec,
    Override,
    PollOverrides,
    PutChunks,
    RecordResults,
    Release,
    Retry,
    Scan,
)
from matrix.model.states import StateCode
from tests.home.harness import (
    NODES,
    Answer,
    Ask,
    Refusal,
    To,
    active,
    chunk,
    commit_job,
    grant,
    put_counts,
    record,
    result,
    task,
    to_all,
)

DONE = Answer(None)
HOLD = Override(1, Change(is_held=True))
HELD = Overridden(1, Overrides(version=1, is_held=True))
VARIANT = MAX_SPECS - 1


def confirm(home, nodes, version=1):
    return [out for node in nodes for out in home.message(node, OverridesSeen(1, version))]


def test_a_change_is_announced_once_it_is_committed_and_confirmed_by_every_node(home):
    home.given(commit_job(3))
    assert home.request(HOLD) == []
    assert home.commit() == [*to_all(HELD), DONE]
    confirm(home, NODES[1:])
    assert home.committed(PollOverrides(1), resent=True) == [Answer(False)]
    confirm(home, NODES[:1])
    assert home.committed(PollOverrides(1)) == [Answer(True)]


def test_the_confirmation_of_an_earlier_change_does_not_count(home):
    home.given(commit_job(3), HOLD, Override(1, Change(priority=2)))
    confirm(home, NODES, version=1)
    assert home.committed(PollOverrides(1), resent=True) == [Answer(False)]
    assert home.read(GetSpec(1, 0)).overrides == Overrides(version=2, is_held=True, priority=2)


def test_a_new_view_announces_again(home):
    home.given(commit_job(3), HOLD)
    confirm(home, NODES)
    assert home.new_view() + home.commit() == to_all(HELD)


def test_a_held_job_needs_no_allocation(home):
    home.given(commit_job(3), HOLD)
    assert home.active_jobs() == [active(has_ready=False)]


def test_under_a_new_limit_nothing_is_lent_until_every_node_has_declared_its_slots(home):
    home.given(commit_job(9), Override(1, Change(max_running=3)))
    assert home.message("c", PermitRequest(1, 3, wanted=3, usable=3, change=0)) == []
    assert confirm(home, "ac") == []
    assert home.message("b", PermitRequest(1, 3, wanted=2, usable=2, change=2)) == []
    assert confirm(home, "b") == [To("c", PermitGrant(1, 3, 1))]


def test_each_chunk_is_sent_its_own_part_of_a_retry(home):
    home.given(commit_job(2, 2))
    released = home.committed(Retry(1, bitmaps_of([CHUNK_TASKS + 1])))
    assert released == [
        Ask(1, Release(1, 1, 1, retry_scope=RetryScope({}))),
        Ask(2, Release(1, 1, 1, retry_scope=RetryScope(bitmaps_of([CHUNK_TASKS + 1])))),
        DONE,
    ]


def test_only_the_chosen_tasks_run_again_and_with_their_variant(home):
    failures = record(*(result(offset, StateCode.FAILED) for offset in range(3)))
    home.given(PutChunks(1, {0: chunk(3)}), Release(1), failures)
    scope = RetryScope(bitmaps_of([1]), {0: VARIANT})
    granted = home.committed(Release(1, 1, 1, retry_scope=scope))
    assert grant(task(1, generation=1, attempts=1, spec_id=VARIANT)) in granted
    assert list(home.codes()) == [StateCode.FAILED, StateCode.PROCESSING, StateCode.FAILED]


def test_a_retry_waits_for_one_whose_release_it_would_replace(home):
    home.given(commit_job(2), Retry(1, bitmaps_of([0])))
    [refusal] = home.committed(Retry(1))
    assert refusal == Refusal("another retry of job 1 is under way: repeat the command")
    home.given(put_counts(2, size=2, generation=1))
    assert home.committed(Retry(1))[-1] == DONE


def test_failures_that_a_retry_leaves_do_not_count_against_max_fails(home):
    home.given(commit_job(4, max_fails=2), put_counts(2, size=4, failed=3))
    home.given(Retry(1, bitmaps_of([0]), failures_left=2))
    assert home.committed(put_counts(3, size=4, generation=1, failed=2)) == [DONE]


def test_the_later_of_an_update_and_a_retry_decides_each_limit(home):
    home.given(commit_job(2), Override(1, Change(limits=Limits(10, 1.0))))
    home.given(Retry(1, limits=Limits(20), spec_ids=[0]))
    assert home.read(GetSpec(1, VARIANT)).overrides.variant(VARIANT) == Variant(0, Limits(20, 1.0))
    home.given(Override(1, Change(limits=Limits(timeout_s=2.0))))
    overrides = home.read(GetSpec(1, VARIANT)).overrides
    assert [overrides.variant(at).limits for at in (0, VARIANT)] == [Limits(10, 2), Limits(20, 2)]


def test_an_unfinished_attempt_is_stored_once_and_ends_no_task(home):
    cut_off = RecordResults(1, 0, [], unfinished=[result(1, StateCode.CANCELLED)])
    home.given(PutChunks(1, {0: chunk(2)}), Release(1), cut_off, cut_off)
    [page] = home.committed(Scan(keys.unfinished_attempts(1, 0)), partition=1)
    stored = [msgpack.decode(value, type=list[Result]) for _, value in page.value.items]
    assert stored == [cut_off.unfinished]
    assert set(home.codes()) == {StateCode.PROCESSING}
