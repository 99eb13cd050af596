"""In each view, a home grants the unfinished tasks that no node reports."""

import pytest

from matrix.model.peer_messages import ExpectHeldTasks, HeldTasks
from matrix.model.records import StartedOn, TaskRange
from matrix.model.requests import PutChunks, RecordStart, Release
from matrix.model.states import Crashes, StateCode
from tests.home.harness import DONE, chunk, counts, grant, record, result, task

PUT = PutChunks(1, {0: chunk(4)})
ALL = TaskRange(0, 0, 4)


def test_only_unfinished_tasks_that_no_node_holds_are_granted(home):
    home.given(PUT, Release(1), record(result(0)))
    assert home.new_view() == []
    assert home.reconcile(a=[task(1)], b=[task(3)]) == []
    assert home.commit() == [grant(task(2))]


def test_nothing_is_granted_until_the_coordinator_has_said_whom_to_expect(home):
    home.given(PUT, Release(1))
    assert home.new_view() == []
    assert home.message("a", HeldTasks({1: [task(0)]})) == []
    assert home.message("b", HeldTasks({1: [task(1)]})) == []
    assert home.commit() == []

    assert home.message("a", ExpectHeldTasks(["a", "b"])) == []
    assert home.commit() == [grant(TaskRange(0, 2, 4))]


def test_nothing_is_granted_until_every_expected_report_has_come(home):
    home.given(PUT, Release(1))
    assert home.new_view() == []
    assert home.message("a", ExpectHeldTasks(["b", "c"])) == []
    assert home.message("b", HeldTasks({1: [task(0)]})) == []
    assert home.commit() == []

    assert home.message("c", HeldTasks({1: [TaskRange(0, 1, 3)]})) == []
    assert home.commit() == [grant(task(3))]


def test_tasks_are_granted_once_in_a_view(home):
    home.given(PUT, Release(1))
    assert home.new_view() + home.reconcile() == []
    assert home.commit() == [grant(ALL)]
    assert home.message("a", ExpectHeldTasks([])) == []


def test_reports_count_only_in_their_own_view(home):
    home.given(PUT, Release(1))
    assert home.new_view() + home.reconcile(b=[ALL]) + home.commit() == []
    assert home.new_view() + home.reconcile() == []
    assert home.commit() == [grant(ALL)]


def test_a_release_during_reconciliation_is_granted_when_that_ends(home):
    home.given(PUT)
    assert home.new_view() == []
    assert home.committed(Release(1)) == [DONE]
    assert home.reconcile() == []
    assert home.commit() == [grant(ALL)]


def test_a_grant_is_dropped_if_the_view_changes_before_its_commit(home):
    home.given(PUT)
    assert home.request(Release(1)) == []
    assert home.new_view() == []
    assert home.commit() == [DONE]
    assert home.reconcile() == []
    assert home.commit() == [grant(ALL)]


def test_a_result_that_was_not_committed_is_lost_with_its_primary(home):
    home.given(PUT, Release(1), record(result(0)))
    assert home.request(record(result(1))) == []
    assert home.fail_over() + home.reconcile() == []
    assert home.commit() == [counts(2, size=4, batches=1, succeeded=1), grant(TaskRange(0, 1, 4))]


def test_a_report_of_an_old_generation_does_not_hold_a_retried_task(home):
    home.given(PutChunks(1, {0: chunk(1)}), Release(1), record(result(0, StateCode.FAILED)))
    home.given(Release(1, revision=1, generation=1))
    assert home.new_view() + home.reconcile(b=[task(0)]) == []
    assert home.commit() == [grant(task(0, generation=1, attempts=1))]


def started(node):
    return RecordStart(1, task(0), StartedOn(1, node, 1))


@pytest.fixture
def recovered(home):
    """The only task of a job was on node b, which has been lost."""
    home.given(PutChunks(1, {0: chunk(1)}), Release(1))
    assert home.new_view(lost="b") + home.reconcile() == []
    assert home.commit() == [grant(task(0, crashes=Crashes.RECOVERED))]


@pytest.mark.usefixtures("recovered")
def test_a_recovered_task_that_had_not_started_is_not_blamed_for_the_next_loss(home):
    assert home.new_view(lost="c") + home.reconcile() == []
    assert home.commit() == [grant(task(0, crashes=Crashes.RECOVERED))]


@pytest.mark.usefixtures("recovered")
def test_a_recovered_task_is_not_blamed_for_the_loss_of_another_node(home):
    assert home.committed(started("a")) == [DONE]
    assert home.new_view(lost="c") + home.reconcile(a=[task(0)]) == []


@pytest.mark.usefixtures("recovered")
def test_a_task_whose_second_node_is_lost_is_poison_and_fails_with_the_third(home):
    assert home.committed(started("c")) == [DONE]
    assert home.new_view(lost="c") + home.reconcile() == []
    assert home.commit() == [
        counts(2, size=1),
        grant(task(0, attempts=2, crashes=Crashes.POISON)),
    ]

    assert home.new_view(joined="d") + home.reconcile(d=[task(0)]) == []
    assert home.committed(started("d")) == [DONE]
    assert home.new_view(lost="d") + home.reconcile() == []
    assert home.commit() == [counts(3, size=1, failed=1)]
    assert home.codes() == [StateCode.NODE_LOST]
