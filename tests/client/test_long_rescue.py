"""A rescue that the test holds up, in daemons of this process."""

import asyncio
import logging
import threading

import pytest

from matrix import Executor
from matrix.client import notices, session, shutdown
from matrix.cluster.directory import Directory
from matrix.daemon.shared import SharedEpoch
from matrix.testing import Cluster
from tests.conftest import PATIENCE_S, until

pytestmark = pytest.mark.slow


@pytest.fixture
def may_rescue(monkeypatch):
    event, real = threading.Event(), SharedEpoch.open_stores

    def open_stores(self, names):
        event.wait(PATIENCE_S)
        return real(self, names)

    monkeypatch.setattr(SharedEpoch, "open_stores", open_stores)
    yield event
    event.set()


async def strand(cluster):
    """Leaves one of three nodes, with no copy of the first partitions."""
    epoch = Directory(cluster.dir).newest()
    await asyncio.gather(*map(cluster.crash, epoch.view().copies[0]))
    await asyncio.to_thread(until, lambda: epoch.view().stranded)


async def test_it_outlasts_every_deadline(tmp_path, may_rescue, monkeypatch, caplog):
    monkeypatch.setattr(session, "PATIENCE_LEASES", 1)
    monkeypatch.setattr(notices, "FIRST_NOTICE_S", 7)
    monkeypatch.setattr(logging.getLogger("matrix.client"), "handlers", [caplog.handler])
    async with Cluster.start(tmp_path / "c", nodes=3, lease_s=1) as cluster:
        job = await cluster.submit(["echo kept"])
        pool = await asyncio.to_thread(Executor, cluster.dir)
        await asyncio.wrap_future(await asyncio.to_thread(pool.submit, abs, 0))
        await strand(cluster)
        results = asyncio.create_task(cluster.results(job))
        mapped = asyncio.create_task(asyncio.to_thread(lambda: sum(pool.map(abs, range(100)))))
        await asyncio.to_thread(until, lambda: "copying the records of" in caplog.text)
        may_rescue.set()
        assert [task.stdout for task in await results] == [b"kept\n"]
        assert await mapped == 4950
        await asyncio.to_thread(pool.shutdown)


async def test_the_cluster_can_be_stopped_during_it_and_started_again(tmp_path, may_rescue):
    async with Cluster.start(tmp_path / "c", nodes=3, lease_s=1) as cluster:
        job = await cluster.submit(["echo kept"])
        await strand(cluster)
        assert await asyncio.to_thread(shutdown.stop, Directory(cluster.dir))
        assert not may_rescue.is_set()
    async with Cluster.start(tmp_path / "c", nodes=3) as cluster:
        assert [task.stdout for task in await cluster.results(job)] == [b"kept\n"]
