"""The calling side of value servers: sends a file, fetches one, or has some removed.

Every method blocks, and any number of threads may call them. A transfer resumes on a new
connection whenever its own has fallen silent. It ends when its caller's `Watch` raises.
"""

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import zmq
from msgspec import msgpack
from msgspec.structs import replace

from matrix.daemon.values import messages as m
from matrix.model.values import ValueFile
from zht.keys import Key
from zht.net.curve import CurveSockets, Socket

RECONNECT_S = 5.0
"""ZeroMQ does not tell that it has lost a connection, and with it the messages under way."""
IDLE_CONNECTIONS = 128
_SERVERS_AT_ONCE = 64
_TICK_S = 0.1

Watch = Callable[[float], None]
"""Is called often, with the seconds for which the server has been seen not to answer."""
Ending = m.NotHere | m.Removed | m.DiskFailed
"""Why a server will not go on."""

_decode = msgpack.Decoder(m.ValueAnswer).decode


class GivenUp(Exception):
    """A `Watch` raises this to end a transfer."""


class _Resume(Exception):
    """The transfer must find its place again."""


class _Silence:
    """Measures it for one transfer, across its connections."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._since = self._watched_at = time.monotonic()

    def on_answer(self) -> None:
        self._since = time.monotonic()
        if self._since - self._watched_at > _TICK_S:
            self.check()

    def check(self) -> None:
        before, self._watched_at = self._watched_at, time.monotonic()
        if self._watched_at - before > RECONNECT_S:  # This process was suspended, not the server.
            self._since = self._watched_at
        self._watch(self._watched_at - self._since)


class _Exchange:
    """Requests on one connection, which are answered in order."""

    def __init__(self, socket: Socket, silence: _Silence) -> None:
        self._socket = socket
        self._silence = silence
        self._active_at = time.monotonic()
        self.unanswered = 0

    def send(self, request: m.ValueRequest, data: bytes = b"") -> None:
        self.unanswered += 1
        self._active_at = time.monotonic()
        with suppress(zmq.Again):  # Something else has answered at that address. So it is silent.
            self._socket.send_multipart([msgpack.encode(request), data], zmq.NOBLOCK)

    def receive(self) -> tuple[m.Reached | Ending, bytes]:
        while not self._socket.poll(int(_TICK_S * 1000)):
            self._silence.check()
            if time.monotonic() - self._active_at > RECONNECT_S:
                raise _Resume
        header, data = self._socket.recv_multipart()
        self.unanswered -= 1
        self._active_at = time.monotonic()
        self._silence.on_answer()
        if isinstance(answer := _decode(header), m.NotNow):
            time.sleep(_TICK_S)
            raise _Resume
        return answer, data


class Transfers:
    def __init__(self, key: Key) -> None:
        self._sockets = CurveSockets(key, m.MAX_FRAME_BYTES, m.QUEUED_MESSAGES)
        self._lock = threading.Lock()
        self._idle: list[tuple[str, Socket]] = []
        """With their addresses, oldest first."""
        self._in_use = 0
        self._is_closed = False

    def send(self, address: str, offer: m.WriteBlock, path: Path, watch: Watch) -> Ending | None:
        """Returns None once the server keeps the whole file. An OSError is about `path`."""
        with path.open("rb", buffering=0) as source:
            if os.fstat(source.fileno()).st_size != offer.file.size:
                raise OSError(errno.EIO, "its size has changed", str(path))
            return self._resuming(address, watch, partial(_send, offer, source))

    def fetch(
        self, address: str, job: int, file: ValueFile, target: BinaryIO, watch: Watch
    ) -> Ending | None:
        """Extend `target` from its position on. Returns None once it is whole."""
        return self._resuming(address, watch, partial(_fetch, job, file, target))

    def remove(self, request: m.RemoveValues, servers: Mapping[str, Watch]) -> list[str]:
        """Returns the addresses of the servers that were given up."""
        addresses, silent = list(servers), []
        for start in range(0, len(addresses), _SERVERS_AT_ONCE):
            with ExitStack() as stack:
                exchanges = {
                    address: stack.enter_context(self._open(address, _Silence(servers[address])))
                    for address in addresses[start : start + _SERVERS_AT_ONCE]
                }
                for exchange in exchanges.values():
                    exchange.send(request)
                for address, exchange in exchanges.items():
                    try:
                        exchange.receive()
                    except (GivenUp, _Resume):
                        silent.append(address)
        return silent

    def close(self) -> None:
        """Returns at once. Transfers that are under way go on until they are given up."""
        with self._lock:
            self._is_closed = True
            self._trim()

    def _resuming(
        self, address: str, watch: Watch, transfer: Callable[[_Exchange], Ending | None]
    ) -> Ending | None:
        silence = _Silence(watch)
        while True:
            with suppress(_Resume), self._open(address, silence) as exchange:
                return transfer(exchange)

    @contextmanager
    def _open(self, address: str, silence: _Silence) -> Iterator[_Exchange]:
        with self._lock:
            if self._is_closed:
                raise GivenUp
            socket = self._take_idle(address) or self._connect(address)
            self._in_use += 1
        exchange = _Exchange(socket, silence)
        try:
            yield exchange
        finally:
            with self._lock:
                self._in_use -= 1
                if exchange.unanswered:  # The next transfer would take those answers for its own.
                    socket.close()
                else:
                    self._idle.append((address, socket))
                self._trim()

    def _take_idle(self, address: str) -> Socket | None:
        found = (at for at, (other, _) in enumerate(self._idle) if other == address)
        return None if (at := next(found, None)) is None else self._idle.pop(at)[1]

    def _connect(self, address: str) -> Socket:
        try:
            socket = self._sockets.dealer()
        except zmq.ZMQError as error:  # Out of descriptors.
            raise OSError(error.errno, error.strerror) from error
        socket.connect(address)
        return socket

    def _trim(self) -> None:
        while len(self._idle) > (0 if self._is_closed else IDLE_CONNECTIONS):
            self._idle.pop(0)[1].close()
        if self._is_closed and not self._in_use:
            self._sockets.context.term()


def _send(offer: m.WriteBlock, source: BinaryIO, exchange: _Exchange) -> Ending | None:
    exchange.send(offer)
    size, sent, ends = offer.file.size, 0, deque([0])
    while isinstance(answer := exchange.receive()[0], m.Reached):
        if answer.offset == size:
            return None
        if answer.offset < ends.popleft():
            raise _Resume
        sent = max(sent, answer.offset)  # Another node may be sending the same file.
        while len(ends) < m.WINDOW and sent < size:
            data = os.pread(source.fileno(), m.BLOCK_BYTES, sent)
            exchange.send(replace(offer, offset=sent), data)
            ends.append(sent := min(sent + m.BLOCK_BYTES, size))
    return answer


def _fetch(job: int, file: ValueFile, target: BinaryIO, exchange: _Exchange) -> Ending | None:
    asked, window = target.tell(), 1  # Until the server has taken the transfer on.
    while target.tell() < file.size:
        while exchange.unanswered < window and asked < file.size:
            exchange.send(m.ReadBlock(job, file, asked))
            asked += m.BLOCK_BYTES
        answer, data = exchange.receive()
        if not isinstance(answer, m.Reached):
            return answer
        if answer.offset != target.tell() + len(data):
            raise _Resume
        target.write(data)
        window = m.WINDOW
    return None
