import random

from msgspec import msgpack

from matrix.model.compression import deflated, inflated


def test_tasks_that_repeat_each_other_shrink_and_come_back_whole():
    encoded = msgpack.encode([[b"simulate", b"--seed", b"%d" % seed] for seed in range(1024)])
    stored = deflated(encoded, 1024)
    assert len(stored) < len(encoded) / 5
    assert inflated(stored) == encoded


def test_few_or_large_tasks_are_stored_as_they_are():
    for rows in ([bytes(100)], [random.Random(0).randbytes(2000)] * 100):
        encoded = msgpack.encode(rows)
        assert deflated(encoded, len(rows)) == inflated(encoded) == encoded
