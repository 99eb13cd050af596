"""Runs a replica with its store, its sockets and a thread that writes."""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random
from typing import Any, NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from novht import Store
from zht import disk
from zht.effects import Effects, Output, StateMachine, Timing
from zht.keys import Key
from zht.net.shell import Shell, now
from zht.replica import Ready, Replica
from zht.view import Member, View

_PORT = b"port"


class _Identity(NamedTuple):
    name: str
    incarnation: int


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
        publish: Callable[[View], None] = lambda view: None,
        before_event: Callable[[float], None] = lambda slept_s: None,
    ) -> None:
        """`port` 0 picks a free port, and None reuses the port that this store last had.

        `publish` is called on the writer's thread with each view, before anything is stored under
        that view. `before_event` is as for `Shell`.
        """
        loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = loop.create_future()
        self._timing = timing
        self._writer = ThreadPoolExecutor(1, "zht-writer")
        self._compactor = ThreadPoolExecutor(1, "zht-compactor")
        self._publish = publish
        with ExitStack() as on_failure:
            self._store = on_failure.enter_context(Store(path))
            self.shell = Shell(key, cluster, before_event)
            on_failure.callback(self.shell.close)
            if port is None:
                port = int(self._store.get(_PORT) or 0)
            address = self.shell.transport.listen(host, port)
            if stored := self._store.get(disk.IDENTITY):
                me = msgpack.decode(stored, type=_Identity)
            else:
                me = _Identity(name or secrets.token_hex(6), 0)
            self.member = Member(me.name, me.incarnation, address, socket.gethostname(), info)
            self.reincarnate()
            on_failure.pop_all()

    def reincarnate(self) -> None:
        me = self.member = replace(self.member, incarnation=self.member.incarnation + 1)
        with self._store.batch() as batch:
            batch.put(disk.IDENTITY, msgpack.encode(_Identity(me.name, me.incarnation)))
            batch.put(_PORT, me.address.rpartition(":")[2].encode())

    def stored_view(self) -> View | None:
        stored = self._store.get(disk.VIEW)
        return None if stored is None else msgpack.decode(stored, type=View)

    def replica(self, view: View) -> Replica:
        return Replica(self.member, self._store, view, now(), Random(), self._timing)

    async def run(
        self,
        machine: StateMachine[Output],
        start: Callable[[], None],
        perform: Callable[[Output], None],
    ) -> None:
        """Drive one incarnation until a view leaves it out, or until `halt`.

        `machine` is a replica or contains one. `perform` must pass its `Ready` to `self.perform`.
        """
        loop = asyncio.get_running_loop()
        self._ended = loop.create_future()
        self._effects = machine.effects
        self.shell.drive(machine, perform)
        self.shell.event(start)
        endings: list[asyncio.Future[Any]] = [self._ended, self.shell.failure]
        try:
            await asyncio.wait(endings, return_when="FIRST_COMPLETED")
        finally:
            self.shell.release()
        # The next incarnation reads the store, so it must wait for this one's last write.
        await loop.run_in_executor(self._writer, lambda: None)
        if self.shell.failure.done():
            self.shell.failure.result()

    def halt(self) -> None:
        self.shell.release()
        if not self._ended.done():
            self._ended.set_result(None)

    async def compact(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._compactor, self._store.compact)

    def close(self, linger_ms: int = 0) -> None:
        self.shell.close(linger_ms)
        self._writer.shutdown()
        self._compactor.shutdown()
        self._store.close()

    def perform(self, ready: Ready) -> None:
        self.shell.send(ready.messages)
        self.shell.follow(ready.view)
        if ready.writes:
            loop = asyncio.get_running_loop()
            self._writer.submit(self._write, loop, self._effects, ready.writes)
        elif ready.writes is not None:
            self._on_synced(self._effects)
        if ready.departure is not None:
            self.halt()

    def _write(
        self, loop: asyncio.AbstractEventLoop, effects: Effects, writes: list[disk.Write]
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
                        self._publish(msgpack.decode(value, type=View))
                    batch.put(key, value)
        except Exception as error:
            loop.call_soon_threadsafe(self.shell.fail, error)
        else:
            loop.call_soon_threadsafe(self._on_synced, effects)

    def _on_synced(self, effects: Effects) -> None:
        if effects is self._effects:  # Otherwise an earlier incarnation made these writes.
            self.shell.event(effects.on_synced)
