"""Large values on a disk that is really full."""

import errno

import pytest

from matrix import Executor
from matrix.cluster.directory import Directory
from tests.conftest import until
from tests.futures.stored import files_of_calls

MIB = 1 << 20


@pytest.mark.slow
def test_a_value_that_does_not_fit_fails_its_future_and_nothing_else(cramped):
    def throw(size):
        raise KeyError(bytes(size))

    cramped("up", "--cores", 1)
    with Executor(cramped.dir) as pool:
        folder = Directory(cramped.dir).values(pool.job)
        for too_large in (
            lambda: pool.submit(bytes, 60 * MIB).result(),
            lambda: pool.submit(len, bytes(60 * MIB)).result(),
            lambda: next(pool.map(bytes, [30 * MIB] * 2, chunksize=2)),
        ):
            with pytest.raises(OSError, match=f"60.0 MiB to {folder}: No space left") as raised:
                too_large()
            assert raised.value.errno == errno.ENOSPC
        with pytest.raises(RuntimeError, match=r"a KeyError that cannot be stored.*No space left"):
            pool.submit(throw, 60 * MIB).result()
        assert not files_of_calls(cramped, pool)

        filling = [pool.submit(bytes, MIB) for _ in range(50)]
        assert {type(future.exception()) for future in filling} == {type(None), OSError}
        assert "kept for recording results" in str(filling[-1].exception())
        assert pool.submit(abs, -1).result() == 1
        del filling
        until(lambda: not files_of_calls(cramped, pool))

        # No two of these fit, so the argument that lingers must make room.
        for letter in (b"a", b"b", b"c"):
            future = pool.submit(len, letter * 22 * MIB)
            assert future.result() == 22 * MIB
            until(lambda future=future: not future.is_unrecorded)
