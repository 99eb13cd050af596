import graphlib
import random

import pytest

from matrix.formats.graphs import Cycle, GraphTask, chunk_graph, running_order
from matrix.model.job import CHUNK_BYTES, CHUNK_TASKS


@pytest.mark.parametrize("seed", range(3))
def test_an_order_or_a_cycle_is_found_exactly_when_graphlib_finds_one(seed):
    draw = random.Random(seed)
    for _ in range(200):
        parents = [draw.sample(range(7), draw.choice((0, 0, 1, 2))) for _ in range(7)]
        try:
            graphlib.TopologicalSorter(dict(enumerate(parents))).prepare()
        except graphlib.CycleError:
            with pytest.raises(Cycle) as raised:
                running_order(parents)
            ring = raised.value.places
            assert all(ring[at] in parents[ring[at - 1]] for at in range(len(ring)))
        else:
            order = running_order(parents)
            assert sorted(order) == list(range(7))
            assert all(order.index(p) < order.index(c) for c in order for p in parents[c])


def test_a_deep_chain_needs_no_stack_and_a_right_order_is_kept():
    depth = 50_000
    assert running_order([[at + 1] for at in range(depth)] + [[]]) == list(range(depth, -1, -1))
    assert running_order([[], [], [1, 0], [0]]) == [0, 1, 2, 3]


def test_chunks_end_at_a_new_spec_or_a_limit_and_edges_still_meet_their_tasks():
    tasks = [GraphTask([], [b"x"]) for _ in range(CHUNK_TASKS + 1)]
    tasks[0] = GraphTask([CHUNK_TASKS + 2], [b"x"])
    tasks += [GraphTask([0, CHUNK_TASKS], [b"x" * CHUNK_BYTES], 1), GraphTask([], [b"x"], 1)]
    chunks = list(chunk_graph(tasks))
    assert [(len(one), one.spec_id) for one in chunks] == [(CHUNK_TASKS, 0), (1, 0), (1, 1), (1, 1)]
    edges = {
        chunk.all_indexes()[offset]: [chunks[p.chunk].all_indexes()[p.offset] for p in parents]
        for chunk in chunks
        for offset, parents in chunk.parents.items()
    }
    assert edges == {1: [CHUNK_TASKS + 3], CHUNK_TASKS + 2: [1, CHUNK_TASKS + 1]}
