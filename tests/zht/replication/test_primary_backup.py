"""A partition's writes reach every copy, message by message. See tests/zht/scripted.py."""

import pytest

from tests.zht.replication.support import (
    REPLICATION,
    X,
    Y,
    Z,
    ack,
    batch,
    confirm,
    copy_to,
    position,
    reply,
    report_position,
    request,
    stored,
)
from tests.zht.scripted import CLEAR, CLIENT, view
from zht.membership.paxos import Vote
from zht.membership.placement import ViewChanges, next_view
from zht.messages import AcceptedProposal, Ballot, Decided, GetPosition, Position, PositionReply
from zht.table import Append, Insert, Lookup, Remove

SET_X = batch(1, (X, b"1"))


@pytest.fixture
def abc(script):
    """a is the primary, and b and c are its backups."""
    return script(view(1, "abc"), REPLICATION)["abc"]


@pytest.fixture
def ab(script):
    return script(view(1, "ab"), REPLICATION)["ab"]


def start_setting_x(primary, backups):
    """The primary has stored SET_X, and no backup has it yet."""
    primary.inject(CLIENT, request(1, Insert(b"x", b"1"))).sends(backups, SET_X)
    primary.writes(*stored(SET_X)).sync().is_silent()


def test_a_write_is_answered_once_every_copy_has_synced_it(abc):
    a, b, c = abc
    a.inject(CLIENT, request(1, Insert(b"x", b"1")))
    a.sends([b, c], SET_X).writes((X, b"1"), Position(view=1, sequence=1, keys=(X,)))
    a.sync().is_silent()

    b.receive(a, SET_X).writes(*stored(SET_X)).is_silent()
    b.sync().sends(a, ack(1))
    a.receive(b, ack(1)).is_silent()  # A majority is not enough.
    a.receive(b, ack(1)).is_silent()

    c.receive(a, SET_X).writes(*stored(SET_X)).is_silent()
    c.sync().sends(a, ack(1))
    a.receive(c, ack(1)).sends(CLIENT, reply(1)).is_silent()
    assert a.data == b.data == c.data == {X: b"1"}


def test_an_answer_waits_for_the_primarys_own_disk_too(ab):
    a, b = ab
    a.inject(CLIENT, request(1, Insert(b"x", b"1"))).sends(b, SET_X).writes(*stored(SET_X))
    copy_to(b, a, SET_X).is_silent()
    a.sync().sends(CLIENT, reply(1))


def test_one_batch_is_in_flight_and_later_writes_gather_behind_it(ab):
    a, b = ab
    start_setting_x(a, b)
    a.inject(CLIENT, request(2, Append(b"x", b"2"))).is_silent()
    a.inject(CLIENT, request(3, Append(b"x", b"3"))).is_silent()
    a.inject(CLIENT, request(4, Remove(b"y"))).is_silent()

    second = batch(2, (X, b"123"), (Y, None))
    copy_to(b, a, SET_X).sends(CLIENT, reply(1)).sends(b, second).writes(*stored(second))
    a.sync()
    a.receive(b, ack(1)).is_silent()  # The first batch's ack does not commit the second.
    copy_to(b, a, second).sends(CLIENT, reply(2), reply(3), reply(4, False))


def test_a_batch_that_lingers_takes_later_writes_along_and_is_not_held_back_again(ab):
    a, b = ab
    primary = a.replica._hosts[0].primary
    primary.linger(0.5)
    a.replica.effects.clock.timer(lambda: primary.linger(0.5)).set(0.5)  # In its last turn.
    a.inject(CLIENT, request(1, Insert(b"x", b"1"))).is_silent()
    a.run_until(0.4)
    primary.linger(0.5)
    a.inject(CLIENT, request(2, Remove(b"y"))).is_silent()

    both = batch(1, (X, b"1"), (Y, None))
    a.run_until(0.5).sends(b, both).writes(*stored(both))
    a.sync()
    copy_to(b, a, both).sends(CLIENT, reply(1), reply(2, False))


def test_a_read_waits_for_the_backups_to_confirm_the_primary_and_writes_nothing(ab):
    a, b = ab
    a.inject(CLIENT, request(1, Lookup(b"x"))).sends(b, confirm(1)).is_silent()
    b.receive(a, confirm(1)).sends(a, ack(1)).is_silent()
    a.receive(b, ack(1)).sends(CLIENT, reply(1, None))


def test_a_read_shows_a_write_only_after_that_write_has_committed(ab):
    a, b = ab
    start_setting_x(a, b)
    a.inject(CLIENT, request(2, Lookup(b"x"))).is_silent()
    copy_to(b, a, SET_X).sends(CLIENT, reply(1)).sends(b, confirm(2))
    copy_to(b, a, confirm(2)).sends(CLIENT, reply(2, b"1"))


def test_a_batch_is_resent_only_to_the_copies_that_have_not_answered(abc):
    a, b, c = abc
    start_setting_x(a, [b, c])
    copy_to(b, a, SET_X)
    a.run_until(0.9).is_silent()
    a.run_until(1).sends(c, SET_X).is_silent()
    copy_to(c, a, SET_X).sends(CLIENT, reply(1))
    a.run_until(3).is_silent()


def test_a_repeated_batch_is_stored_once_and_acknowledged_only_after_the_sync(ab):
    a, b = ab
    start_setting_x(a, b)
    b.receive(a, SET_X).writes(*stored(SET_X))
    b.receive(a, SET_X).is_silent()
    b.sync().sends(a, ack(1), ack(1)).is_silent()


def test_a_delayed_batch_does_not_overwrite_a_later_one(ab):
    a, b = ab
    start_setting_x(a, b)
    copy_to(b, a, SET_X).sends(CLIENT, reply(1))
    second = batch(2, (X, b"2"))
    a.inject(CLIENT, request(2, Insert(b"x", b"2"))).sends(b, second).writes(*stored(second))
    copy_to(b, a, second)
    b.receive(a, SET_X).sends(a, ack(1)).is_silent()
    assert b.data == {X: b"2"}


def test_a_full_batch_drops_requests_until_there_is_room(ab, monkeypatch):
    monkeypatch.setattr("zht.replication.primary.MAX_BATCH_CALLBACKS", 1)
    a, b = ab
    start_setting_x(a, b)
    a.inject(CLIENT, request(2, Insert(b"y", b"2")), request(3, Insert(b"z", b"3")))
    second = batch(2, (Y, b"2"))
    copy_to(b, a, SET_X).sends(CLIENT, reply(1)).sends(b, second).writes(*stored(second))


def test_a_backup_serves_no_request_and_takes_batches_only_from_the_primary(abc):
    _, b, c = abc
    b.inject(CLIENT, request(1, Lookup(b"x"))).is_silent()
    b.inject(c, SET_X, GetPosition(1, 0)).is_silent()


# A new view


def test_a_new_primary_rewrites_nothing_if_the_copies_agree(abc):
    a, b, c = abc
    start_setting_x(a, [b, c])
    copy_to(b, a, SET_X)
    copy_to(c, a, SET_X).sends(CLIENT, reply(1))
    a.crash()

    c.install(view(2, "bc")).is_silent()
    b.install(view(2, "bc")).sends(c, GetPosition(2, 0))
    report_position(c, b, position(SET_X), view=2).is_silent()


def test_a_new_primary_finishes_a_last_batch_that_only_it_has(abc):
    a, b, c = abc
    start_setting_x(a, [b, c])
    copy_to(b, a, SET_X)
    a.crash()

    c.install(view(2, "bc"))
    b.install(view(2, "bc")).sends(c, GetPosition(2, 0))
    b.inject(CLIENT, request(2, Lookup(b"x"), view=2)).is_silent()
    rewrite = batch(1, (X, b"1"), view=2)
    report_position(c, b, Position(), view=2).sends(c, rewrite).writes(*stored(rewrite)).sync()
    copy_to(c, b, rewrite).sends(CLIENT, reply(2, b"1", view=2))
    assert b.data == c.data == {X: b"1"}


def test_a_new_primary_undoes_a_last_batch_that_only_a_backup_has(abc):
    a, b, c = abc
    start_setting_x(a, [b, c])
    copy_to(c, a, SET_X)
    a.crash()

    c.install(view(2, "bc"))
    b.install(view(2, "bc")).sends(c, GetPosition(2, 0))
    rewrite = batch(1, (X, None), view=2)
    report_position(c, b, position(SET_X), view=2).sends(c, rewrite).writes(*stored(rewrite))
    copy_to(c, b, rewrite).sync().is_silent()
    assert b.data == c.data == {}


def test_a_node_acts_in_a_new_view_only_once_its_earlier_writes_are_synced(abc):
    a, b, c = abc
    start_setting_x(a, [b, c])
    b.receive(a, SET_X).writes(*stored(SET_X))
    c.receive(a, SET_X).writes(*stored(SET_X))
    a.crash()

    b.install(view(2, "bc")).is_silent()
    b.inject(CLIENT, request(2, Lookup(b"x"), view=2)).is_silent()
    b.sync().sends(a, ack(1)).sends(c, GetPosition(2, 0))

    answer = PositionReply(2, 0, position(SET_X))
    c.install(view(2, "bc")).receive(b, GetPosition(2, 0)).is_silent()
    c.sync().sends(a, ack(1)).sends(b, answer)
    b.receive(c, answer).sends(c, confirm(1, view=2))
    copy_to(c, b, confirm(1, view=2)).sends(CLIENT, reply(2, b"1", view=2))


def test_a_primary_that_loses_a_backup_sends_its_batch_again_in_the_new_view(abc):
    a, b, c = abc
    start_setting_x(a, [b, c])
    b.receive(a, SET_X).writes(*stored(SET_X))
    b.sync().sends(a, ack(1))
    c.crash()

    b.install(view(2, "ab"))
    a.install(view(2, "ab")).sends(b, GetPosition(2, 0))
    again = batch(1, (X, b"1"), view=2)
    report_position(b, a, position(SET_X), view=2).sends(b, again).writes(*stored(again)).sync()
    a.receive(b, ack(1)).is_silent()  # It has the right sequence number, but the old view.
    copy_to(b, a, again).sends(CLIENT, reply(1))


def test_the_primarys_write_from_an_old_view_does_not_commit_a_batch_of_the_new_one(ab):
    a, b = ab
    a.inject(CLIENT, request(1, Insert(b"x", b"1"))).sends(b, SET_X).writes(*stored(SET_X))
    b.crash()
    a.install(view(2, "a")).is_silent()
    a.sync().writes(*stored(batch(1, (X, b"1"), view=2))).is_silent()
    a.sync().sends(CLIENT, reply(1))


def test_a_replaced_primary_can_commit_neither_a_write_nor_a_read(ab):
    a, b = ab
    b.install(view(2, "b"))
    a.inject(CLIENT, request(1, Lookup(b"x"))).sends(b, confirm(1))
    b.receive(a, confirm(1)).is_silent()
    b.inject(a, batch(2, (X, b"stale"))).is_silent()


def test_a_batch_from_an_old_view_is_ignored_even_if_its_sender_is_still_the_primary(ab):
    a, b = ab
    start_setting_x(a, b)
    b.install(view(2, "ab"))
    b.receive(a, SET_X).is_silent()


def test_a_primary_that_is_demoted_answers_nothing_more(ab):
    a, b = ab
    start_setting_x(a, b)
    b.receive(a, SET_X).writes(*stored(SET_X))
    b.sync().sends(a, ack(1))
    a.install(view(2, "ab", copies="ba")).is_silent()
    a.receive(b, ack(1)).is_silent()
    a.run_until(2).is_silent()


def test_a_node_that_loses_its_copy_removes_it(ab):
    _, b = ab
    b.install(view(2, "ab", copies="a")).writes(CLEAR)


def test_a_client_with_an_old_view_is_sent_the_new_one_and_still_served(script):
    (a,) = script(view(1, "a"), REPLICATION)["a"]
    a.install(view(2, "a"))
    a.inject(CLIENT, request(1, Lookup(b"x"))).sends(CLIENT, Decided(2, view(2, "a")), reply(1))


def test_an_evicted_nodes_request_is_ignored(ab):
    a, b = ab
    a.install(view(2, "a"))
    a.inject(b, request(1, Insert(b"x", b"1"), view=2)).is_silent()


# Learners


@pytest.fixture
def learning(script, monkeypatch):
    """a has the only copy, with x and y. In view 2, b learns it, one key to a page."""
    monkeypatch.setattr("zht.replication.primary.PAGE_BYTES", 1)
    cluster = script(view(1, "ab", copies="a"), ())
    a, b = cluster["ab"]
    a.inject(CLIENT, request(1, Insert(b"x", b"1")), request(2, Insert(b"y", b"1")))
    cluster.scripted = (*REPLICATION, Vote)
    b.install(view(2, "ab", copies="a", learners="b"))
    a.install(b.view)
    return a, b


def test_a_learner_is_sent_the_partition_page_by_page_and_then_proposed_as_a_copy(learning):
    a, b = learning
    first, last = batch(1, view=2, page=[(X, b"1")]), batch(2, view=2, page=[(Y, b"1")])
    a.sends(b, first).writes(position(first)).sync()
    b.receive(a, first).writes(CLEAR, (X, b"1"), position(first))  # It may have an older copy.
    b.sync().sends(a, ack(1, view=2))

    a.receive(b, ack(1, view=2)).sends(b, last).writes(position(last)).sync()
    b.receive(a, last).writes((Y, b"1"), position(last))
    b.sync().sends(a, ack(2, view=2))
    b.receive(a, first).sends(a, ack(1, view=2)).is_silent()  # A repeat clears nothing.
    assert b.data == a.data

    ballot = Ballot(1, "a", 1)
    promoted = next_view(a.view, ViewChanges(caught_up={(0, "b")}))
    assert set(promoted.copies[0]) == {"a", "b"}
    a.receive(b, ack(2, view=2)).writes(Vote(2, ballot))
    b.writes(Vote(2, ballot))
    a.sync().writes(Vote(2, ballot, AcceptedProposal(ballot, promoted)))


def test_a_learner_gets_new_writes_with_its_pages(learning):
    a, b = learning
    first = batch(1, view=2, page=[(X, b"1")])
    a.sends(b, first).writes(position(first)).sync()
    a.inject(CLIENT, request(3, Insert(b"x", b"2"), view=2), request(4, Remove(b"y"), view=2))
    a.inject(CLIENT, request(5, Insert(b"z", b"2"), view=2))
    b.receive(a, first).writes(CLEAR, (X, b"1"), position(first))
    b.sync().sends(a, ack(1, view=2))

    last = batch(2, (X, b"2"), (Y, None), (Z, b"2"), view=2, page=[(Y, b"1")])
    a.receive(b, ack(1, view=2)).sends(b, last).writes(*stored(last))
    a.sync().is_silent()
    b.receive(a, last).writes((Y, b"1"), *stored(last))  # The page first, so the changes win.
    b.sync().sends(a, ack(2, view=2))
    assert b.data == a.data == {X: b"2", Z: b"2"}


def test_a_new_view_starts_a_learner_again_from_the_first_page(learning):
    a, b = learning
    first = batch(1, view=2, page=[(X, b"1")])
    a.sends(b, first).writes(position(first)).sync()
    again = batch(1, view=3, page=[(X, b"1")])
    a.install(view(3, "ab", copies="a", learners="b")).sends(b, again).writes(position(again))
