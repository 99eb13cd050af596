import asyncio
import os
import subprocess
import sys
import threading

import pytest

from matrix.daemon.epoch import values_of
from matrix.daemon.values import disk
from matrix.model.values import Persist, ValueFile
from matrix.testing import Cluster
from tests.conftest import PATIENCE_S, until

A, B = ValueFile("n0-a", 1), ValueFile("n0-b", 1)


@pytest.fixture
def folder(tmp_path):
    (folder := values_of(tmp_path, 7)).mkdir(parents=True)
    for file in A, B:
        (folder / file.name).write_bytes(b"x")
    return folder


@pytest.fixture
async def values(tmp_path):
    bugs = []
    values = disk.ValueDisk(tmp_path, bugs.append)
    yield values
    values.close()
    assert not bugs


def persist(values, *files):
    answer = asyncio.get_running_loop().create_future()
    values.sync(Persist(1, 7, list(files)), answer.set_result)
    return answer


async def test_files_and_their_folders_are_synced_together(values, folder, tmp_path, monkeypatch):
    synced, together = [], threading.Barrier(5, timeout=30)
    monkeypatch.setattr(disk, "sync", lambda path: (together.wait(), synced.append(path)))
    assert await persist(values, A, B) == {}
    assert set(synced) == {folder / A.name, folder / B.name, folder, folder.parent, tmp_path}


async def test_only_the_file_that_cannot_be_synced_has_an_error(values, folder):
    (folder / B.name).unlink()
    assert await persist(values, A, B) == {
        B.name: f"cannot sync {folder / B.name}: No such file or directory"
    }


async def test_a_discard_does_not_wait_for_stalled_syncs(values, folder, monkeypatch):
    stall = threading.Event()
    monkeypatch.setattr(disk, "sync", lambda path: stall.wait())
    answers = [persist(values, A) for _ in range(disk.SYNCS_AT_ONCE)]
    values.delete(7, [B])
    until(lambda: not (folder / B.name).exists())
    stall.set()
    assert await asyncio.gather(*answers) == [{}] * len(answers)


@pytest.mark.slow
async def test_forget_deletes_a_jobs_values_and_the_next_cluster_all_others(matrix):
    async with Cluster.start(matrix.dir, nodes=1) as cluster:
        await cluster.results(job := await cluster.submit(["true"]))
        for folder in (values_of(matrix.dir, number) for number in (job, 99)):
            folder.mkdir(parents=True)
            (folder / A.name).touch()
        await asyncio.to_thread(matrix, "forget", job)
    assert os.listdir(matrix.dir / "values") == ["99"]
    async with Cluster.start(matrix.dir, nodes=1):
        assert os.listdir(matrix.dir / "values") == []


@pytest.mark.slow
def test_a_shared_cluster_loads_nothing_for_transfers(matrix):
    program = """
import asyncio, sys
from matrix.client.value_files import JobFiles
from matrix.client import access
from matrix.cluster.directory import Directory
from matrix.testing import Cluster

def use():
    with access.require(Directory.find()) as session:
        JobFiles(session, 1).remove_all()

async def main():
    async with Cluster.start(".matrix", nodes=1):
        await asyncio.to_thread(use)

asyncio.run(main())
print(*sys.modules)
"""
    ran = subprocess.check_output([sys.executable, "-c", program], cwd=matrix.cwd, env=matrix.env)
    loaded = {name.removeprefix("matrix.daemon.values.") for name in ran.decode().split()}
    assert "disk" in loaded
    assert not loaded & {"server", "transfers", "copies"}


@pytest.mark.slow
def test_a_sync_that_never_returns_does_not_keep_the_process(tmp_path):
    program = """
import asyncio, pathlib, threading
from matrix.daemon.values import disk
from matrix.model.values import Persist, ValueFile

async def main():
    disk.sync = lambda path: threading.Event().wait()
    values = disk.ValueDisk(pathlib.Path(), print)
    values.sync(Persist(1, 1, [ValueFile("n0-1", 1)]), print)
    values.close()

asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=PATIENCE_S)
