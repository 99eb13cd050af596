"""A lease ends before its member can be evicted, message by message. See tests/zht/scripted.py.

Every member starts with a lease that it asked for at time 0, and that ends at time 5.
"""

from random import Random

import pytest

from tests.zht.scripted import member, view
from zht.effects import Effects, Timing
from zht.membership.leases import Leases
from zht.membership.paxos import Vote
from zht.membership.placement import ViewChanges, next_view
from zht.messages import Accept, Accepted, AcceptedProposal, Ballot, Origin, Ping, Pong, Prepare
from zht.view import Departure, View

PINGS = (Ping, Pong)
VOTES = (Prepare, Accept, Accepted, Vote)

ABC = view(1, "abc")
A1 = Ballot(1, "a", 1)


def accept(changes, before=ABC):
    return Accept(before.number, A1, next_view(before, changes))


def vote_for(accept):
    return Vote(accept.view, A1, AcceptedProposal(A1, accept.proposal))


EVICT_C = accept(ViewChanges(lost={"c"}))


def test_a_lease_is_renewed_when_a_quorum_has_answered_a_ping(script):
    a, b, c = script(ABC, PINGS)["abc"]
    c.run_until(1).sends([a, b], Ping(1, asked=1))
    assert c.lease_until == 5  # Its own grant is no quorum.
    a.receive(c, Ping(1, asked=1)).sends(c, Pong(1, granted=1))
    c.receive(a, Pong(1, granted=1)).is_silent()
    assert c.lease_until == 6


def test_a_lease_counts_from_the_time_of_asking(script):
    a, b, c = script(ABC, PINGS)["abc"]
    c.run_until(1).sends([a, b], Ping(1, 1))
    a.receive(c, Ping(1, 1)).sends(c, Pong(1, 1))
    c.run_until(3.5).sends([a, b], Ping(1, 2), Ping(1, 3))
    assert c.receive(a, Pong(1, 1)).lease_until == 1 + 5


def test_a_repeated_or_late_grant_changes_nothing(script):
    a, b, c = script(ABC, PINGS)["abc"]
    c.run_until(2).sends([a, b], Ping(1, 1), Ping(1, 2))
    a.receive(c, Ping(1, 1)).sends(c, Pong(1, 1))
    a.receive(c, Ping(1, 2)).sends(c, Pong(1, 2))
    assert c.receive(a, Pong(1, 2)).lease_until == 7
    assert c.receive(a, Pong(1, 2)).lease_until == 7
    assert c.receive(a, Pong(1, 1)).lease_until == 7


def test_a_lease_counts_from_the_oldest_grant_of_its_quorum(script):
    a, b, c, d, e = script(view(1, "abcde"), PINGS)["abcde"]
    e.run_until(2).sends([a, b, c, d], Ping(1, 1), Ping(1, 2))
    a.receive(e, Ping(1, 2)).sends(e, Pong(1, 2))
    b.receive(e, Ping(1, 1)).sends(e, Pong(1, 1))
    c.receive(e, Ping(1, 2)).sends(e, Pong(1, 2))
    assert e.receive(a, Pong(1, 2)).lease_until == 5
    assert e.receive(b, Pong(1, 1)).lease_until == 6
    assert e.receive(c, Pong(1, 2)).lease_until == 7


def test_a_grant_for_a_time_that_has_not_come_is_ignored(script):
    a, b, c = script(ABC, PINGS)["abc"]
    assert c.inject(a, Pong(1, 9)).inject(b, Pong(1, 9)).lease_until == 5


def test_a_grant_from_an_earlier_view_is_ignored(script):
    a, b, c = script(ABC, PINGS)["abc"]
    c.run_until(1).sends([a, b], Ping(1, 1))
    a.receive(c, Ping(1, 1)).sends(c, Pong(1, 1))
    c.install(view(2, "abc")).sends([a, b], Ping(2, 1))
    assert c.receive(a, Pong(1, 1)).lease_until == 5


def test_of_two_voters_only_the_first_keeps_its_lease_alone(script):
    cluster = script(view(1, "ab"), ())
    a, b = cluster["ab"]
    cluster.cut("a", "b")
    cluster.run_until(4)
    assert (a.lease_until, b.lease_until) == (9, 5)


def test_a_member_without_a_vote_needs_a_quorum_of_the_voters(script):
    a, b, c, d = script(view(1, "abcd", voters="abc"), PINGS)["abcd"]
    ping = Ping(1, 1, hears=True)
    d.run_until(1).sends([a, b, c], ping)
    b.receive(d, ping).sends(d, Pong(1, 1))
    c.receive(d, ping).sends(d, Pong(1, 1))
    assert d.receive(b, Pong(1, 1)).lease_until == 5
    assert d.receive(c, Pong(1, 1)).lease_until == 6


def test_a_new_incarnation_is_granted_no_lease_until_a_view_lists_it(script):
    a, b, c = script(ABC, PINGS)["abc"]
    ping = Ping(1, 0, joining=member("c", incarnation=2))
    c.restart().sends([a, b], ping)
    a.receive(c, ping).sends(c, Pong(1, granted=None))
    assert c.receive(a, Pong(1, None)).lease_until < 0


def test_a_voter_accepts_an_eviction_only_1_1_leases_after_its_last_grant(script):
    cluster = script(ABC, VOTES)
    a, b, c = cluster["abc"]
    cluster.run_until(2)
    c.crash()
    assert c.lease_until == 7

    cluster.run_until(7.49)
    b.inject(a, EVICT_C).is_silent()
    cluster.run_until(7.5)
    b.inject(a, EVICT_C).writes(vote_for(EVICT_C))
    b.sync().sends(a, Accepted(1, A1))


def test_a_voter_that_is_asked_to_evict_a_member_withholds_its_lease_for_three_pings(script):
    cluster = script(ABC, (Pong, *VOTES))
    a, b, c = cluster["abc"]
    a.crash()
    c.crash()
    b.inject(a, EVICT_C).is_silent()
    b.run_until(2.9).inject(c, Ping(1, 2.9)).sends(c, Pong(1, granted=None))
    b.inject(a, Ping(1, 2.9)).sends(a, Pong(1, granted=2.9))
    b.run_until(3).inject(c, Ping(1, 3)).sends(c, Pong(1, granted=3))


def test_a_member_that_keeps_asking_is_evicted_if_the_proposer_keeps_asking_too(script):
    cluster = script(ABC, VOTES)
    a, b, _ = cluster["abc"]
    for time in (0, 2, 4):
        cluster.run_until(time)
        b.inject(a, EVICT_C).is_silent()
    cluster.run_until(5.5)
    b.inject(a, EVICT_C).writes(vote_for(EVICT_C))


def test_a_member_that_has_drained_leaves_without_waiting_for_its_lease(script):
    a, b, _ = script(ABC, VOTES)["abc"]
    c_leaves = accept(ViewChanges(left={"c"}))
    b.inject(a, c_leaves).writes(vote_for(c_leaves))


def test_a_member_that_has_left_stays_until_a_quorum_has_stored_that_view(script):
    a, b, c = script(ABC, (*PINGS, View))["abc"]
    without_c = next_view(ABC, ViewChanges(left={"c"}))
    c.drain("drained").sends([a, b], Ping(1, 0, stage="drained"))
    ping = Ping(2, 0, stage="drained", hears=True)
    c.install(without_c).sends([a, b], ping).writes(without_c)
    a.install(without_c).sends(b, Ping(2, 0)).writes(without_c)

    a.receive(c, ping).is_silent()
    a.sync().sends(c, Pong(2, None))
    assert c.replica.departure is None
    assert c.receive(a, Pong(2, None)).replica.departure == Departure(member("c"), lost=False)


def test_a_voter_that_has_accepted_a_view_grants_no_lease_until_one_is_decided(script):
    a, b, c = script(ABC, (*PINGS, *VOTES))["abc"]
    proposal = accept(ViewChanges(draining={"a"}))
    b.inject(a, proposal).writes(vote_for(proposal))
    b.sync().sends(a, Accepted(1, A1))
    b.inject(c, Ping(1, 0)).sends(c, Pong(1, granted=None))
    b.run_until(1).sends([a, c], Ping(1, 1, undecided=True))

    b.install(proposal.proposal).sends([a, c], Ping(2, 1))
    b.inject(c, Ping(2, 1)).sends(c, Pong(2, granted=1))


def test_a_restarted_voter_assumes_that_it_has_just_granted_every_lease(script):
    cluster = script(ABC, (Accepted,))
    a, b, c = cluster["abc"]
    a.crash()
    c.crash()
    b.run_until(4).restart()
    b.run_until(9.4)
    assert "c" not in b.suspects
    b.run_until(9.5)
    assert "c" in b.suspects


@pytest.mark.parametrize(("members", "suspected_at"), [("abc", 5.5), ("bc", 4 + 5.5)])
def test_the_wait_for_an_eviction_starts_again_only_if_the_voters_change(
    script, members, suspected_at
):
    a, b, c = script(ABC, ())["abc"]
    a.crash()
    c.crash()
    b.run_until(4).install(view(2, members))
    assert "c" not in b.run_until(suspected_at - 0.1).suspects
    assert "c" in b.run_until(suspected_at).suspects


@pytest.mark.parametrize(
    ("last_ping", "suspected_at", "suspects"),
    [(1, 6.5, ("b", "c")), (2.5, 8, ("b", "c")), (3, 5.5, ("b",))],
)
def test_members_that_fall_silent_within_half_the_wait_are_suspected_together(
    script, last_ping, suspected_at, suspects
):
    a, b, c = script(ABC, ())["abc"]
    b.crash()
    c.crash()
    a.run_until(last_ping).inject(c, Ping(1, last_ping))
    assert a.run_until(suspected_at - 0.1).suspects == ()
    assert a.run_until(suspected_at).suspects == suspects


def test_a_member_is_suspected_at_once_when_the_one_that_was_silent_with_it_returns(script):
    a, b, c = script(ABC, ())["abc"]
    b.crash()
    c.crash()
    a.run_until(1).inject(c, Ping(1, 1))
    assert a.run_until(6).suspects == ()
    assert a.inject(c, Ping(1, 6)).suspects == ("b",)


def test_a_voter_that_was_paused_suspects_nobody(script):
    a, b, c = script(ABC, (*PINGS, *VOTES))["abc"]
    a.pause_until(60).sends([b, c], Ping(1, 60)).is_silent()
    assert a.suspects == ()

    # Of the 60 s, only the one that a meant to sleep counts.
    a.run_until(64).sends([b, c], *(Ping(1, time) for time in (61, 62, 63, 64)))
    assert a.suspects == ()
    assert a.run_until(64.5).suspects == ("b", "c")


def test_a_pause_does_not_lengthen_a_nodes_own_lease(script):
    a, b, c = script(ABC, PINGS)["abc"]
    c.pause_until(60).sends([a, b], Ping(1, 60))
    assert c.lease_until == 5


def test_a_member_that_pings_but_never_answers_is_suspected_after_twice_the_wait(script):
    cluster = script(ABC, VOTES)
    a, _, c = cluster["abc"]
    c.crash()
    for time in range(1, 12):
        cluster.run_until(time)
        assert a.inject(c, Ping(1, time)).suspects == ()
    assert a.run_until(11.1).suspects == ("c",)


@pytest.mark.parametrize(("has_pinged", "suspected_at"), [(False, 30), (True, 5.5)])
def test_the_members_of_a_large_first_view_get_longer_to_start(has_pinged, suspected_at):
    first = view(1, [f"n{number}" for number in range(33)], copies=["n0"], voters=["n0"])
    effects = Effects(Origin("n0", 1, "n0"), 0.0, Random(0), Timing())
    leases = Leases(effects, first)
    if has_pinged:
        leases.grant("n1")
    effects.clock.advance(suspected_at - 0.01)
    assert "n1" not in leases.suspects()
    effects.clock.advance(suspected_at)
    assert "n1" in leases.suspects()
