"""Runs a replica with its store, its sockets and a thread that writes."""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from novht import Store
from zht import disk
from zht.effects import Timing
from zht.keys import Key
from zht.net.shell import Shell, now
from zht.replica import Replica
from zht.view import Departure, Member, View

_PORT = b"port"


class Engine:
    """A server with its parts exposed, for an application that adds services of its own."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        key: Key,
        *,
        host: str,
        port: int | None = 0,
        name: str | None = None,
        cluster: int = 0,
        info: bytes = b"",
        timing: Timing = Timing(),  # noqa: B008 - it is immutable
    ) -> None:
        """Port 0 is a free one, and None the one that this store last had."""
        loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = loop.create_future()
        self._timing = timing
        self._writer = ThreadPoolExecutor(1, "zht-writer")
        self._compactor = ThreadPoolExecutor(1, "zht-compactor")
        self.publish: Callable[[View], None] = lambda view: None
        """Called on the writer's thread with each view, before anything is stored under it."""
        self._replica: Replica | None = None
        with ExitStack() as on_failure:
            self._store = on_failure.enter_context(Store(path))
            self.shell = Shell(key, cluster, self._after_turn)
            on_failure.callback(self.shell.close)
            if port is None:
                port = int(self._store.get(_PORT) or 0)
            address = self.shell.transport.listen(host, port)
            stored = self._store.get(disk.IDENTITY)
            identity = msgpack.decode(stored) if stored else (name or secrets.token_hex(6), 0)
            self.member = Member(identity[0], identity[1], address, socket.gethostname(), info)
            self.reincarnate()
            on_failure.pop_all()

    def reincarnate(self) -> None:
        me = self.member = replace(self.member, incarnation=self.member.incarnation + 1)
        with self._store.batch() as batch:
            batch.put(disk.IDENTITY, msgpack.encode((me.name, me.incarnation)))
            batch.put(_PORT, me.address.rpartition(":")[2].encode())

    def stored_view(self) -> View | None:
        stored = self._store.get(disk.VIEW)
        return None if stored is None else msgpack.decode(stored, type=View)

    def replica(self, view: View) -> Replica:
        return Replica(self.member, self._store, view, now(), Random(), self._timing)

    async def run(self, replica: Replica) -> Departure | None:
        """Drive one incarnation until a view leaves it out, or until `halt`."""
        loop = asyncio.get_running_loop()
        self._ended = loop.create_future()
        self._replica = replica
        if not self.shell.failure.done():
            self.shell.machine = replica
            self.shell.event(replica.start)
        endings: list[asyncio.Future[Any]] = [self._ended, self.shell.failure]
        try:
            await asyncio.wait(endings, return_when="FIRST_COMPLETED")
        finally:
            self.shell.machine = None
        # The next incarnation reads the store, so it must wait for this one's last write.
        await loop.run_in_executor(self._writer, lambda: None)
        if self.shell.failure.done():
            self.shell.failure.result()
        return replica.departure

    def halt(self) -> None:
        self.shell.machine = None
        if not self._ended.done():
            self._ended.set_result(None)

    async def compact(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._compactor, self._store.compact)

    def close(self, linger_ms: int = 0) -> None:
        self.shell.close(linger_ms)
        self._writer.shutdown()
        self._compactor.shutdown()
        self._store.close()

    def _after_turn(self) -> None:
        replica = self._replica
        assert replica is not None
        self.shell.follow(replica.view)
        writes = replica.effects.take_writes()
        if writes:
            self._writer.submit(self._write, asyncio.get_running_loop(), replica, writes)
        elif writes is not None:
            self._on_synced(replica)
        if replica.departure is not None:
            self.halt()

    def _write(
        self, loop: asyncio.AbstractEventLoop, replica: Replica, writes: list[disk.Write]
    ) -> None:
        try:
            with self._store.batch() as batch:
                for write in writes:
                    if isinstance(write, disk.Clear):
                        batch.clear(write.prefix)
                        continue
                    key, value = write
                    if value is None:
                        batch.remove(key)
                        continue
                    if key == disk.VIEW:
                        self.publish(msgpack.decode(value, type=View))
                    batch.put(key, value)
        except Exception as error:
            loop.call_soon_threadsafe(self.shell.fail, error)
        else:
            loop.call_soon_threadsafe(self._on_synced, replica)

    def _on_synced(self, replica: Replica) -> None:
        if self.shell.machine is replica:
            self.shell.event(replica.effects.on_synced)
