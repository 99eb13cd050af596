"""Graphs with large values, on the production scheduler in virtual time."""

import pytest

from matrix.model.states import StateCode
from matrix.simulation.fabric.chaos import node_of
from matrix.simulation.fabric.values.graph_run import GraphRun
from matrix.simulation.fabric.values.graphs import CallGraph, PlannedCall, chain, fan_out, tree

LARGE = 25_000_000


def run_of(edges, seconds=0.01, size=LARGE, nodes=8, cores=2, chunk=1024, **options):
    read = {parent for parents in edges for parent in parents}
    calls = [
        PlannedCall(each, seconds, size, is_kept=n not in read) for n, each in enumerate(edges)
    ]
    return GraphRun(CallGraph(calls, [chunk]), [node_of(cores)] * nodes, partitions=8, **options)


def depth_first_tree(leaves):
    edges = []

    def add(count):
        edges.append((add(count // 2), add(count // 2)) if count > 1 else ())
        return len(edges) - 1

    add(leaves)
    return edges


def moved(run):
    return run.fabric.network.links.moved


def nodes_used(run):
    return {process.node for process, _ in run.checker.history[run.ledger.job]}


def test_only_the_last_value_of_a_chain_leaves_its_node():
    run = run_of(chain(20))
    run.finish()
    assert moved(run) == {"persist": LARGE}
    assert len(run.fabric.values.disks.existing()) == 1


def test_a_chain_of_several_chunks_stays_with_its_values():
    run = run_of(chain(12), chunk=3)
    run.finish()
    assert len(nodes_used(run)) == 1


def test_the_nodes_count_the_bytes_that_they_read_from_the_directory():
    run = run_of(tree(16), seconds=0.5)
    run.finish()
    assert run.executor.moved_bytes == moved(run)["read"] > 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", [tree, depth_first_tree])
def test_thieves_take_whole_subtrees(shape, seed):
    run = run_of(shape(32), seed=seed)
    run.finish()
    assert moved(run)["read"] == LARGE * (len(nodes_used(run)) - 1) > 0


def test_quick_leaves_with_large_values_stay_together():
    run = run_of(depth_first_tree(8), seconds=0.002)
    run.finish()
    assert len(nodes_used(run)) == 1


@pytest.mark.parametrize("size", [0, LARGE])
def test_slow_leaves_are_spread_whatever_they_return(size):
    run = run_of([*[()] * 16, tuple(range(16))], seconds=5.0, size=size)
    assert run.finish() < 3 * 5.0  # The leaves all at once, and then their dependant.


def test_a_burst_of_quick_readers_stays_with_its_slow_parent():
    calls = [PlannedCall((), 0.5, LARGE), *[PlannedCall((0,), 0.0001, 0, is_kept=True)] * 16]
    run = GraphRun(CallGraph(calls, [1024]), [node_of(2)] * 8, partitions=8)
    run.finish()
    assert not moved(run)["read"]


def test_slow_readers_of_one_value_are_spread():
    run = run_of(fan_out(64), seconds=1.0)
    assert run.finish() < 7.0


def test_calls_that_read_the_same_two_values_meet_on_one_node():
    run = run_of([(), (), (0, 1), (0, 1)], seconds=0.01, chunk=1, cores=2, seed=1)
    run.finish()
    assert moved(run)["read"] == LARGE


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("starts", [5, 20, 30])
def test_every_value_is_right_although_a_busy_node_dies_with_its_disk(is_shared, starts):
    run = run_of(tree(16), seconds=0.3, nodes=4, is_shared=is_shared)
    run.world.run_while(lambda: run.ledger.starts.total() < starts)
    run.fabric.kill(run.fabric.hosts[run.checker.running[-1].node], loses_disk=True)
    run.finish()
    assert set(run.ledger.codes.values()) == {StateCode.SUCCEEDED}
    assert run.ledger.starts.total() > 31


def written(run):
    return sum(product.file is not None for product in run.ledger.recorded.values())


@pytest.mark.parametrize("edges", [tree(64), depth_first_tree(64)], ids=["by level", "depth first"])
def test_a_quick_tree_writes_few_of_its_values_and_still_uses_both_cores(edges):
    run = run_of(edges, seconds=0.004, nodes=1)
    run.finish()
    assert written(run) < len(edges) / 5
    assert len({process.slot.cpu_ids for process, _ in run.checker.history[run.ledger.job]}) == 2


def test_slow_calls_are_not_fused():
    run = run_of(edges := tree(8), seconds=0.3, nodes=1)
    run.finish()
    assert written(run) == len(edges)


def test_a_worker_gives_back_the_leaves_that_it_has_no_time_for():
    calls = [
        PlannedCall(parents, 0.001 if n < 6 else 0.2, LARGE, is_kept=n == 62)
        for n, parents in enumerate(tree(32))
    ]
    run = GraphRun(CallGraph(calls, [1024]), [node_of(2)], partitions=8)
    assert run.finish() < 0.7 * sum(call.seconds for call in calls)
    assert set(run.ledger.starts.values()) == {1}


@pytest.mark.slow
def test_a_thief_pays_once_for_a_value_that_many_tasks_share():
    model = PlannedCall((), 0.01, 500_000_000)
    uses = [PlannedCall((0,), 0.02, 0, is_kept=True)] * 3000
    run = GraphRun(CallGraph([model, *uses], [1024]), [node_of(2)] * 4, partitions=8)
    assert run.finish() < 0.4 * 3000 * 0.02 / 2
    assert moved(run)["read"] == 3 * model.size
