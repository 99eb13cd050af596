"""The workers of a job that has finished."""

import os

import psutil
import pytest

from matrix import Executor

pytestmark = pytest.mark.slow

_files = []


def write_unflushed(path):
    _files.append(path.open("w"))
    _files[0].write("said")
    return os.getpid()


def test_workers_are_dead_and_their_files_flushed_after_shutdown(local, tmp_path):
    with Executor(local.dir) as pool:
        pid = pool.submit(write_unflushed, tmp_path / "file").result()
    assert not psutil.pid_exists(pid)
    assert (tmp_path / "file").read_text() == "said"
