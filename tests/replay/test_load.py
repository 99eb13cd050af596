import time

import pytest

from matrix.replay.load import ScratchFiles, compute, spin


def test_a_transfer_larger_than_a_file_goes_round_it_and_leaves_nothing(tmp_path):
    store = ScratchFiles(str(tmp_path), largest_read=10_000, file_bytes=4096)
    assert (store.read(10_000), store.read(5), store.write(10_000)) == (10_000, 5, 10_000)
    assert not list(tmp_path.iterdir())


def test_a_directory_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(OSError, match=r"cannot write in .*gone: No such file"):
        ScratchFiles(str(tmp_path / "gone"), 0).write(1)


def test_computing_is_exact_and_a_busy_wait_uses_the_processor():
    assert compute(25_001) == 25_001
    before = time.thread_time()
    spin(0.02)
    assert time.thread_time() - before >= 0.02
