"""A request that makes no sense is refused, and leaves nothing behind."""

import pytest
from msgspec import msgpack

from matrix.model.estimate import Estimate
from matrix.model.job import CHUNK_TASKS, Chunk
from matrix.model.node_requests import Stop
from matrix.model.requests import Append, Cancel, Close, NewJob, Page, PutChunks, Retry, Scan
from tests.home.harness import Answer, Refusal, chunk

NOT_REQUESTS = {
    "empty": b"",
    "not MessagePack": b"\xc1",
    "truncated": msgpack.encode(Retry(1))[:-1],
    "unknown tag": msgpack.encode(["Frobnicate", 1]),
    "for a node": msgpack.encode(Stop()),
    "missing field": msgpack.encode(["Retry"]),
    "wrong type": msgpack.encode(Retry("1")),
    "negative id": msgpack.encode(Retry(-1)),
    "id too large for a key": msgpack.encode(Retry(1 << 32)),
    "a huge list that is not there": b"\x92\xa7GetMany\xdd\xff\xff\xff\xff\x00",
    "not UTF-8": msgpack.encode(NewJob("x")).replace(b"x", b"\xff"),
}
NOT_CHUNKS = {
    "no ranges": Chunk([]),
    "empty range": Chunk([(3, 3, 1)]),
    "step 0": Chunk([(0, 3, 0)]),
    "too many tasks": chunk(CHUNK_TASKS + 1),
    "far too many tasks": chunk(1 << 62),
    "too few rows": chunk(2, rows=[[b"x"]]),
    "too few start orders": chunk(2, start_orders=[1]),
    "too few estimates": chunk(3, estimates=[Estimate(1)] * 2),
    "too few spec ids": chunk(2, spec_ids=[0]),
    "a parent after its dependant": chunk(2, pipelined={0: [1]}),
    "pipelined on nothing": chunk(2, pipelined={1: []}),
    "fused but not pipelined": chunk(2, fused={0: 1}),
}


def assert_empty(home):
    assert home.committed(Scan(b""), partition=1) == [Answer(Page([], None))]


@pytest.mark.parametrize("body", NOT_REQUESTS.values(), ids=NOT_REQUESTS)
def test_a_malformed_request_is_refused(home, body):
    [refusal] = home.committed(body, partition=1)
    assert refusal.reason.startswith("malformed request: ")
    assert_empty(home)


@pytest.mark.parametrize("bad", NOT_CHUNKS.values(), ids=NOT_CHUNKS)
def test_a_malformed_chunk_is_refused_with_those_that_came_with_it(home, bad):
    assert home.committed(PutChunks(1, {0: chunk(1), 4: bad})) == [Refusal("malformed chunk")]
    assert home.committed(Append(1, 0, bad)) == [Refusal("malformed chunk")]
    assert_empty(home)


@pytest.mark.parametrize("order", [Cancel(1), Retry(1), Close(1, 0)], ids=repr)
def test_a_job_that_does_not_exist_cannot_be_changed(home, order):
    assert home.committed(order) == [Refusal("there is no job 1")]
    assert_empty(home)


def test_only_the_catalogue_gives_out_ids(home):
    assert home.committed(NewJob(None), partition=1) == [
        Refusal("this partition is not the catalogue")
    ]
    assert_empty(home)
