"""A job's home lends the permits of --jobs. Nothing is stored, so nothing waits for a commit."""

from matrix.model.peer_messages import (
    ExpectHeldTasks,
    HeldTasks,
    PermitGrant,
    PermitRecall,
    PermitRequest,
)
from tests.home.harness import To

LIMIT = 3


def wants(wanted, *, usable=None, change=0):
    return PermitRequest(1, LIMIT, wanted, wanted if usable is None else usable, change)


def lend(node, permits):
    return To(node, PermitGrant(1, LIMIT, permits))


def test_no_more_than_the_limit_is_lent(home):
    assert home.message("b", wants(2)) == [lend("b", 2)]
    assert home.message("c", wants(2)) == [lend("c", 1)]
    assert home.message("a", wants(1)) == []


def test_a_repeated_request_gets_no_more(home):
    assert home.message("b", wants(2)) == [lend("b", 2)]
    assert home.message("b", wants(2)) == []


def test_repaid_permits_go_to_a_node_that_waits(home):
    assert home.message("b", wants(3)) == [lend("b", 3)]
    assert home.message("c", wants(3)) == []
    assert home.message("b", wants(1, change=-2)) == [lend("c", 2)]
    assert home.message("b", wants(0, change=-1)) == [lend("c", 1)]


def test_permits_that_a_node_cannot_use_yet_are_recalled_once_for_one_that_can(home):
    assert home.message("b", wants(3, usable=1)) == [lend("b", 1), lend("b", 2)]
    assert home.message("c", wants(1)) == [To("b", PermitRecall(1))]
    assert home.message("c", wants(2)) == []
    assert home.message("b", wants(3, usable=1, change=-2)) == [lend("c", 2)]


def test_a_new_view_lends_nothing_until_every_node_has_declared_the_permits_in_use(home):
    assert home.message("b", wants(3)) == [lend("b", 3)]
    assert home.new_view() == []
    assert home.message("c", wants(3)) == []
    assert home.message("c", HeldTasks({})) == []
    assert home.message("a", ExpectHeldTasks(["b", "c"])) == []

    assert home.message("b", wants(2, change=2)) == []
    assert home.message("b", HeldTasks({})) == [lend("c", 1)]


def test_the_permits_of_a_lost_node_are_lent_again(home):
    assert home.message("b", wants(3)) == [lend("b", 3)]
    assert home.new_view(lost="b") + home.reconcile() == []
    assert home.message("c", wants(3)) == [lend("c", 3)]
