"""Where partitions go."""

from collections import Counter

import pytest

from zht import Member, first_view
from zht.membership.placement import ViewChanges, next_view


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
