"""Runs a replica with its store and its sockets."""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from novht.errors import StoreFull, lack_of_space
from zht import disk
from zht.directory import Errand, Overruled, SharedDirectory
from zht.effects import Effects, Output, StateMachine, Timing
from zht.keys import Key
from zht.net.shell import Shell, now
from zht.net.standby import Standby
from zht.replica import Ready, Replica
from zht.storage import Storage
from zht.view import Member, View

_PORT = b"port"
_ERRANDS_AT_ONCE = 64
"""One look and one rescue. The rest keep reads that hang, from earlier views, out of their way."""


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
        zone: str = "",
        timing: Timing = Timing(),  # noqa: B008 - it is immutable
        publish: Callable[[View], None] = lambda view: None,
        before_event: Callable[[float], None] = lambda slept_s: None,
        waits_for_space: bool = False,
        directory: SharedDirectory | None = None,
    ) -> None:
        """`port` 0 picks a free port, and None reuses the port that this store last had.

        `publish` is as for `Storage`, and `before_event` as for `Shell`. A full disk is an error
        unless `waits_for_space`, which suits a disk that the other copies are on too.
        """
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._timing = timing
        self._waits_for_space = waits_for_space
        self._retrying: asyncio.Task[None] | None = None
        self._directory = directory
        self._errands = ThreadPoolExecutor(_ERRANDS_AT_ONCE, "zht-errand")
        with ExitStack() as on_failure:
            self.shell = Shell(self._loop, key, cluster, before_event)
            on_failure.callback(self.shell.close)
            self.blocking = Standby(self.shell, timing.ping_s)
            """Any call on the file system that the loop's thread makes goes inside this."""
            on_failure.callback(self.blocking.close)
            self._store = Storage(Path(path), self.blocking, publish)
            on_failure.callback(self._store.close)
            if port is None:
                port = int(self._store.get(_PORT) or 0)
            address = self.shell.transport.listen(host, port)
            if stored := self._store.get(disk.IDENTITY):
                me = msgpack.decode(stored, type=_Identity)
            else:
                me = _Identity(name or secrets.token_hex(6), 0)
            self.member = Member(*me, address, socket.gethostname(), info, zone=zone)
            self._store.submit(self._next_identity()).result()
            on_failure.pop_all()

    async def reincarnate(self) -> None:
        writes = self._next_identity()
        try:
            await asyncio.wrap_future(self._store.submit(writes))
        except StoreFull:
            if not self._waits_for_space:
                raise
            await self._store.write_when_there_is_space(writes)

    def _next_identity(self) -> list[disk.Write]:
        me = self.member = replace(self.member, incarnation=self.member.incarnation + 1)
        self._born_at = now()
        identity = msgpack.encode(_Identity(me.name, me.incarnation))
        port = me.address.rpartition(":")[2].encode()
        return [(disk.IDENTITY, identity), (_PORT, port)]

    def stored_view(self) -> View | None:
        stored = self._store.get(disk.VIEW)
        return None if stored is None else msgpack.decode(stored, type=View)

    def replica(self, view: View) -> Replica:
        born_at = None if self._directory is None else self._born_at
        self._replica = Replica(
            self.member, self._store, view, now(), Random(), self._timing, born_at
        )
        return self._replica

    async def run(
        self,
        machine: StateMachine[Output],
        start: Callable[[], None],
        perform: Callable[[Output], None],
    ) -> None:
        """Drive one incarnation until a view leaves it out, or until `halt`.

        `machine` is a replica or contains one. `perform` must pass its `Ready` to `self.perform`.
        """
        self._ended = self._loop.create_future()
        self._effects = machine.effects
        self.shell.drive(machine, perform)
        self.shell.event(start)
        endings: list[asyncio.Future[Any]] = [self._ended, self.shell.failure]
        try:
            await asyncio.wait(endings, return_when="FIRST_COMPLETED")
        finally:
            self.shell.release()
            if self._retrying is not None:
                self._retrying.cancel()
        # The next incarnation reads the store, so it must wait for this one's last write.
        await self._store.idle()
        if self.shell.failure.done():
            self.shell.failure.result()

    def halt(self) -> None:
        self.shell.release()
        if not self._ended.done():
            self._ended.set_result(None)

    async def compact(self) -> None:
        await self._store.compact()

    def close(self, linger_ms: int = 0) -> None:
        self.shell.close(linger_ms)
        self.blocking.close()
        self._errands.shutdown(wait=False, cancel_futures=True)
        self._store.close()

    def perform(self, ready: Ready) -> None:
        self.shell.send(ready.messages)
        self.shell.follow(ready.view)
        if ready.writes:
            on_written = partial(self._on_written, self._effects, ready.writes)
            self._store.submit(ready.writes).add_done_callback(
                partial(self._loop.call_soon_threadsafe, on_written)
            )
        elif ready.writes is not None:
            self._on_synced(self._effects)
        for errand in ready.errands:
            assert self._directory is not None
            call = self._loop.run_in_executor(self._errands, errand.call, self._directory)
            call.add_done_callback(partial(self._on_errand_done, self._effects, errand))
        if ready.departure is not None:
            self.halt()

    def _on_errand_done(self, effects: Effects, errand: Errand, call: asyncio.Future[Any]) -> None:
        if call.cancelled():
            return
        if (error := call.exception()) is None:
            self._tell(effects, partial(errand.then, call.result()))
        elif isinstance(error, OSError):
            self._tell(effects, partial(errand.on_error, error))
        elif self.shell.machine is not None:
            self.shell.fail(error)

    def _on_written(self, effects: Effects, writes: list[disk.Write], write: Future[None]) -> None:
        if (error := write.exception()) is None:
            self._on_synced(effects)
        elif not (self._waits_for_space and lack_of_space(error)):
            self._on_write_failed(effects, error)
        elif self.shell.machine is not None:
            self.shell.event(partial(effects.on_full, str(error)))
            self._retrying = self._loop.create_task(self._retry(effects, writes))

    async def _retry(self, effects: Effects, writes: list[disk.Write]) -> None:
        try:
            await self._store.write_when_there_is_space(writes)
        except Exception as error:
            self._on_write_failed(effects, error)
        else:
            self._on_synced(effects)

    def _on_synced(self, effects: Effects) -> None:
        self._tell(effects, effects.on_synced)

    def _on_write_failed(self, effects: Effects, error: BaseException) -> None:
        if isinstance(error, Overruled):
            self._tell(effects, partial(self._replica.on_overruled, error.latest))
        else:
            self.shell.fail(error)

    def _tell(self, effects: Effects, event: Callable[[], None]) -> None:
        if effects is self._effects:  # Otherwise it is an earlier incarnation's.
            self.shell.event(event)
