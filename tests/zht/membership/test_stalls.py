"""Which stalls get a member evicted, and what a blocked turn does. See tests/zht/scripted.py."""

import pytest
from msgspec import msgpack

from tests.zht.scripted import CLIENT, view
from zht import effects
from zht.membership.paxos import Vote
from zht.membership.placement import ViewChanges, next_view
from zht.messages import (
    HEALTH,
    Accept,
    Accepted,
    AcceptedProposal,
    Ballot,
    GetPosition,
    Health,
    Ping,
    Pong,
    Request,
    Stall,
)

ABCD = view(1, "abcd", copies="ab")
ASK = Request(1, 1, None, HEALTH, b"")


def stall(*nodes):
    for node in nodes:
        node.is_disk_stalled = True
        node.does(node.replica.effects.write, [(b"key", b"value")])


def mend(*nodes):
    for node in nodes:
        node.is_disk_stalled = False
        node.sync()


@pytest.mark.parametrize("name", "abd")
def test_a_member_whose_store_alone_hangs_is_evicted_and_the_view_says_why(script, name):
    cluster = script(ABCD, ())
    [hung], [other] = cluster[name], cluster["c"]
    stall(hung)
    cluster.run_until(12)
    assert other.suspects == ()
    assert hung.lease_until == 17
    cluster.run_until(22)
    assert [(gone.member.name, gone.is_hung) for gone in other.view.departed] == [(name, True)]


def test_a_stall_of_every_store_costs_no_lease_even_if_it_ends_unevenly(script):
    cluster = script(ABCD, ())
    a, b, c, d = cluster["abcd"]
    stall(a, b, c, d)
    cluster.run_until(60)
    mend(a, b, c)
    cluster.run_until(70)
    mend(d)
    cluster.run_until(90)
    assert [(node.view, node.lease_until) for node in (a, b, c, d)] == [(ABCD, 95)] * 4


def test_a_voter_with_nothing_to_write_tests_its_own_disk_before_it_blames_another(script):
    cluster = script(ABCD, ())
    a, b, c, d = cluster["abcd"]
    a.is_disk_stalled = b.is_disk_stalled = c.is_disk_stalled = True
    stall(d)
    cluster.run_until(60)
    assert [node.suspects for node in (a, b, c)] == [()] * 3


def test_nobody_is_evicted_while_every_copy_of_a_partition_hangs(script):
    cluster = script(view(1, "abcde", copies="de"), ())
    stall(*cluster["de"])
    cluster.run_until(60)
    assert cluster["a"][0].view.number == 1


def test_neither_a_full_disk_nor_a_wait_of_the_application_evicts(script):
    cluster = script(ABCD, ())
    a, c, d = cluster["acd"]
    stall(d)
    d.does(d.replica.effects.on_full, "no space")
    c.does(c.replica.membership.stalls.set_application, Stall("application", 99, "open x"))
    cluster.run_until(60)
    assert a.view == ABCD
    worst = {"d": Stall("full", 60, "no space"), "c": Stall("application", 99, "open x")}
    assert a.replica.membership.health() == Health(has_lease=True, stalled=2, worst=worst)


def test_a_stall_is_forgotten_when_its_member_falls_silent(script):
    cluster = script(view(1, "ab"), ())
    a, b = cluster["ab"]
    stall(a, b)
    cluster.run_until(3)
    assert a.replica.membership.health().worst.keys() == {"a", "b"}
    b.crash()
    cluster.run_until(7)
    assert a.replica.membership.health().worst.keys() == {"a"}


def test_a_voter_grants_leases_until_its_acceptance_is_synced(script):
    a, b, c = script(view(1, "abc"), (Pong, Vote, Accepted))["abc"]
    ballot, proposal = Ballot(1, "a", 1), next_view(b.view, ViewChanges(draining={"c"}))
    b.inject(a, Accept(1, ballot, proposal))
    b.writes(Vote(1, ballot, AcceptedProposal(ballot, proposal)))
    b.inject(c, Ping(1, asked=0)).sends(c, Pong(1, granted=0))
    b.sync().sends(a, Accepted(1, ballot))
    b.inject(c, Ping(1, asked=0)).sends(c, Pong(1, granted=None))


def test_a_blocked_turn_keeps_leases_and_tells_health_and_does_nothing_else(script):
    a, b = (node.replica for node in script(view(1, "ab"), ())["ab"])
    a.effects.send("b", half_done := GetPosition(1, 0))
    a.effects.clock.skip_to(3)
    request = Request(1, 2, 0, 1, b"")
    ready = a.settle_blocked(2.5, [(b.effects.me, Ping(1, 3)), (CLIENT, request)])
    stalled = Stall("store", 2.5)
    assert ready.messages == [("b", Ping(1, 3, stall=stalled)), ("b", Pong(1, 3))]
    assert ready.writes is None
    assert a.membership.leases.until == 8
    [(_, reply)] = a.settle_blocked(2.6, [(CLIENT, ASK)]).messages
    assert msgpack.decode(reply.body, type=Health) == Health(True, 1, {"a": stalled})
    assert a.settle().messages == [("b", half_done)]


def test_a_turn_of_many_slow_reads_is_told_and_is_not_a_hang(script):
    [a] = script(view(1, "a"), ())["a"]
    stall(a)  # The write may well be done: a blocked loop would not hear of it.
    a.replica.effects.clock.skip_to(20)
    a.replica.settle_blocked(0.2, [])
    assert a.replica.membership.health().worst == {"a": Stall("reads", 20)}


def test_resent_messages_do_not_pile_up_behind_a_stalled_disk(script, monkeypatch):
    monkeypatch.setattr(effects, "MAX_AWAITING_SYNC", 10)
    a, b = script(view(1, "ab"), ())["ab"]
    stall(b)
    b.inject(a, *[GetPosition(1, 0)] * 100)
    b.replica.effects.on_synced()
    assert b.replica.settle().writes == []
    b.replica.effects.on_synced()
    assert len(b.replica.settle().messages) == 10
