"""Real engines whose stores block in a read, or are full."""

import asyncio
import errno
import threading

import pytest

from novht import Store
from novht.errors import StoreFull
from tests.conftest import until
from zht import Client, Key, first_view, storage
from zht.effects import Timing
from zht.engine import Engine


class Table:
    """Each engine has a thread and a loop of its own, as in a process of its own."""

    def __init__(self, tmp_path, size, **options):
        self.key, self.engines, self.replicas, self.errors = Key.generate(), {}, {}, []
        self._listening = threading.Barrier(size)
        self._threads = [
            threading.Thread(target=asyncio.run, args=[self._serve(tmp_path / name, options)])
            for name in "abc"[:size]
        ]
        self._ends = []

    async def _serve(self, path, options):
        engine = Engine(path, self.key, host="127.0.0.1", name=path.name, **options)
        self.engines[path.name] = engine
        self._ends.append((asyncio.get_running_loop(), engine.halt))
        self._listening.wait()
        view = first_view([one.member for _, one in sorted(self.engines.items())], partitions=1)
        replica = self.replicas[path.name] = engine.replica(view)
        try:
            await engine.run(replica, replica.start, engine.perform)
        except StoreFull as error:
            self.errors.append(error)
        finally:
            engine.close()

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        until(lambda: len(self.replicas) == len(self._threads))
        self.client = Client(self.engines["a"].member.address, self.key)
        return self

    def __exit__(self, *_):
        self.client.close()
        for loop, halt in self._ends:
            if not loop.is_closed():
                loop.call_soon_threadsafe(halt)
        for thread in self._threads:
            thread.join()


def test_leases_go_on_while_a_handler_waits_for_a_read(tmp_path, monkeypatch):
    is_blocked, may_go_on, get = threading.Event(), threading.Event(), Store.get

    def slow_get(store, key):
        if key.endswith(b"cold"):
            is_blocked.set()
            may_go_on.wait()
        return get(store, key)

    with Table(tmp_path, 2, timing=Timing(lease_s=2)) as table:
        table.client.insert(b"cold", b"value")
        primary = table.client.view.copies[0][0]
        monkeypatch.setattr(Store, "get", slow_get)
        try:
            answer = table.client.pipelined.lookup(b"cold")
            is_blocked.wait()
            leases = [replica.membership.leases for replica in table.replicas.values()]
            later = max(one.until for one in leases) + 2
            until(lambda: all(one.until > later for one in leases), "a whole further lease")
            assert list(table.replicas["a"].membership.health().worst) == [primary]
            assert not answer.done()
        finally:
            may_go_on.set()
        assert answer.result() == b"value"
        assert table.client.view.number == 1


@pytest.fixture
def disk(monkeypatch):
    """`disk["refuses"]` has the methods of Store that find no space. `disk["refused"]` counts."""
    state = {"refuses": set(), "refused": 0}

    def refusing(name, original):
        def method(*arguments, **options):
            if name in state["refuses"]:
                state["refused"] += 1
                raise StoreFull("no space") from OSError(errno.ENOSPC, "no space")
            return original(*arguments, **options)

        return method

    for name in ("__init__", "_commit"):
        monkeypatch.setattr(Store, name, refusing(name, getattr(Store, name)))
    monkeypatch.setattr(storage, "RETRY_S", 0.01)
    return state


def test_a_write_waits_for_space_even_if_the_store_cannot_be_opened_again(tmp_path, disk):
    with Table(tmp_path, 1, waits_for_space=True) as table:
        table.client.insert(b"before", b"1")
        disk["refuses"] = {"__init__", "_commit"}
        written = table.client.pipelined.insert(b"during", b"2")
        until(lambda: disk["refused"] > 3)
        assert table.replicas["a"].effects.space_error == "no space"
        assert not written.done()
        disk["refuses"] = set()
        written.result()
        assert [table.client.lookup(key) for key in (b"before", b"during")] == [b"1", b"2"]
        assert table.replicas["a"].effects.space_error is None


async def test_a_new_incarnation_waits_for_space(tmp_path, disk):
    engine = Engine(tmp_path, Key.generate(), host="127.0.0.1", waits_for_space=True)
    disk["refuses"] = {"__init__", "_commit"}
    reincarnating = asyncio.create_task(engine.reincarnate())
    await asyncio.to_thread(until, lambda: disk["refused"] > 3)
    disk["refuses"] = set()
    await reincarnating
    engine.close()
    engine = Engine(tmp_path, Key.generate(), host="127.0.0.1")
    engine.close()
    assert engine.member.incarnation == 3


def test_an_engine_that_is_not_to_wait_for_space_stops(tmp_path, disk):
    with Table(tmp_path, 1) as table:
        disk["refuses"] = {"_commit"}
        table.client.pipelined.insert(b"key", b"value")
        until(lambda: table.errors)
