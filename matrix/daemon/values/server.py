"""Serves a node's value files to the holders of the cluster's key, and takes copies from them.

It has a thread and a ZeroMQ context of its own, so neither its disk nor its encryption delays the
node's messages.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import zmq
from msgspec import msgpack

from matrix.daemon.epoch import values_of
from matrix.daemon.values import messages as m
from matrix.daemon.values.arrivals import Arrival, require_room
from matrix.daemon.values.copies import Copies
from matrix.model.values import ValueFile
from zht.keys import Key
from zht.net.curve import CurveSockets, bind
from zht.net.wire import MALFORMED

TRANSFERS_AT_ONCE = 32
"""Each may have a window of blocks in this node's memory."""
IDLE_TRANSFER_S = 5.0
"""Then a transfer gives up its place to another."""
IDLE_ARRIVAL_S = 60.0
"""Then a part of a copy is deleted."""
_TICK_S = 1.0

_decode = msgpack.Decoder(m.ValueRequest).decode


class ValueServer:
    """`copies` lends the node's `Copies` for a moment, and then performs their actions."""

    def __init__(
        self,
        cluster_dir: Path,
        node: str,
        key: Key,
        host: str,
        copies: Callable[[], AbstractContextManager[Copies]],
        on_bug: Callable[[Exception], None],
    ) -> None:
        self._cluster_dir = cluster_dir
        self._node = node
        self._copies = copies
        self._on_bug = on_bug
        self._transfers: dict[bytes, float] = {}
        """By connection, when each was last heard from."""
        self._arrivals: dict[tuple[int, ValueFile], Arrival] = {}
        self._is_closed = False
        self._sockets = CurveSockets(key, m.MAX_FRAME_BYTES, m.QUEUED_MESSAGES)
        self._router, self._authenticator = self._sockets.server()
        try:
            self.address = bind(self._router, host, 0)
        except OSError:
            self._sockets.context.destroy(linger=0)
            raise
        threading.Thread(target=self._run, name="matrix-values", daemon=True).start()

    def close(self) -> None:
        """Returns at once, as the thread may be waiting for its disk. No more is answered."""
        self._is_closed = True

    def _run(self) -> None:
        try:
            self._serve()
        except Exception as error:
            self._on_bug(error)
        finally:
            self._sockets.context.destroy(linger=0)
            self._abandon(lambda *_: True)

    def _serve(self) -> None:
        poller, ticked_at = zmq.Poller(), time.monotonic()
        poller.register(self._router, zmq.POLLIN)
        poller.register(self._authenticator, zmq.POLLIN)
        while True:
            ready = dict(poller.poll(int(_TICK_S * 1000)))
            if self._is_closed:
                return
            if self._authenticator in ready:
                request = self._authenticator.recv_multipart()
                self._sockets.authenticate(self._authenticator, request)
            if self._router in ready:
                self._on_frames(*self._router.recv_multipart())
            if (now := time.monotonic()) > ticked_at + _TICK_S:
                ticked_at = now
                self._expire(now)

    def _on_frames(self, caller: bytes, *frames: bytes) -> None:
        try:
            header, data = frames
            request: m.ValueRequest = _decode(header)
        except (ValueError, *MALFORMED):
            return
        answer, data = self._answer(caller, request, data)
        self._router.send_multipart([caller, msgpack.encode(answer), data])

    def _answer(
        self, caller: bytes, request: m.ValueRequest, data: bytes
    ) -> tuple[m.ValueAnswer, bytes]:
        if isinstance(request, m.RemoveValues):
            return self._remove(request), b""
        if self._transfers.pop(caller, None) is None and len(self._transfers) >= TRANSFERS_AT_ONCE:
            return m.NotNow(), b""
        path = values_of(self._cluster_dir, request.job) / request.file.name
        try:
            if isinstance(request, m.ReadBlock):
                answer, data = self._read(path, request)
            else:
                answer, data = self._write(path, request, data), b""
        except OSError as error:
            return m.DiskFailed(error.strerror or str(error)), b""
        if isinstance(answer, m.Reached) and answer.offset < request.file.size:
            self._transfers[caller] = time.monotonic()
        return answer, data

    def _read(self, path: Path, request: m.ReadBlock) -> tuple[m.ValueAnswer, bytes]:
        with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size == request.file.size >= request.offset:
                data = os.pread(file.fileno(), m.BLOCK_BYTES, request.offset)
                return m.Reached(request.offset + len(data)), data
        with self._copies() as copies:
            return _removal(copies, request) or m.NotHere(), b""

    def _write(self, path: Path, request: m.WriteBlock, data: bytes) -> m.ValueAnswer:
        job, file = request.job, request.file
        with self._copies() as copies:
            if refusal := _refusal(copies, request):
                return refusal
        if ((job, file) in self._arrivals or not path.exists()) and (
            left := self._extend(path, request, data)
        ):
            return m.Reached(file.size - left)
        with self._copies() as copies:  # The view may have changed during the write.
            if refusal := _refusal(copies, request):
                if isinstance(refusal, m.Removed):
                    copies.remove(job, [file])
                return refusal
            copies.on_received(job, file, request.sender, request.view)
        return m.Reached(file.size)

    def _extend(self, path: Path, request: m.WriteBlock, data: bytes) -> int:
        """Returns how many bytes the copy still lacks."""
        key = request.job, request.file
        known = self._arrivals.pop(key, None)
        arrival = known or Arrival(path, request.file, self._node)
        try:
            if not known:
                require_room(path, sum(one.left for one in (arrival, *self._arrivals.values())))
            arrival.add(request.offset, data)
            if not (left := arrival.left):
                arrival.finish()
                return 0
        except OSError:
            arrival.abandon()
            raise
        arrival.heard_at, self._arrivals[key] = time.monotonic(), arrival
        return left

    def _remove(self, request: m.RemoveValues) -> m.Removed:
        files = request.files and set(request.files)
        self._abandon(lambda job, file: job == request.job and (files is None or file in files))
        with self._copies() as copies:
            copies.remove(request.job, request.files)
        return m.Removed(request.files is None)

    def _expire(self, now: float) -> None:
        self._transfers = {
            caller: at for caller, at in self._transfers.items() if now - at < IDLE_TRANSFER_S
        }
        self._abandon(lambda *key: now - self._arrivals[key].heard_at > IDLE_ARRIVAL_S)

    def _abandon(self, is_meant: Callable[[int, ValueFile], bool]) -> None:
        for key in [key for key in self._arrivals if is_meant(*key)]:
            self._arrivals.pop(key).abandon()


def _removal(copies: Copies, request: m.ReadBlock | m.WriteBlock) -> m.Removed | None:
    is_removed = copies.is_removed(request.job, request.file)
    return m.Removed(copies.is_closed(request.job)) if is_removed else None


def _refusal(copies: Copies, request: m.WriteBlock) -> m.ValueAnswer | None:
    return _removal(copies, request) or (None if copies.accepts_from(request.view) else m.NotNow())
