"""Values that are too large for a task's record, and too small for a file."""

import os
from contextlib import suppress

import numpy as np
import pytest

import matrix
from matrix.client import access
from matrix.client.session import Session
from matrix.cluster.directory import Directory
from matrix.futures.blobs import Blobs
from matrix.futures.wire import BlobRef
from matrix.home import keys
from tests.conftest import until


@pytest.fixture
def stored_bytes(local):
    with access.require(Directory(local.dir)) as session:
        yield lambda job: sum(
            len(segment)
            for partition in range(session.partitions)
            for _, segment in session.scan(partition, keys.blob(job))
        )


def test_what_tasks_share_is_sent_once_and_each_gets_its_own_copy(pool, monkeypatch):
    sizes, write = [], Blobs.write
    monkeypatch.setattr(Blobs, "write", lambda s, data: sizes.append(len(data)) or write(s, data))

    def spoil(number, nested):
        nested["array"] += number
        return int(nested["array"][0])

    array = np.zeros(20_000)
    futures = [pool.submit(spoil, 10**power, {"array": array}) for power in range(12)]
    assert [future.result() for future in futures] == [10**power for power in range(12)]
    assert sizes == [array.nbytes]
    array[0] = 5
    assert pool.submit(spoil, 1, {"array": array}).result() == 6


@pytest.mark.slow
def test_large_functions_and_values_of_many_parts_travel(pool):
    table = list(range(100_000))
    assert pool.submit(lambda: table[::-1]).result() == table[::-1]
    arrays = [np.full(40_000, number) for number in range(30)]
    assert np.array_equal(pool.submit(list, arrays).result(), arrays)


@pytest.mark.slow
def test_blobs_go_with_their_futures_and_all_at_shutdown(local, stored_bytes):
    with matrix.Executor(local.dir) as pool:
        child = pool.submit(len, pool.submit(bytes.upper, b"x" * 200_000))
        assert child.result() == 200_000
        own = [one.stored for one in pool._job.script._handles if isinstance(one.stored, BlobRef)]
        until(lambda: stored_bytes(pool.job) == sum(blob.size for blob in set(own)))
        kept = pool.submit(bytes, 100_000)
        kept.result()
        assert stored_bytes(pool.job) >= 100_000
        assert pool.submit(len, kept).result() == 100_000
    assert stored_bytes(pool.job) == 0


@pytest.mark.slow
def test_the_stores_shrink_when_an_executor_with_many_blobs_closes():
    def size():
        total = 0
        for path in Directory(cluster.dir).newest().store("n0").iterdir():
            with suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    with matrix.LocalCluster(cores=1) as cluster:
        with matrix.Executor(cluster.dir) as pool:
            futures = [pool.submit(os.urandom, 200_000) for _ in range(100)]
            assert not any(future.exception() for future in futures)
            assert size() > 10_000_000
        until(lambda: size() < 2_000_000)
    assert len({future.result() for future in futures}) == 100


@pytest.mark.slow
def test_with_daemons_of_format_1_every_value_is_a_blob(local, stored_bytes, monkeypatch):
    monkeypatch.setattr(Session, "has_our_format", False)
    array = np.arange(200_000)
    with matrix.Executor(local.dir) as pool:
        negated = pool.submit(np.negative, array)
        assert np.array_equal(pool.submit(np.negative, negated).result(), array)
        assert stored_bytes(pool.job) >= array.nbytes
        assert [len(one) for one in pool.map(bytes, [400_000] * 3, chunksize=2)] == [400_000] * 3
        assert not Directory(local.dir).values(pool.job).exists()
        with pytest.raises(ValueError, match="at most 2 GiB"):
            pool.submit(len, np.zeros(2**31 + 1, dtype=np.uint8)).result()
    assert np.array_equal(negated.result(), -array)


@pytest.mark.slow
def test_a_hundred_megabytes_go_there_and_back_and_cost_no_lease():
    array = np.arange(12_500_000, dtype=np.float64)
    with matrix.LocalCluster(nodes=2, cores=1) as cluster:
        with matrix.Executor(cluster.dir) as pool:
            assert np.array_equal(pool.submit(np.negative, array).result(), -array)
        assert [log.read_text() for log in cluster.dir.glob("epochs/*/n*.log")] == ["", ""]
