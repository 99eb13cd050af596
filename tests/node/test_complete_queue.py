"""The complete queue of node `a`, one event at a time: what it persists, deletes and records."""

from types import SimpleNamespace

from msgspec.structs import replace

from matrix.model.peer_messages import Grant, ParentsFinished
from matrix.model.settings import ClusterSettings
from matrix.model.states import StateCode
from matrix.model.values import Discard, Persist, Repair, ValueFile
from matrix.node.queues.complete import (
    MAX_FILE_BYTES,
    REPEATED_BYTES,
    SLOWEST_PACE_S,
    CompleteQueue,
)
from matrix.node.queues.inputs import InputCache
from matrix.node.queues.outgoing import OutgoingGrants
from matrix.node.queues.result_batch import BATCH_BYTES
from matrix.node.values import NodeValues
from tests.home.harness import NODES, Ask, RecordingPeers, To, chunk, member, record, result, task

CHAIN = {1: [0], 2: [1]}


class Holder:
    def __init__(self, pipelined=CHAIN, dropped=(), *, is_shared=True):
        self.peers = RecordingPeers(ClusterSettings(is_shared=is_shared), tuple(map(member, NODES)))
        self.values = NodeValues(self.peers)
        self.complete = CompleteQueue(self.peers, self.values)
        self.requeued = []
        queues = SimpleNamespace(add=lambda job, ranges: self.requeued.extend(ranges))
        self.outgoing = OutgoingGrants(self.peers, queues, self.complete)
        (cache := InputCache()).put(
            0, chunk(4, pipelined=pipelined, dropped=frozenset(dropped)), ()
        )
        self.inputs = cache.get(0)

    def turn(self):
        """All that leaves the node, but for announcements."""
        self.outgoing.act()
        self.complete.flush()
        sent, self.peers.output = self.peers.output, []
        self.announced = [one.message for one in sent if _is_announcement(one)]
        return [*self.values.take_orders(), *(one for one in sent if not _is_announcement(one))]

    def finish(self, done):
        self.complete.add(1, 0, done, self.inputs)
        self.complete.hurry()
        return self.turn()

    def persisted(self, order, errors=()):
        self.values.on_persisted(order, dict(errors))
        return self.turn()

    def recorded(self):
        self.peers.unanswered.pop(0)[1](None)
        return self.turn()

    def wait(self, seconds):
        self.peers.clock.advance(self.peers.clock.now + seconds)
        return self.turn()


def _is_announcement(sent):
    return isinstance(sent, To) and isinstance(sent.message, ParentsFinished)


def file(offset, size=9):
    return ValueFile(f"a-{offset}", size)


def large(offset, size=9, **fields):
    plain = result(offset)
    outcome = replace(plain.outcome, value=b"%d" % offset, value_file=file(offset, size), **fields)
    return replace(plain, outcome=outcome)


def recording(*results):
    return Ask(1, record(*results))


def test_a_result_is_recorded_only_after_its_file_is_persisted_and_in_order():
    node = Holder()
    assert node.finish(large(0)) == [Persist(0, 1, [file(0)])]
    assert node.announced == [ParentsFinished(1, 0, {0: file(0)})]
    assert node.finish(result(1)) == []
    assert node.persisted(0) == [recording(large(0))]
    assert node.recorded() == [recording(result(1))]


def test_a_dependant_is_given_its_parents_value_until_that_is_recorded():
    node = Holder()
    node.finish(large(0))
    node.persisted(0)
    assert node.complete.parents.values_for(1, task(1)) == {0: b"0"}
    assert node.complete.parents.values_for(1, task(2)) is None
    node.recorded()
    assert node.complete.parents.values_for(1, task(1)) is None


def test_dropped_values_are_deleted_unpersisted_and_recorded_with_their_dependants():
    node = Holder(dropped=(0, 1))
    assert node.finish(large(0)) == []
    assert node.finish(large(1)) == [Discard(1, [file(0)])]
    assert node.finish(large(2)) == [Discard(1, [file(1)]), Persist(0, 1, [file(2)])]
    assert node.persisted(0) == [recording(result(0), result(1), large(2))]


def test_a_dropped_value_stays_until_the_last_of_its_dependants_has_finished():
    node = Holder({1: [0], 2: [0], 3: [1, 2]}, dropped=(0, 1, 2))
    assert node.finish(large(0)) + node.finish(large(1)) == []
    assert node.finish(large(2)) == [Discard(1, [file(0)])]


def test_a_dropped_value_is_recorded_within_the_slowest_pace_and_then_left_to_the_client():
    node = Holder(dropped=(0, 1))
    assert node.finish(large(0)) + node.wait(SLOWEST_PACE_S / 2) == []
    assert node.wait(SLOWEST_PACE_S) == [Persist(0, 1, [file(0)])]
    assert node.finish(large(1)) == []


def test_a_batch_with_a_deleted_value_is_never_split():
    node = Holder(dropped=(0,))
    loud = replace(result(3), outcome=replace(result(3).outcome, stdout=bytes(BATCH_BYTES)))
    for done in (large(0), loud, result(1)):
        node.complete.add(1, 0, done, node.inputs)
    assert node.turn() == [Discard(1, [file(0)]), recording(result(0), loud, result(1))]


def test_a_value_that_cannot_be_persisted_fails_its_task_and_says_why():
    node = Holder()
    node.finish(large(0))
    discard, asked = node.persisted(0, {"a-0": "the disk is full"})
    [failed] = asked.request.results
    assert discard == Discard(1, [file(0)])
    assert (failed.code, failed.outcome.reason) == (StateCode.FAILED, "output")
    assert failed.outcome.value is failed.outcome.value_file is None
    assert failed.more_output == (
        (b"", b"matrix: the result could not be kept: the disk is full\n"),
    )


def test_the_node_starts_nothing_while_files_pile_up_behind_a_slow_disk():
    node = Holder()
    node.finish(large(0))
    node.finish(large(1, MAX_FILE_BYTES))
    assert not node.complete.is_full
    node.finish(large(2))
    assert node.complete.is_full
    node.persisted(0)
    assert not node.complete.is_full


def test_a_pipelined_task_leaves_only_once_its_parent_is_recorded():
    node, grant = Holder(dropped=(0,)), Grant({1: [task(1)]})
    node.finish(large(0))
    node.outgoing.send("b", grant)
    assert node.turn() == [Persist(0, 1, [file(0)])]
    assert node.persisted(0) == [recording(large(0))]
    assert list(node.outgoing.held()) == [(1, task(1))]
    assert node.recorded() == [To("b", grant)]


def test_a_task_that_was_waiting_to_leave_stays_in_a_new_view():
    node = Holder()
    node.finish(result(0))
    node.outgoing.send("b", Grant({1: [task(1)]}))
    node.outgoing.on_view()
    assert node.requeued == [task(1)]
    assert node.recorded() == []


def test_a_file_counts_as_moved_once_and_never_on_the_node_that_wrote_it():
    values, theirs = Holder().values, ValueFile("b-0", 5)
    assert values.count_moved([file(0), theirs, ValueFile("client-1", 2)]) == 7
    assert values.count_moved([theirs]) == 0
    assert values.moved_bytes == 7


def test_without_a_shared_directory_a_node_is_needed_until_it_has_repaired_as_draining():
    node = Holder(is_shared=False)
    node.values.on_view()
    assert node.turn() == [Repair(1)]
    node.values.on_repaired(1)
    assert node.values.is_needed

    view = node.peers.view
    node.peers.view = replace(view, number=2, members=view.members_after([], {"a"}, []))
    node.values.on_view()
    assert (node.turn(), node.values.is_needed) == ([Repair(2)], True)
    node.values.on_repaired(2)
    assert not node.values.is_needed


def test_with_a_shared_directory_no_node_is_needed_for_its_files():
    node = Holder()
    node.values.on_view()
    assert (node.turn(), node.values.is_needed) == ([], False)


def test_a_value_that_went_on_in_memory_frees_its_parent_and_is_never_announced():
    node = Holder(dropped=(0, 1, 2))
    node.finish(large(0))
    node.complete.add(1, 0, result(1), node.inputs, is_passed_on=True)
    assert node.turn() == [Discard(1, [file(0)])]
    assert node.announced == []


def test_a_value_that_many_dependants_would_each_be_sent_is_recorded_instead():
    node, plain = Holder({1: [0], 2: [0], 3: [0]}, dropped=(0,)), result(0)
    bulky = replace(plain, outcome=replace(plain.outcome, value=bytes(REPEATED_BYTES // 2)))
    node.complete.add(1, 0, bulky, node.inputs)
    assert node.turn() == [recording(bulky)]
    assert node.announced == []


def test_the_file_of_another_nodes_piece_is_not_persisted_again():
    done = large(0)
    done = replace(done, outcome=replace(done.outcome, value_file=ValueFile("b-0", 9)))
    assert Holder().finish(done) == [recording(done)]
