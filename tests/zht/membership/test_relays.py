"""Pings and views on their way through a relay, message by message. See tests/zht/scripted.py.

a, b and c vote, and one of the others is the relay of the rest. It holds a message for 0.04 s, and
a member waits 0.4 s for it. Every member has had its first lease when a script begins, at 0.5 s.
"""

from collections import Counter

import pytest
from msgspec.structs import replace

from tests.zht.scripted import member, view
from zht.membership.placement import ViewChanges, failover_view, first_view, next_view
from zht.messages import Decided, DecidedStep, Envelope, Ping, Pong, Relayed
from zht.view import Relays, View

VIEW = replace(view(1, "abcdef", copies="ab", voters="abc"), wanted_voters=3, members_per_relay=6)
[RELAY] = VIEW.relays.names
SERVED = "".join(one.name for one in VIEW.relays.served_by(RELAY))


@pytest.fixture
def start(script):
    def start(scripted, **options):
        cluster = script(VIEW, (), **options).run_until(0.5)
        cluster.scripted = scripted
        return cluster

    return start


def envelope(sender, receiver, message):
    return Envelope(sender.replica.effects.me, receiver.address, message)


def pings(sender, voters, asked):
    return [envelope(sender, voter, Ping(1, asked, hears=True)) for voter in voters]


def run_and_keep_leases(cluster, names, until):
    for tenth in range(6, 10 * until):
        cluster.run_until(tenth / 10)
        assert all(node.lease_until > node.now + 1 for node in cluster[names])


def test_pings_and_answers_travel_together_and_a_lease_counts_from_the_asking(start):
    cluster = start((Relayed,))
    voters, [r], (x, y) = cluster["abc"], cluster[RELAY], cluster[SERVED]
    for one in (x, y):
        one.run_until(1).sends(r, asked := Relayed(1, pings(one, voters, 1)))
        r.receive(one, asked).is_silent()
    r.run_until(0.55)
    for voter in voters:
        r.sends(voter, Relayed(1, pings(x, [voter], 1) + pings(y, [voter], 1), True))
    for voter in voters:
        answers = Relayed(1, [envelope(voter, one, Pong(1, 1)) for one in (x, y)])
        voter.receive(r, Relayed(1, pings(x, [voter], 1) + pings(y, [voter], 1), True))
        voter.sends(r, answers)
        r.receive(voter, answers).is_silent()
    answers = {
        one: Relayed(1, [envelope(v, one, Pong(1, 1)) for v in voters], True) for one in (x, y)
    }
    r.run_until(0.6).sends(x, answers[x]).sends(y, answers[y])
    assert x.run_until(1.3).receive(r, answers[x]).lease_until == 1 + 5


def test_a_member_pings_the_voters_itself_if_its_relay_is_silent(start):
    cluster = start((Relayed, Ping))
    voters, [r], (x, _) = cluster["abc"], cluster[RELAY], cluster[SERVED]
    x.run_until(1.39).sends(r, Relayed(1, pings(x, voters, 1)))
    x.run_until(1.4).sends(voters, Ping(1, 1.4, hears=True))


def test_a_member_waits_for_late_voters_if_its_relay_is_in_touch(start):
    cluster = start((Relayed, Ping))
    voters, [r], (x, _) = cluster["abc"], cluster[RELAY], cluster[SERVED]
    x.run_until(1).sends(r, asked := Relayed(1, pings(x, voters, 1)))
    r.receive(x, asked).run_until(0.6).sends(x, Relayed(1, [], is_in_touch=True))
    for voter in voters:
        r.sends(voter, Relayed(1, pings(x, [voter], 1), True))
    x.receive(r, Relayed(1, [], is_in_touch=True)).run_until(1.9).is_silent()


def test_a_relay_that_is_out_of_touch_is_bypassed_for_the_voters_that_did_not_answer(start):
    cluster = start((Relayed, Ping))
    (a, b, c), [r], (x, _) = cluster["abc"], cluster[RELAY], cluster[SERVED]
    x.run_until(1.1).sends(r, Relayed(1, pings(x, [a, b, c], 1)))
    x.inject(r, Relayed(1, [envelope(a, x, Pong(1, 1))]))
    x.run_until(1.4).sends([b, c], Ping(1, 1.4, hears=True))


def test_a_relayed_grant_from_an_earlier_view_is_ignored(start):
    cluster = start(())
    voters, [r], (x, _) = cluster["abc"], cluster[RELAY], cluster[SERVED]
    cluster.cut([x.address], VIEW.by_name)
    x.run_until(1).install(next_view(VIEW, ViewChanges()))
    x.inject(r, Relayed(2, [envelope(voter, x, Pong(1, 1)) for voter in voters]))
    assert x.lease_until == 5


def test_a_voter_grants_no_relayed_ping_of_another_view_or_of_a_stranger(start):
    cluster = start((Relayed, Pong))
    [a], [r], (x, _) = cluster["a"], cluster[RELAY], cluster[SERVED]
    reborn = replace(x.replica.effects.me, incarnation=2)
    envelopes = [envelope(x, a, Ping(2, 1)), Envelope(reborn, a.address, Ping(1, 1))]
    a.inject(r, Relayed(1, envelopes)).is_silent()


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("fault", ["dies", "loses the voters"])
def test_the_loss_of_a_relay_costs_no_other_member_its_lease(start, fault, is_shared):
    cluster = start((), is_shared=is_shared)
    if fault == "dies":
        cluster.nodes[RELAY].crash()
    else:
        cluster.cut(RELAY, "abc")
    run_and_keep_leases(cluster, "abc" + SERVED, until=15)
    for node in cluster["abc" + SERVED]:
        assert [gone.member.name for gone in node.view.departed] == [RELAY]
        assert not node.view.failovers


def test_the_survivors_keep_their_leases_if_the_voters_die_with_the_relay(start):
    cluster = start((), is_shared=True)
    for node in cluster["abc" + RELAY]:
        node.crash()
    for tenth in range(6, 200):
        cluster.run_until(tenth / 10)
        assert all(node.lease_until > node.now for node in cluster[SERVED])
    assert all("".join(node.view.by_name) == SERVED for node in cluster[SERVED])


def test_a_relay_goes_on_in_blocked_turns(start):
    cluster = start((Relayed,))
    [a], [r], (x, _) = cluster["a"], cluster[RELAY], cluster[SERVED]
    asked = Relayed(1, pings(x, [a], 1))
    assert not r.replica.settle_blocked(2, [(x.replica.effects.me, asked)]).messages
    r.replica.effects.clock.skip_to(0.6)
    assert r.replica.settle_blocked(2, []).messages == [("a", replace(asked, is_in_touch=True))]


def test_a_relay_tells_its_members_of_a_new_view_unless_that_is_a_failover(start):
    cluster = start((Decided, DecidedStep))
    cluster.cut(RELAY, "abc")
    [r], second = cluster[RELAY], next_view(VIEW, ViewChanges())
    r.install(second).sends(cluster[SERVED], DecidedStep(2, VIEW.step_to(second)))
    r.install(failover_view(second, member("a"))).is_silent()


def test_a_member_that_has_missed_a_view_gets_it_from_the_voters(start):
    cluster = start(())
    x, _ = cluster[SERVED]
    x.drops = (DecidedStep,)
    cluster.add("g", VIEW)
    cluster.run_until(0.9)
    assert x.view.number < cluster.nodes[RELAY].view.number
    x.drops = ()
    cluster.run_until(2.6)
    assert x.view == cluster.nodes["a"].view and x.lease_until >= 7


def test_relayed_answers_hide_no_break_between_a_member_and_a_voter(start):
    cluster = start(())
    [c], (x, _) = cluster["c"], cluster[SERVED]
    cluster.cut("c", [x.address])
    x.needs(c)
    cluster.run_until(25)
    assert [(gone.member.name, gone.apart_from) for gone in c.view.departed] == [
        (x.address, ("c",))
    ]


def test_a_large_view_has_even_groups_and_a_loss_moves_only_the_lost_relays_members():
    members = tuple(member(f"n{number}") for number in range(4100))
    assert not first_view(members[:255], partitions=1).relays.names
    before = first_view(members, partitions=1)
    sizes = Counter(filter(None, map(before.relays.of, before.by_name)))
    assert len(sizes) == 16 and max(sizes.values()) < 300
    assert sum(sizes.values()) == 4100 - 16 - 7
    lost = before.relays.names[0]
    after = next_view(before, ViewChanges(lost={lost}))
    moved = [
        one for one in after.members if after.relays.of(one.name) != before.relays.of(one.name)
    ]
    assert moved == before.relays.served_by(lost)


def test_a_view_in_which_a_relay_has_no_members_is_malformed():
    with pytest.raises(ValueError, match="relay"):
        View(1, VIEW.members, VIEW.copies, VIEW.learners, 2, members_per_relay=0)


@pytest.mark.parametrize("groups", [2, 4, 16, 17])
def test_one_group_fewer_moves_only_its_own_members(groups):
    members = [member(f"n{number}") for number in range(256 * groups)]
    before, after = Relays(members, groups), Relays(members, groups - 1)
    [gone] = set(before.names) - set(after.names)
    moved = {one.name for one in members if before.of(one.name) != after.of(one.name)}
    assert moved == {gone, *(one.name for one in before.served_by(gone))}
