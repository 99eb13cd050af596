"""One node of a table: a replica with its store and its sockets."""

import asyncio
import math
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

_PORT = b"port"


class Server:
    """Opens its store and listens at once, on the running event loop; `serve` does the rest.

    By default it listens on the port that its store last had, where the others look for it; a new
    store takes a free one. A server that is silent for `lease` seconds is replaced.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        key: Key,
        *,
        host: str = "127.0.0.1",
        port: int | None = None,
        lease: float = 5.0,
    ) -> None:
        if host == "*" or (host := socket.gethostbyname(host)) == "0.0.0.0":
            raise ValueError("host must be the one address at which others reach this server")
        if not 0 < lease < math.inf:
            raise ValueError(f"lease must be a positive number of seconds, not {lease}")
        self._path = path
        timing = Timing(lease, resend_s=min(Timing.resend_s, lease / 5))
        self._engine = Engine(path, key, host=host, port=port, timing=timing)
        self._serving: asyncio.Task[Any] | None = None
        self._is_closed = False

    @property
    def member(self) -> Member:
        """What `first_view` needs to know of this server."""
        return self._engine.member

    @property
    def address(self) -> str:
        return self.member.address

    async def serve(self, view: View | None = None) -> None:
        """Serve until cancelled, then close. A server that `view` does not list joins the table.

        A server that has served before needs no view: it continues from the one in its store.
        """
        if self._is_closed or self._serving is not None:
            raise ValueError("a Server serves once: make another on the same store")
        self._serving = asyncio.current_task()
        try:
            view = self._choose(view)
            while True:
                replica = self._engine.replica(view)
                await self._engine.run(replica)
                view = replica.view
                self._engine.reincarnate()
        finally:
            self._serving = None
            self.close()

    def close(self) -> None:
        """Release the store and the port. If it is serving, this cancels `serve`, which does so."""
        if self._serving is not None:
            self._serving.cancel()
        elif not self._is_closed:
            self._is_closed = True
            self._engine.close()

    def _choose(self, given: View | None) -> View:
        stored = self._engine.stored_view()
        if given is None or stored is None:
            if view := given or stored:
                return view
            raise ValueError(
                f"{self._path} is a new store: give it first_view() or a Client's view"
            )
        if given.partitions != stored.partitions:
            raise ValueError(
                f"{self._path} belongs to a table of {stored.partitions} partitions, "
                f"not {given.partitions}"
            )
        # A first view that was computed anew must not replace the one that the data follows.
        return given if given.number > stored.number else stored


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
        self._store = Store(path)
        self._writer = ThreadPoolExecutor(1, "zht-writer")
        self._compactor = ThreadPoolExecutor(1, "zht-compactor")
        self.shell = Shell(key, cluster, self._after_turn)
        self.publish: Callable[[View], None] = lambda view: None
        """Called on the writer's thread with each view, before anything is stored under it."""
        self._replica: Replica | None = None
        try:
            if port is None:
                port = int(self._store.get(_PORT) or 0)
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
