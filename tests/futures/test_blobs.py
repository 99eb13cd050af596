import gc

import numpy as np
import pytest

import matrix
from matrix.client import access
from matrix.cluster.directory import Directory
from matrix.futures.blobs import Blobs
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

    array = np.zeros(400_000)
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
        child = pool.submit(len, pool.submit(bytes.upper, b"x" * 2_000_000))
        assert child.result() == 2_000_000
        del child
        gc.collect()
        until(lambda: stored_bytes(pool.job) == 0)
        kept = pool.submit(bytes, 100_000)
        kept.result()
        assert stored_bytes(pool.job) >= 100_000
        assert pool.submit(len, kept).result() == 100_000
    assert stored_bytes(pool.job) == 0


def test_a_value_beyond_the_limit_is_refused(pool):
    untouched = np.zeros(2**31 + 1, dtype=np.uint8)
    with pytest.raises(ValueError, match="at most 2 GiB"):
        pool.submit(len, untouched).result()


@pytest.mark.slow
def test_a_hundred_megabytes_go_there_and_back_and_cost_no_lease():
    array = np.arange(12_500_000, dtype=np.float64)
    with matrix.LocalCluster(nodes=2, cores=1) as cluster:
        with matrix.Executor(cluster.dir) as pool:
            assert np.array_equal(pool.submit(np.negative, array).result(), -array)
        assert [log.read_text() for log in cluster.dir.glob("epochs/*/n*.log")] == ["", ""]
