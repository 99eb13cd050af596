from random import Random

import pytest

from matrix.daemon.values.copies import MAX_REFUSALS, Copies, Copy, Delete, Persisted, Repaired
from matrix.daemon.values.placement import Placement
from matrix.model.values import Persist, ValueFile
from tests.daemon.values.support import member, view

FILE = ValueFile("a-1", 10)


def node(name, *members):
    copies = Copies(name)
    copies.on_view(view(1, *members))
    return copies


def persisting(*members):
    a = node("a", *members)
    a.persist(Persist(5, 7, [FILE]))
    [copy] = a.take_actions()
    return a, copy


def test_a_file_is_persisted_when_a_second_node_has_it():
    a, copy = persisting(*"ab")
    assert (copy.to.name, copy.is_urgent) == ("b", True)
    a.on_copied(copy)
    assert a.take_actions() == [Persisted(5, {})]


def test_a_lone_node_persists_at_once_and_copies_to_the_first_that_joins():
    a = node("a", "a")
    a.persist(Persist(5, 7, [FILE]))
    assert a.take_actions() == [Persisted(5, {})]
    a.on_view(view(2, *"ab"))
    [copy] = a.take_actions()
    assert (copy.to.name, copy.is_urgent) == ("b", False)


def test_a_copy_on_a_node_that_has_been_lost_meanwhile_does_not_count():
    a, first = persisting(*"abc")
    a.on_view(view(2, *set("abc") - {first.to.name}))
    [second] = a.take_actions()
    assert not a.is_wanted(first)
    a.on_copied(first)
    assert a.take_actions() == []
    a.on_copied(second)
    assert a.take_actions() == [Persisted(5, {})]


def test_a_full_node_is_passed_over():
    a, first = persisting(*"abc")
    a.on_refused(first, "full")
    [second] = a.take_actions()
    a.on_copied(second)
    assert a.take_actions() == [Persisted(5, {})]


@pytest.mark.parametrize("names", ["ab", "abcdefg"])
def test_a_file_that_no_node_takes_has_an_error_that_names_them(names):
    a, action = persisting(*names)
    asked = []
    while isinstance(action, Copy):
        asked.append(f"{action.to.name} on host-{action.to.name} could not take a copy: full")
        a.on_refused(action, "full")
        [action] = a.take_actions()
    assert len(asked) == min(len(names) - 1, MAX_REFUSALS)
    assert action == Persisted(5, {FILE.name: "; ".join(asked)})


def test_a_draining_node_is_repaired_only_when_two_others_have_its_files():
    a, copy = persisting(*"abc")
    a.on_copied(copy)
    a.take_actions()
    a.on_view(view(2, member("a", draining=True), *"bc"))
    a.repair(2)
    [other] = a.take_actions()
    assert {copy.to.name, other.to.name} == {"b", "c"}
    a.on_copied(other)
    assert a.take_actions() == [Repaired(2, [])]
    assert not a.accepts_from(1)
    assert a.accepts_from(3)


def test_a_repair_that_no_node_has_room_for_ends_and_says_so():
    b = node("b", *"abc")
    b.on_received(7, FILE, "a", 1)
    b.on_view(view(2, *"bc"))
    b.repair(2)
    [copy] = b.take_actions()
    b.on_refused(copy, "full")
    assert b.take_actions() == [Repaired(2, ["c on host-c could not take a copy: full"])]


def test_a_copy_that_lands_after_its_sender_was_lost_is_passed_on():
    b = node("b", *"abc")
    b.on_view(view(2, *"bc"))
    b.on_received(7, FILE, "a", 1)
    assert [copy.to.name for copy in b.take_actions()] == ["c"]


def test_an_evicted_node_waits_and_its_next_incarnation_gets_no_old_answer():
    a, copy = persisting(*"ab")
    a.on_view(view(2, "b"))
    assert not a.is_wanted(copy)
    a.forget_orders()
    a.on_view(view(3, "b", member("a", incarnation=2)))
    a.repair(3)
    [again] = a.take_actions()
    a.on_copied(again)
    assert a.take_actions() == [Repaired(3, [])]


def test_a_result_of_a_job_that_has_closed_is_deleted():
    a, copy = persisting(*"ab")
    a.remove(7, None)
    assert a.take_actions() == [Persisted(5, {}), Delete(7, None)]
    assert not a.is_wanted(copy)
    a.persist(Persist(6, 7, [late := ValueFile("a-2", 10)]))
    assert a.take_actions() == [Delete(7, [late]), Persisted(6, {})]


@pytest.mark.parametrize("seed", range(30))
def test_files_survive_losses_one_at_a_time_in_any_order_of_events(seed):
    """Nodes hear of a view at any time. A loss waits only for the repair of the one before."""
    random, views = Random(seed), [view(1, *"abcdef")]
    nodes = {name: node(name, *"abcdef") for name in "abcdef"}
    disks, under_way, files, persisted = {name: set() for name in nodes}, [], [], set()

    def step():
        me = nodes[name := random.choice(list(nodes))]
        if me.view < len(views) and random.random() < 0.3:
            me.on_view(views[me.view])
        elif under_way and random.random() < 0.8:
            name, number, copy = under_way.pop(random.randrange(len(under_way)))
            if receiver := nodes.get(copy.to.name):  # Its sender may have died since.
                disks[copy.to.name].add(copy.file)
                receiver.on_received(7, copy.file, name, number)
                if name in nodes:
                    nodes[name].on_copied(copy)
        for name, me in nodes.items():
            for action in me.take_actions():
                if isinstance(action, Copy):
                    under_way.append((name, me.view, action))
                else:
                    persisted.add(files[action.order])

    while len(nodes) > 2:
        for _ in range(10):
            name = random.choice(list(nodes))
            files.append(file := ValueFile(f"{name}-{len(files)}", 1))
            disks[name].add(file)
            nodes[name].persist(Persist(len(files) - 1, 7, [file]))
            step()
        del nodes[lost := random.choice(list(nodes))], disks[lost]
        views.append(view(len(views) + 1, *nodes))
        while under_way or any(me.view < len(views) for me in nodes.values()):
            step()
        assert persisted >= {file for file in files if file.writer in nodes}
        placement = Placement(views[-1])
        for file in persisted:
            assert [file in disks[one.name] for one in placement.custodians(file)] == [True, True]
