"""Where partitions go."""

from collections import Counter

import pytest
from msgspec.structs import replace

from zht import Member, first_view
from zht.membership.placement import ViewChanges, failover_view, next_view


def members(count, per_host=1):
    return [Member(f"n{n}", 1, "", f"host{n // per_host}") for n in range(count)]


def catch_up(view):
    learners = {(p, name) for p, names in enumerate(view.learners) for name in names}
    return next_view(view, ViewChanges(caught_up=learners))


def placed(view):
    return {(p, name) for p, names in enumerate(view.copies) for name in names}


@pytest.mark.parametrize(("count", "per_host", "copies"), [(8, 4, 2), (9, 3, 3), (5, 4, 2)])
def test_copies_are_on_different_hosts(count, per_host, copies):
    view = first_view(members(count, per_host), copies=copies)
    assert {len({view.by_name[name].host for name in names}) for names in view.copies} == {copies}


@pytest.mark.parametrize(("count", "copies"), [(1, 1), (2, 2), (4, 2)])
def test_on_one_host_copies_are_on_different_members(count, copies):
    view = first_view(members(count, per_host=count))
    assert {(len(names), len(set(names))) for names in view.copies} == {(copies, copies)}


@pytest.mark.parametrize("count", [2, 4, 16])
def test_members_get_about_equally_many_partitions(count):
    view = first_view(members(count), partitions=4096)
    for place in range(2):
        counts = Counter(names[place] for names in view.copies)
        assert len(counts) == count
        assert max(counts.values()) < 1.25 * 4096 / count


def test_a_join_moves_copies_only_to_the_newcomer_and_no_more_than_needed():
    *original, newcomer = members(9)
    before = first_view(original, partitions=1024)
    joined = next_view(before, ViewChanges(joining=[newcomer]))
    assert joined.copies == before.copies
    after = catch_up(joined)
    moved = placed(after) - placed(before)
    assert {name for _, name in moved} == {newcomer.name}
    assert len(moved) == pytest.approx(2 * 1024 / 9, rel=0.2)
    assert after.copies == first_view([*original, newcomer], partitions=1024).copies


def test_a_loss_promotes_only_copies_that_are_in_sync():
    before = first_view(members(5))
    after = next_view(before, ViewChanges(lost={"n1"}))
    assert placed(after) == {(p, name) for p, name in placed(before) if name != "n1"}
    assert not after.is_protected
    assert catch_up(after).is_protected


def test_a_partition_without_a_copy_is_unavailable_until_one_returns():
    before = first_view(members(5))
    copies = before.copies[0]
    after = next_view(before, ViewChanges(lost=set(copies)))
    assert catch_up(after).primary(0) is None
    returned = before.by_name[copies[1]]
    assert next_view(after, ViewChanges(joining=[returned])).primary(0) == returned


def test_a_draining_member_keeps_its_copies_until_others_have_them():
    before = first_view(members(4))
    draining = next_view(before, ViewChanges(draining={"n2"}))
    assert placed(draining) == placed(before)
    assert "n2" not in {name for _, name in placed(catch_up(draining))}


def test_a_stranded_partition_gets_one_rescuer_and_then_its_other_copies():
    before = first_view(members(5))
    stranded = next_view(before, ViewChanges(lost=set(before.copies[0]), may_rescue=True))
    assert 0 in stranded.stranded
    assert set(stranded.copies[0]) == set(before.copies[0])
    assert {len(stranded.learners[p]) for p in stranded.stranded} == {1}
    rescued = catch_up(stranded)
    assert (rescued.copies[0], rescued.stranded) == (stranded.learners[0], [])
    assert catch_up(rescued).copies == first_view(stranded.members).copies


def test_a_rescuer_that_is_lost_is_replaced_and_its_copy_counts_if_it_had_caught_up():
    before = first_view(members(5))
    stranded = next_view(before, ViewChanges(lost=set(before.copies[0]), may_rescue=True))
    [rescuer] = stranded.learners[0]
    changes = ViewChanges(lost={rescuer}, caught_up={(0, rescuer)}, may_rescue=True)
    after = next_view(stranded, changes)
    assert after.copies[0] == (*before.copies[0], rescuer)
    assert after.learners[0][0] in after.by_name


def test_a_failover_skips_a_number_and_changes_only_the_voters():
    before = first_view(members(9))
    after = failover_view(before, before.members[4])
    assert after == replace(before, number=3, council=("n4",), failovers=(3,))
    assert after.is_failover

    following = next_view(after, ViewChanges())
    assert (following.failovers, following.is_failover) == ((3,), False)
    assert (following.council[0], len(following.voters)) == ("n4", 7)
    assert failover_view(following, before.members[0]).failovers == (3, 6)


@pytest.mark.parametrize(("name", "evicted"), [("n1", ["n1"]), ("new", [])])
def test_a_failover_admits_its_voter_and_evicts_only_that_ones_last_incarnation(name, evicted):
    before, voter = first_view(members(3)), Member(name, 2, "", "host1")
    after = failover_view(before, voter)
    assert (after.number, list(after.voters.values())) == (3, [voter])
    assert [gone.member.name for gone in after.departed] == evicted
    assert placed(after) == placed(before)


def draining(view):
    return [member.name for member in view.members if member.draining]


def test_the_drain_of_the_last_node_is_cancelled_also_for_those_who_get_the_step():
    before = next_view(first_view(members(3)), ViewChanges(draining={"n1", "n2"}))
    after = next_view(before, ViewChanges(lost={"n0"}))
    assert draining(after) == ["n2"]
    assert before.after(before.step_to(after)) == after


def test_of_members_that_all_ask_to_drain_one_stays_unless_another_joins():
    *original, newcomer = members(3)
    before, everyone = first_view(original), {"n0", "n1"}
    assert draining(next_view(before, ViewChanges(draining=everyone))) == ["n1"]
    with_newcomer = ViewChanges(draining=everyone, joining=[newcomer])
    assert draining(next_view(before, with_newcomer)) == ["n0", "n1"]


def in_zones(*sizes):
    zones = [f"zone{number}" for number, size in enumerate(sizes) for _ in range(size)]
    return [replace(one, zone=zone) for one, zone in zip(members(len(zones)), zones, strict=True)]


def zones_of(view, names):
    return Counter(view.by_name[name].zone for name in names)


@pytest.mark.parametrize(("sizes", "copies"), [((8, 1), 2), ((3, 3, 3), 2), ((6, 2, 1), 3)])
def test_copies_are_in_different_zones(sizes, copies):
    view = first_view(in_zones(*sizes), copies=copies)
    assert {len(zones_of(view, names)) for names in view.copies} == {copies}


def test_with_fewer_zones_than_copies_every_zone_has_one():
    view = first_view(in_zones(5, 1), copies=3)
    assert {(len(names), len(zones_of(view, names))) for names in view.copies} == {(3, 2)}


def test_a_second_zone_gets_a_copy_of_everything_so_that_the_first_may_die():
    *first, newcomer = in_zones(4, 1)
    both = catch_up(next_view(first_view(first), ViewChanges(joining=[newcomer])))
    after = next_view(both, ViewChanges(lost={member.name for member in first}))
    assert set(after.copies) == {(newcomer.name,)}


def test_a_zone_that_drains_is_given_no_copy():
    before = first_view(in_zones(2, 2))
    after = catch_up(next_view(before, ViewChanges(draining={"n0", "n1"})))
    assert {frozenset(names) for names in after.copies} == {frozenset({"n2", "n3"})}


@pytest.mark.parametrize(
    ("sizes", "votes"),
    [((20, 20), [3, 4]), ((20, 2, 1), [1, 2, 4]), ((5, 5, 5), [2, 2, 3]), ((2,) * 9, [1] * 7)],
)
def test_voters_are_spread_over_zones_also_as_those_join(sizes, votes):
    everyone = in_zones(*sizes)
    grown = next_view(first_view(everyone[: sizes[0]]), ViewChanges(joining=everyone[sizes[0] :]))
    for view in (first_view(everyone), grown):
        assert sorted(zones_of(view, view.voters).values()) == votes


def test_voters_stay_while_the_zones_have_their_shares():
    *original, newcomer = in_zones(5, 5, 6)
    before = first_view(original)
    assert set(next_view(before, ViewChanges(joining=[newcomer])).council) == set(before.council)
