from collections import Counter

from matrix.daemon.values.placement import Placement
from matrix.model.values import ValueFile
from tests.daemon.values.support import member, view

FILES = [ValueFile(f"a-{number:x}", 1) for number in range(600)]


def custodians(*members, files=FILES):
    placement = Placement(view(1, *members))
    return [tuple(node.name for node in placement.custodians(file)) for file in files]


def test_a_file_stays_with_its_writer_and_second_copies_are_spread():
    counts = Counter(custodians(*"abcd"))
    assert counts.keys() == {("a", "b"), ("a", "c"), ("a", "d")}
    assert min(counts.values()) > len(FILES) / 5


def test_the_second_copy_is_on_another_host_if_there_is_one():
    together = [member(name, host="one") for name in "abc"]
    assert set(custodians(*together, "d")) == {("a", "d")}
    assert set(custodians(*together)) == {("a", "b"), ("a", "c")}


def test_nodes_that_share_the_cluster_directory_count_as_one_disk():
    sharing = [member(name, has_part=False) for name in "abc"]
    assert set(custodians(*sharing, "d")) == {("a", "d")}


def test_a_lone_node_has_no_second():
    assert set(custodians("a")) == {("a",)}


def test_a_draining_node_keeps_nothing():
    assert set(map(frozenset, custodians(member("a", draining=True), *"bc"))) == {frozenset("bc")}


def test_a_loss_moves_only_the_lost_nodes_files():
    for before, after in zip(custodians(*"abcde"), custodians(*"abde"), strict=True):
        assert before == after or before == ("a", "c")


def test_the_order_of_members_does_not_matter():
    assert custodians(*"bcde") == custodians(*"edcb")
