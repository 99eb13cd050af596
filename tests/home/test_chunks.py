"""A chunk's home grants tasks, records their results, and sends counts to the job's home."""

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home.counts import PACE_S
from matrix.model.outcome import Caveats, KilledProcesses
from matrix.model.records import Assignment, Cancels, ChunkCounts, TaskRange
from matrix.model.requests import PollResults, PutChunks, PutCounts, RecordResults, Release
from matrix.model.states import StateCode
from tests.home.harness import DONE, chunk, counts, grant, put_counts, record, result, task

PUT = PutChunks(1, {0: chunk(3)})
ALL = TaskRange(0, 0, 3)


def test_a_chunk_is_inert_until_it_is_released(home):
    assert home.committed(PUT) == [DONE]
    assert home.fail_over() == []
    assert home.reconcile() == []
    assert home.commit() == []

    assert home.committed(Release(1)) == [grant(ALL), DONE]


def test_tasks_are_granted_only_after_the_release_is_committed(home):
    home.given(PUT)
    assert home.request(Release(1)) == []
    assert home.commit() == [grant(ALL), DONE]


def test_a_repeated_chunk_or_release_changes_nothing(home):
    home.given(PUT, Release(1), record(result(0)))
    assert home.committed(PUT) == [DONE]
    assert home.committed(Release(1)) == [DONE]
    assert home.codes() == [StateCode.SUCCEEDED, StateCode.PROCESSING, StateCode.PROCESSING]


def test_one_release_grants_all_of_the_jobs_chunks_in_the_partition(home):
    home.given(PutChunks(1, {0: chunk(3), 4: chunk(2)}))
    assert home.committed(Release(1)) == [grant(ALL, TaskRange(4, 0, 2)), DONE]


def test_an_entry_node_is_granted_the_tasks(home):
    home.given(PUT)
    assert home.committed(Release(1, entry="b")) == [grant(ALL, to="b"), DONE]


def test_the_home_keeps_the_tasks_of_an_entry_node_that_is_not_a_member(home):
    home.given(PUT)
    assert home.committed(Release(1, entry="gone")) == [grant(ALL), DONE]


def test_ordered_tasks_go_round_the_nodes_by_their_start_order(home):
    home.given(PutChunks(1, {0: chunk(3, start_orders=[3, 1, 2])}))
    release = Release(1, assignment=Assignment("steal", 3, {"a": 1, "b": 1}))
    assert home.committed(release) == [
        grant(task(0, start_order=3), task(1, start_order=1)),
        grant(task(2, start_order=2), to="b"),
        DONE,
    ]


def test_a_block_distribution_binds_tasks_to_lanes_unless_their_node_is_gone(home):
    home.given(PutChunks(1, {0: chunk(4, start_orders=[1, 2, 3, 4])}))
    release = Release(1, assignment=Assignment("block", 4, {"b": 1, "gone": 1}))
    assert home.committed(release) == [
        grant(task(0, start_order=1, lane=0), task(1, start_order=2, lane=0), to="b"),
        grant(task(2, start_order=3), task(3, start_order=4)),
        DONE,
    ]


def test_counts_go_to_the_jobs_home_after_the_results_are_committed(home):
    home.given(PUT, Release(1))
    assert home.request(record(result(0), result(2, StateCode.FAILED))) == []
    assert home.commit() == [counts(2, size=3, batches=1, succeeded=1, failed=1), DONE]


def test_the_first_result_of_a_task_wins(home):
    home.given(PUT, Release(1), record(result(0)))
    assert home.committed(record(result(0))) == [DONE]
    assert home.committed(record(result(0, StateCode.FAILED, node="b"))) == [DONE]
    assert home.read(PollResults(1, 0, -1, 0)).batches == [msgpack.encode([result(0)])]


def test_a_result_of_a_task_that_does_not_exist_is_ignored(home):
    home.given(PUT, Release(1))
    assert home.committed(record(result(3))) == [DONE]
    assert home.committed(record(result(1), chunk=1)) == [DONE]


def test_the_counts_say_how_many_results_have_caveats(home):
    def with_caveats(offset, caveats):
        return replace(result(offset), outcome=replace(result(offset).outcome, caveats=caveats))

    killed = with_caveats(0, Caveats(KilledProcesses(2, (b"sleep 9",)), ("niceness",)))
    home.given(PUT, Release(1), record(killed))
    assert home.committed(record(killed, with_caveats(1, Caveats(unmet=("niceness",))))) == [
        counts(3, size=3, batches=2, succeeded=2, with_killed=1, with_unmet=2),
        DONE,
    ]


def test_a_holder_closes_cancelled_tasks_without_results(home):
    home.given(PUT, Release(1), record(result(0)))
    closed = RecordResults(1, 0, [], [(ALL, StateCode.CANCELLED)])
    assert home.committed(closed) == [counts(3, size=3, batches=1, succeeded=1, cancelled=2), DONE]


def test_a_retry_grants_what_did_not_succeed_and_ignores_results_of_the_old_generation(home):
    home.given(PUT, Release(1), record(result(0), result(1, StateCode.FAILED)))
    assert home.committed(Release(1, revision=1, generation=1)) == [
        counts(3, size=3, generation=1, batches=1, succeeded=1),
        grant(task(1, generation=1, attempts=1)),
        DONE,
    ]
    assert home.committed(record(result(1, StateCode.FAILED))) == [DONE]

    # Task 2 was still running, and so stays in generation 0.
    assert home.committed(record(result(1, generation=1), result(2))) == [
        counts(4, size=3, generation=1, batches=2, succeeded=3),
        DONE,
    ]


def test_a_release_that_arrives_after_a_later_one_is_ignored(home):
    home.given(PUT, Release(1, revision=1, after_state="closed"))
    assert home.committed(Release(1, revision=0)) == [DONE]


def test_a_cancel_in_a_release_leaves_held_tasks_to_their_holder(home):
    home.given(PUT, Release(1))
    assert home.committed(Release(1, revision=1, cancels=Cancels(job=0))) == [DONE]
    assert home.codes() == [StateCode.PROCESSING] * 3


def test_counts_gather_behind_the_unanswered_ones_and_only_the_latest_are_sent(home):
    home.given(PUT, Release(1))
    home.acknowledges = False
    first = put_counts(2, size=3, batches=1, succeeded=1)
    assert home.committed(record(result(0))) == [counts(2, size=3, batches=1, succeeded=1), DONE]
    assert home.committed(record(result(1))) == [DONE]
    assert home.committed(record(result(2))) == [DONE]
    assert home.answer(first, None) == [counts(4, size=3, batches=3, succeeded=3)]


def test_a_large_cluster_sends_the_counts_of_several_chunks_together(home):
    home.peers.is_large = True
    home.given(PutChunks(1, {0: chunk(1), 4: chunk(1)}), Release(1))
    assert home.committed(record(result(0))) == [DONE]
    assert home.committed(record(result(0), chunk=4)) == [DONE]
    [sent] = home.advance(2 * PACE_S)
    both = [ChunkCounts(number, 2, batches=1, succeeded=1, size=1) for number in (0, 4)]
    assert sent.request == PutCounts(1, both)


def test_a_new_primary_sends_counts_again_until_the_jobs_home_has_the_final_ones(home):
    home.acknowledges = False
    home.given(PUT, Release(1), record(result(0), result(1), result(2)))
    final = counts(2, size=3, batches=1, succeeded=3)
    assert home.fail_over() == []
    assert home.commit() == [final]

    assert home.answer(final.request, None) == []
    assert home.commit() == []
    assert home.fail_over() == []
    assert home.commit() == []
