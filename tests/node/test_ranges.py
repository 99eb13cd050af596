from random import Random

import pytest

from matrix.model.records import ANYONE, Lot
from matrix.node.queues import ranges as queue_module
from matrix.node.queues.ranges import LotQueue, position
from matrix.node.queues.run_queue import CHUNKS_KEPT, Share


def tasks(some):
    return [task for lot in some for task in lot.tasks()]


@pytest.mark.parametrize("seed", range(20))
def test_a_queue_keeps_each_task_once_and_in_order_however_it_is_cut(seed, monkeypatch):
    monkeypatch.setattr(queue_module, "BAND_WIDTH", 8)
    random, queue = Random(seed), LotQueue()
    turns = random.choice(([0] * 60, range(1, 61), random.sample(range(1, 61), 60)))
    outside = [
        Lot(at // 30, at % 30, at % 30 + 1, turn=turn, worker=random.choice((*[ANYONE] * 4, 0, 1)))
        for at, turn in enumerate(turns)
    ]
    every = set(outside)
    for _ in range(100):
        random.shuffle(outside)
        queue.add(outside.pop() for _ in range(random.randint(0, len(outside))))
        count, at = random.randint(0, queue.count(ANYONE)), random.randrange(30)
        match random.randrange(5):
            case 0:
                taken = queue.take_last(count)
            case 1:
                taken = queue.take_first(slice(0, count, 2))
            case 2:
                taken = queue.take_sample(count, random)
                assert len(tasks(taken)) == len(taken) == count
            case 3:
                taken = queue.take_where(lambda lot, at=at: position(lot) == at, apart=[at])
                assert len(tasks(taken)) <= 1
            case _:
                taken = [queue.take_from(lot, 2) for lot in list(queue.upcoming({0}))[:1]]
        outside += tasks(taken)
        inside = every - set(outside)
        assert len(queue) == len(inside) == 60 - len(outside)
        if random.random() < 0.3:
            in_order = sorted(inside, key=lambda task: (task.worker, task.turn, position(task)))
            assert tasks(queue.upcoming()) == in_order


@pytest.mark.parametrize(("turn", "kept"), [(0, CHUNKS_KEPT), (1, 50)])
def test_a_job_in_turns_keeps_the_inputs_that_it_will_come_back_to(turn, kept):
    share = Share(1, 0)
    share.queue.add([Lot(0, 0, 1, turn=turn)])
    for chunk in range(50):
        share.keep(chunk, "inputs")
    assert len(share.inputs) == kept
