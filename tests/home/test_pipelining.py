"""A call is granted before its parents are recorded, and a ready one goes to its large inputs."""

import pytest
from msgspec.structs import replace

from matrix.model.job import Parent
from matrix.model.peer_messages import Grant, ParentsFinished, RecordParents
from matrix.model.records import Cancels, TaskRange
from matrix.model.requests import Append, CancelWaiting, RecordResults, Release
from matrix.model.states import Crashes, NoLane, StateCode
from matrix.model.values import ValueFile
from tests.home.harness import Refusal, To, chunk, grant, record, result, task

WAITING, PROCESSING = StateCode.WAITING, StateCode.PROCESSING
SUCCEEDED, FAILED = StateCode.SUCCEEDED, StateCode.FAILED
SKIPPED, CANCELLED = StateCode.SKIPPED, StateCode.CANCELLED
CHAIN, PAIR = {1: [0], 2: [1]}, {2: [0, 1]}


def settle(home, output=()):
    """Commit, and pass on the watches, until nothing is left. Returns the grants and hurries."""
    sent, pending = [], [*output, *home.commit(), *home.advance(1.0)]
    while pending:
        one = pending.pop(0)
        if isinstance(one, To) and isinstance(one.message, Grant | RecordParents):
            sent.append(one)
        elif isinstance(one, To):
            pending += home.message("a", one.message)
        pending += [] if pending else home.commit() + home.advance(1.0)
    return sent


def append(home, edges, *, is_pipelined=True):
    parents = {at: [Parent(0, one) for one in each] for at, each in edges.items()}
    graph = chunk(3, parents=parents, pipelined=edges if is_pipelined else {})
    settle(home, home.request(Append(1, 0, graph)))


def finished(home, node, sizes):
    files = {at: ValueFile(f"{node}-0", size) if size else None for at, size in sizes.items()}
    return home.message(node, ParentsFinished(1, 0, files))


def recorded(home, *results):
    return settle(home, home.request(record(*results)))


def with_file(offset, node, size):
    plain = result(offset, node=node)
    return replace(plain, outcome=replace(plain.outcome, value_file=ValueFile(f"{node}-0", size)))


def near(offset, **sizes):
    files = tuple(ValueFile(f"{node}-0", size) for node, size in sizes.items())
    return task(offset, lane=NoLane.NEAR, input_files=files)


def test_a_chain_advances_on_its_node_with_no_commit_and_is_recorded_at_once(home):
    append(home, CHAIN)
    assert finished(home, "b", {0: 0}) == [grant(task(1), to="b")]
    assert finished(home, "b", {1: 7}) == [grant(near(2, b=7), to="b")]
    assert home.codes() == [PROCESSING, WAITING, WAITING]
    assert recorded(home, result(0), result(1), result(2)) == []
    assert home.codes() == [SUCCEEDED] * 3


def test_a_call_that_was_granted_ahead_is_not_granted_again_when_it_becomes_ready(home):
    append(home, CHAIN)
    finished(home, "b", {0: 0})
    assert recorded(home, result(0)) == []
    assert home.codes() == [SUCCEEDED, PROCESSING, WAITING]


def test_parents_on_two_nodes_are_joined_where_most_bytes_are(home):
    append(home, PAIR)
    assert finished(home, "b", {0: 5}) == []
    assert finished(home, "c", {1: 9}) == [To("b", RecordParents(1, 0, [0]))]
    assert recorded(home, with_file(0, "b", 5)) == [grant(near(2, c=9, b=5), to="c")]


def test_a_small_unrecorded_parent_does_not_draw_a_call_from_its_large_input(home):
    append(home, PAIR)
    assert recorded(home, with_file(0, "b", 900)) == []
    assert finished(home, "c", {1: 0}) == [To("c", RecordParents(1, 0, [1]))]
    assert recorded(home, result(1)) == [grant(near(2, b=900), to="b")]


def test_a_parent_that_is_written_but_not_committed_still_counts_as_unrecorded(home):
    append(home, PAIR)
    assert home.request(record(result(0))) == []
    assert finished(home, "c", {1: 0}) == []
    assert settle(home) == [grant(task(2), to="c")]


def test_a_call_whose_parent_is_named_twice_is_still_pipelined(home):
    graph = chunk(2, parents={1: [Parent(0, 0)] * 2}, pipelined={1: [0]})
    settle(home, home.request(Append(1, 0, graph)))
    assert finished(home, "b", {0: 0}) == [grant(task(1), to="b")]


def test_a_ready_task_goes_to_most_of_its_input_unless_that_node_is_gone(home):
    append(home, {1: [0], 2: [0, 1]}, is_pipelined=False)
    assert recorded(home, with_file(0, "c", 9)) == [grant(near(1, c=9), to="c")]
    settle(home, home.new_view(lost="c") + home.reconcile(b=[task(1)]))
    assert recorded(home, with_file(1, "b", 2)) == [grant(near(2, b=2), to="b")]


def test_results_that_rest_on_a_value_that_could_not_be_persisted_are_not_kept(home):
    append(home, CHAIN)
    finished(home, "b", {0: 1})
    finished(home, "b", {1: 1})
    assert recorded(home, result(0, FAILED), result(1), result(2)) == []
    assert home.codes() == [FAILED, SKIPPED, SKIPPED]


def test_a_call_that_may_have_killed_its_node_waits_for_its_parents_record(home):
    append(home, CHAIN)
    finished(home, "b", {0: 0})
    [again] = settle(home, home.new_view(lost="b") + home.reconcile())
    assert [(one.start, one.stop) for one in again.message.ranges[1]] == [(0, 1)]
    settle(home, home.new_view() + home.reconcile(c=again.message.ranges[1]))
    assert finished(home, "c", {0: 0}) == [To("c", RecordParents(1, 0, [0]))]
    assert recorded(home, result(0)) == [grant(task(1, crashes=Crashes.RECOVERED))]


def test_a_new_home_learns_which_waiting_calls_have_holders(home):
    append(home, CHAIN)
    finished(home, "b", {0: 0})
    assert settle(home, home.fail_over()) == []
    assert finished(home, "b", {0: 0}) == []
    assert home.read(CancelWaiting(1, 0, 2)) == PROCESSING
    assert settle(home, home.reconcile(b=[TaskRange(0, 0, 2)])) == []
    assert recorded(home, result(0)) == []
    settle(home, home.request(CancelWaiting(1, 0, 2)))
    assert home.codes() == [SUCCEEDED, PROCESSING, CANCELLED]


def test_only_its_holder_cancels_a_call_that_was_granted_ahead(home):
    append(home, CHAIN)
    finished(home, "b", {0: 0})
    assert home.read(CancelWaiting(1, 0, 1)) == PROCESSING
    settle(home, home.request(Release(1, revision=1, cancels=Cancels(queued=0))))
    assert home.codes() == [PROCESSING, WAITING, CANCELLED]
    assert finished(home, "b", {1: 0}) == []
    settle(home, home.request(RecordResults(1, 0, [], [(task(1), CANCELLED)])))
    assert home.codes() == [PROCESSING, CANCELLED, CANCELLED]


def test_a_cancel_spares_a_fused_call_whose_dependant_may_be_running(home):
    parents = {at: [Parent(0, at - 1)] for at in CHAIN}
    graph = chunk(3, parents=parents, pipelined=CHAIN, fused={0: 1})
    settle(home, home.request(Append(1, 0, graph)))
    assert finished(home, "b", {1: 0}) == [grant(task(2), to="b")]
    settle(home, home.request(Release(1, revision=1, cancels=Cancels(queued=0))))
    recorded(home, result(0), result(1), result(2))
    assert home.codes() == [SUCCEEDED] * 3


def test_a_cancel_reaches_a_call_whose_holder_has_died(home):
    append(home, CHAIN)
    finished(home, "b", {0: 0})
    settle(home, home.request(Release(1, revision=1, cancels=Cancels(job=0))))
    settle(home, home.new_view(lost="b") + home.reconcile())
    assert home.codes() == [PROCESSING, CANCELLED, CANCELLED]


@pytest.mark.parametrize("pipelined", [{0: [1]}, {1: [1]}, {3: [0]}, {1: [-1]}, {1: []}])
def test_a_pipelined_parent_must_be_earlier_in_the_chunk(home, pipelined):
    malformed = Append(1, 0, chunk(3, pipelined=pipelined))
    assert home.committed(malformed) == [Refusal("malformed chunk")]


def test_a_retried_call_is_granted_ahead_in_its_new_generation(home):
    append(home, CHAIN)
    recorded(home, replace(result(0), code=FAILED))
    assert home.codes() == [FAILED, SKIPPED, SKIPPED]
    settle(home, home.request(Release(1, revision=1, generation=1)))
    assert finished(home, "b", {0: 0}) == [grant(task(1, generation=1), to="b")]


def test_a_call_that_was_granted_ahead_is_not_granted_again_after_a_retry(home):
    append(home, CHAIN)
    finished(home, "b", {0: 0})
    settle(home, home.request(Release(1, revision=1, generation=1)))
    assert recorded(home, result(0)) == []
    assert home.codes() == [SUCCEEDED, PROCESSING, WAITING]
