from random import Random

import pytest

from matrix.model.job import Chunk
from matrix.model.records import TaskRange
from matrix.model.states import NoLane
from matrix.node.queues import ranges as queue_module
from matrix.node.queues.inputs import CHUNKS_KEPT, InputCache
from matrix.node.queues.ranges import RangeQueue, position


def tasks(some):
    return [task for task_range in some for task in task_range.tasks()]


@pytest.mark.parametrize("seed", range(20))
def test_a_queue_keeps_each_task_once_and_in_order_however_it_is_cut(seed, monkeypatch):
    monkeypatch.setattr(queue_module, "BAND_WIDTH", 8)
    random, queue = Random(seed), RangeQueue()
    start_orders = random.choice(([0] * 60, range(1, 61), random.sample(range(1, 61), 60)))
    outside = [
        TaskRange(
            at // 30,
            at % 30,
            at % 30 + 1,
            start_order=start_order,
            lane=random.choice((*[NoLane.ANY_SLOT] * 4, 0, 1)),
        )
        for at, start_order in enumerate(start_orders)
    ]
    every = set(outside)
    for _ in range(100):
        random.shuffle(outside)
        queue.add(outside.pop() for _ in range(random.randint(0, len(outside))))
        count, at = random.randint(0, queue.count(NoLane.ANY_SLOT)), random.randrange(30)
        match random.randrange(5):
            case 0:
                taken = queue.take_last(count)
            case 1:
                taken = queue.take_first(slice(0, count, 2))
            case 2:
                taken = queue.take_sample(count, random)
                assert len(tasks(taken)) == len(taken) == count
            case 3:
                taken = queue.take_where(
                    lambda task_range, at=at: position(task_range) == at, apart=[at]
                )
                assert len(tasks(taken)) <= 1
            case _:
                taken = [
                    queue.take_from(task_range, 2) for task_range in list(queue.upcoming({0}))[:1]
                ]
        outside += tasks(taken)
        inside = every - set(outside)
        assert len(queue) == len(inside) == 60 - len(outside)
        if random.random() < 0.3:
            in_order = sorted(
                inside, key=lambda task: (task.lane, task.start_order, position(task))
            )
            assert tasks(queue.upcoming()) == in_order


@pytest.mark.parametrize(("start_order", "kept"), [(0, CHUNKS_KEPT), (1, 50)])
def test_an_ordered_job_keeps_the_inputs_that_it_will_come_back_to(start_order, kept):
    cache, upcoming = InputCache(), [TaskRange(0, 0, 1, start_order=start_order)]
    for number in range(50):
        cache.put(number, Chunk([(number, number + 1, 1)]), upcoming)
    assert len(cache) == kept
    assert cache.get(0).indexes == [0]
