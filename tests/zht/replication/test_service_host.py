"""Once-only requests and long polls, message by message. See tests/zht/scripted.py."""

import pytest
from msgspec import msgpack

from tests.zht.replication.support import (
    REPLICATION,
    X,
    batch,
    confirm,
    copy_to,
    reply,
    request,
    stored,
)
from tests.zht.scripted import CLIENT, view
from zht.messages import Origin, Reply, Request
from zht.replication.service_host import DEDUP_EXPIRY_S, DEDUP_SERVICE, DedupRecord
from zht.table import Append, CompareSwap, Insert, Watch

APPEND = request(1, Append(b"x", b"+"), floor=1)
DEDUP_KEY = bytes([DEDUP_SERVICE]) + msgpack.encode((CLIENT.name, CLIENT.incarnation))


def dedup(floor, *request_ids):
    """The change that records these requests of the client, each with the result None."""
    answers = {request_id: reply(request_id).body for request_id in request_ids}
    return DEDUP_KEY, msgpack.encode(DedupRecord(floor, answers))


def refusal(request_id, reason):
    return Reply(1, (CLIENT.name, CLIENT.incarnation), request_id, b"", reason)


APPENDED = batch(1, (X, b"+"), dedup(1, 1))


@pytest.fixture
def ab(script):
    return script(view(1, "ab"), REPLICATION)["ab"]


@pytest.fixture
def a(script):
    """The only copy, whose disk syncs at once."""
    return script(view(1, "a"), (Reply,)).nodes["a"]


def test_a_once_only_request_is_recorded_in_the_batch_of_its_effect(ab):
    a, b = ab
    a.inject(CLIENT, APPEND).sends(b, APPENDED).writes(*stored(APPENDED)).sync()
    copy_to(b, a, APPENDED).sends(CLIENT, reply(1))

    a.inject(CLIENT, APPEND).sends(b, confirm(2)).is_silent()
    copy_to(b, a, confirm(2)).sends(CLIENT, reply(1))


def test_a_repeat_is_not_answered_before_the_original_has_committed(ab):
    a, b = ab
    a.inject(CLIENT, APPEND).sends(b, APPENDED).writes(*stored(APPENDED)).sync()
    a.inject(CLIENT, APPEND).is_silent()
    copy_to(b, a, APPENDED).sends(CLIENT, reply(1)).sends(b, confirm(2))


@pytest.mark.parametrize("has_reached_the_backup", [True, False])
def test_a_request_that_is_resent_to_a_new_primary_takes_effect_once(ab, has_reached_the_backup):
    a, b = ab
    a.inject(CLIENT, APPEND).sends(b, APPENDED).writes(*stored(APPENDED))
    if has_reached_the_backup:
        copy_to(b, a, APPENDED)
    a.crash()

    b.install(view(2, "b")).inject(CLIENT, request(1, Append(b"x", b"+"), view=2, floor=1))
    if not has_reached_the_backup:
        b.writes(*stored(batch(1, *APPENDED.changes, view=2))).sync()
    b.sends(CLIENT, reply(1, view=2))
    assert b.data[X] == b"+"


def test_a_repeat_gets_the_first_answer(a):
    swap = request(1, CompareSwap(b"x", None, b"1"), floor=1)
    a.inject(CLIENT, swap).sends(CLIENT, reply(1, True))
    a.inject(CLIENT, swap).sends(CLIENT, reply(1, True))


def test_a_request_without_a_floor_takes_effect_each_time(a):
    append = request(1, Append(b"x", b"+"))
    a.inject(CLIENT, append, append).sends(CLIENT, reply(1), reply(1))
    assert a.data == {X: b"++"}


def test_answers_are_kept_from_the_callers_floor_on_and_older_requests_are_refused(a):
    a.inject(CLIENT, request(2, Append(b"x", b"2"), floor=1)).sends(CLIENT, reply(2))
    a.inject(CLIENT, request(1, Append(b"x", b"1"), floor=1)).sends(CLIENT, reply(1))
    a.inject(CLIENT, request(3, Append(b"x", b"3"), floor=2)).sends(CLIENT, reply(3))
    assert a.data == dict([(X, b"213"), dedup(2, 2, 3)])

    a.inject(CLIENT, request(1, Append(b"x", b"1"), floor=1))
    a.sends(CLIENT, refusal(1, "the caller has moved on"))
    assert a.data[X] == b"213"


def test_each_caller_has_its_own_request_ids(a):
    other = Origin("other", 0, "other")
    a.inject(CLIENT, APPEND).sends(CLIENT, reply(1))
    a.inject(other, APPEND).sends(other, reply(1, to=other))
    assert a.data[X] == b"++"


def test_the_record_of_a_caller_that_has_gone_expires(a):
    a.inject(CLIENT, APPEND).sends(CLIENT, reply(1))
    assert DEDUP_KEY in a.pause_until(DEDUP_EXPIRY_S - 1).data
    assert DEDUP_KEY not in a.pause_until(DEDUP_EXPIRY_S).data


def test_a_request_for_an_unknown_service_is_refused(a):
    a.inject(CLIENT, Request(1, 1, 0, 9, b""))
    a.sends(CLIENT, refusal(1, "no service has the number 9"))


def test_a_long_poll_is_answered_once_when_the_write_that_wakes_it_commits(ab):
    a, b = ab
    watch = request(1, Watch(b"x", seen=None))
    a.inject(CLIENT, watch).is_silent()
    a.inject(CLIENT, watch).is_silent()

    set_x = batch(1, (X, b"1"))
    a.inject(CLIENT, request(2, Insert(b"x", b"1"))).sends(b, set_x).writes(*stored(set_x))
    a.sync().is_silent()
    copy_to(b, a, set_x).sends(CLIENT, reply(2), reply(1, b"1"))


def test_a_long_poll_that_is_no_longer_resent_is_forgotten(a):
    abandoned, resent = request(1, Watch(b"x", None)), request(2, Watch(b"x", None))
    a.inject(CLIENT, abandoned, resent)
    a.run_until(2).inject(CLIENT, resent)
    a.run_until(3).inject(CLIENT, request(3, Insert(b"x", b"1")))
    a.sends(CLIENT, reply(3), reply(2, b"1"))
