"""The arithmetic of amounts with shares of GPUs."""

from fractions import Fraction
from random import Random

import pytest
from msgspec import msgpack

from matrix.client.submit.fit import misfit
from matrix.formats.units import parse_gpu_amount
from matrix.model.gpu_shares import WHOLE, GpuShare, as_decimal
from matrix.model.resources import CORES, GPUS, MEMORY, Amount, Demand
from matrix.model.settings import NodeSettings
from matrix.node.local.slots import SlotAllocator


def task(gpus, **fields):
    return Demand(per_node=Amount.of_gpus(parse_gpu_amount(str(gpus))), **fields)


def test_n_shares_of_one_nth_fit_a_device_and_no_more():
    node = Amount({CORES: 2000, GPUS: 1})
    assert [task(1 / n).at_once([node]) for n in range(1, 1001)] == list(range(1, 1001))


@pytest.mark.parametrize(
    ("gpus", "cores", "at_once"),
    [(0.33, 99, 9), (0.3334, 99, 6), (0.6, 99, 3), (0.25, 99, 12), (0.25, 10, 10), (2.0, 99, 1)],
)
def test_tasks_at_once_are_counted_by_device_and_bounded_by_cores(gpus, cores, at_once):
    nodes = [Amount({CORES: cores, GPUS: 3}), Amount({CORES: 99})]
    assert task(gpus).at_once(nodes) == at_once


def test_ranks_need_the_share_on_each_of_their_nodes():
    demand, plain = task(0.5, ranks=4), Amount({CORES: 2})
    with_gpu = plain.with_count(GPUS, 1)
    assert demand.fits([with_gpu, with_gpu])
    assert not demand.fits([with_gpu, plain, plain])


def test_a_misfit_names_the_share():
    demand = task(0.25, memory_bytes=1 << 30)
    nodes = [Amount({CORES: 1, MEMORY: 1 << 30}), Amount({CORES: 1, GPUS: 1})]
    assert "needs 0.25 of a GPU, and no node has a GPU" in misfit(demand, nodes[:1])[0]
    assert "1G of memory and 0.25 of a GPU together" in misfit(demand, nodes)[0]


def test_a_share_is_printed_no_larger_than_it_is():
    shares = (Fraction(2, 3), Fraction(1, 4), Fraction(1, 1000), 1, 10)
    printed = [as_decimal(Amount.of_gpus(share).gpu_parts) for share in shares]
    assert printed == ["0.666666", "0.25", "0.001", "1", "10"]


def test_whole_gpus_are_in_the_one_field_that_the_first_release_has():
    assert msgpack.decode(msgpack.encode(Amount.of_gpus(2)))[0] == {GPUS: 2}
    assert msgpack.decode(msgpack.encode([{GPUS: 2}]), type=Amount) == Amount.of_gpus(2)


def test_a_room_that_is_overdrawn_has_no_place_for_a_share():
    room = Amount({GPUS: 0}, (GpuShare(WHOLE // 2, "0"),))
    quarter = task(0.25).per_node
    assert (room // quarter, (room - Amount.of_gpus(1)) // quarter) == (2, 0)


def test_the_books_agree_with_a_sum_of_fractions_for_each_device():
    random, ids = Random(1), ("a", "b", "c")
    node = NodeSettings(capacity=Amount({CORES: 99, GPUS: 3}), gpu_ids=ids)
    allocator, taken = SlotAllocator(node), {}
    for _ in range(3000):
        if taken and random.random() < 0.35:
            allocator.release(slot := random.choice(list(taken)))
            del taken[slot]
        left = {gpu: 1 - sum(n for s, n in taken.items() if gpu in s.gpu_ids) for gpu in ids}
        share = Fraction(random.choice(("1", "1/2", "1/3", "2/3", "1/7", "0.1", "0.6")))
        need = task(share).need(1, node.capacity)
        assert allocator.free // need == sum(room // share for room in left.values())
        if allocator.free // need:
            taken[slot := allocator.take(need)] = share
            assert left[slot.gpu_ids[0]] == min(room for room in left.values() if room >= share)
    for slot in taken:
        allocator.release(slot)
    assert allocator.free == node.capacity
