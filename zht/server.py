"""One node of a table: a replica with its store and its sockets."""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from novht import Store
from zht import disk
from zht.effects import Timing
from zht.keys import Key
from zht.replica import Replica
from zht.shell import Shell, now
from zht.view import Departure, Member, View


class Server:
    """Opens its store and listens at once, on the running event loop; `serve` does the rest.

    A server that restarts on its store must listen where it did before.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        key: Key,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
    ) -> None:
        self._engine = Engine(path, key, host=host, port=port)

    @property
    def member(self) -> Member:
        """What `first_view` needs to know of this server. Clients need its `address`."""
        return self._engine.member

    async def serve(self, view: View) -> None:
        """Serve until cancelled, then close. A server that `view` does not list joins the table."""
        try:
            while True:
                await self._engine.run(self._engine.replica(view))
                self._engine.reincarnate()
        finally:
            self._engine.close()


class Engine:
    """A server with its parts exposed, for an application that adds services of its own."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        key: Key,
        *,
        host: str,
        port: int = 0,
        name: str | None = None,
        cluster: int = 0,
        info: bytes = b"",
        timing: Timing = Timing(),  # noqa: B008 - it is immutable
    ) -> None:
        self._timing = timing
        self._store = Store(path)
        self._writer = ThreadPoolExecutor(1, "zht-writer")
        self._compactor = ThreadPoolExecutor(1, "zht-compactor")
        self.shell = Shell(key, cluster, self._after_turn)
        self.after_turn: Callable[[], None] = lambda: None
        self.publish: Callable[[View], None] = lambda view: None
        """Called on the writer's thread with each view, before anything is stored under it."""
        self._replica: Replica | None = None
        self._connected_for = 0
        try:
            address = self.shell.transport.listen(host, port)
            stored = self._store.get(disk.IDENTITY)
            identity = msgpack.decode(stored) if stored else (name or secrets.token_hex(6), 0)
            self.member = Member(identity[0], identity[1], address, socket.gethostname(), info)
            self.reincarnate()
        except BaseException:
            self.close()
            raise

    def reincarnate(self) -> None:
        me = self.member = replace(self.member, incarnation=self.member.incarnation + 1)
        self._store.put(disk.IDENTITY, msgpack.encode((me.name, me.incarnation)))

    def replica(self, view: View) -> Replica:
        return Replica(self.member, self._store, view, now(), Random(), self._timing)

    async def run(self, replica: Replica) -> Departure | None:
        """Drive one incarnation until a view leaves it out, or until `halt`."""
        loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = loop.create_future()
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
        if replica.view.number != self._connected_for:
            self._connected_for = replica.view.number
            self.shell.transport.keep_only({member.address for member in replica.view.members})
        writes = replica.effects.take_writes()
        if writes:
            self._writer.submit(self._write, asyncio.get_running_loop(), replica, writes)
        elif writes is not None:
            self._on_synced(replica)
        if replica.departure is not None:
            self.halt()
        self.after_turn()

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
