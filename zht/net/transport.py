"""Encrypted frames over ZeroMQ, on an event loop. Like any network, it may drop them."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial

import zmq

from zht.keys import Key
from zht.net.curve import CurveSockets, Socket, bind
from zht.net.loop import EventLoop
from zht.net.wire import MAX_FRAME_BYTES

_match_address = re.compile(r"tcp://[\w.-]{1,253}:(\d{1,5})", re.ASCII).fullmatch
_ROUTE = "route:"
_match_route = re.compile(_ROUTE + "((?:[0-9a-f]{2}){1,255})").fullmatch
_QUEUED_FRAMES = 1000
_FRAMES_PER_TURN = 256
_FLUSH_MS = 100
_MAX_PORT = 65535
# Plain integers: pyzmq's enums cost more than the calls that take them.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_NOBLOCK, _SNDMORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)


def is_address(text: str) -> bool:
    """Whether `text` is a TCP address. ZeroMQ would wrap too large a port round to another."""
    found = _match_address(text)
    return found is not None and 0 < int(found[1]) <= _MAX_PORT


class Transport:
    """`on_frame` gets each frame, and an address by which its sender can be answered."""

    def __init__(self, loop: EventLoop, key: Key, on_frame: Callable[[bytes, str], None]) -> None:
        self._loop = loop
        self._on_frame = on_frame
        self._call_soon: Callable[..., object] = self._loop.call_soon
        self._must_catch_up = False
        self._sockets = CurveSockets(key, MAX_FRAME_BYTES, _QUEUED_FRAMES)
        self._router: Socket | None = None
        self._dealers: dict[str, Socket] = {}
        self._used: set[str] = set()
        self._handlers: dict[Socket, Callable[[list[bytes]], None]] = {}

    def listen(self, host: str, port: int) -> str:
        """Accept peers that have the key, and return the address. Port 0 picks a free one."""
        if not 0 <= port <= _MAX_PORT:
            raise ValueError(f"a port is at most {_MAX_PORT}, and not negative: {port}")
        router, authenticator = self._sockets.server()
        self._router = router
        self._watch(authenticator, partial(self._sockets.authenticate, authenticator))
        self._watch(router, lambda parts: self._on_frame(parts[-1], _ROUTE + parts[0].hex()))
        return bind(router, host, port)

    @property
    def connections(self) -> int:
        """The number of outgoing connections."""
        return len(self._dealers)

    def send(self, address: str, frame: bytes) -> None:
        if route := _match_route(address):
            socket = self._router
        else:
            socket = self._dealers.get(address) or self._connect(address)
            self._used.add(address)
        if socket is None:
            return
        try:
            if route:
                socket.send(bytes.fromhex(route[1]), _NOBLOCK | _SNDMORE)
            socket.send(frame, _NOBLOCK)
        except zmq.Again:
            # The peer is far behind, or ZeroMQ gave the address up for good when something else
            # answered there. The next frame connects anew. A router drops instead of raising.
            self._close(self._dealers.pop(address), _FLUSH_MS)
            return
        # The descriptor is edge-triggered, and sending may have swallowed the edge.
        if socket in self._handlers and socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            self._call_soon(self._drain, socket)

    @contextmanager
    def borrowed(self, on_frame: Callable[[bytes, str], None]) -> Iterator[None]:
        """Lets another thread use a listening transport, while the loop's thread is blocked.

        `on_frame` first gets the frames that are waiting. That thread must come back for more.
        """
        own = self._on_frame, self._call_soon
        self._on_frame, self._call_soon = on_frame, lambda *_: None
        try:
            for socket in self._handlers:
                self._drain(socket)
            yield
        finally:
            self._on_frame, self._call_soon = own
            if not self._must_catch_up:
                self._must_catch_up = True
                self._loop.call_soon_threadsafe(self._catch_up)

    def _catch_up(self) -> None:
        """The borrower may have swallowed the edge that announced a frame."""
        self._must_catch_up = False
        for socket in list(self._handlers):
            self._drain(socket)

    def keep_only(self, addresses: Collection[str]) -> None:
        """Drop the connections to other addresses, and whatever is queued for them."""
        for address in [address for address in self._dealers if address not in addresses]:
            self._close(self._dealers.pop(address), _FLUSH_MS)

    def drop_unused(self) -> None:
        """Drop the connections on which nothing was sent since the last call."""
        self.keep_only(self._used)
        self._used = set()

    def close(self, linger_ms: int = 0) -> None:
        for socket in {*self._handlers, *self._dealers.values()}:
            self._close(socket, linger_ms)
        self._dealers.clear()
        self._router = None
        self._sockets.context.term()

    def _connect(self, address: str) -> Socket | None:
        if not is_address(address):
            return None
        try:
            dealer = self._sockets.dealer()
        except zmq.ZMQError:  # Out of descriptors: the frame is lost, and a later one tries again.
            return None
        try:
            dealer.connect(address)
        except zmq.ZMQError:
            dealer.close()
            return None
        self._dealers[address] = dealer
        if self._router is None:  # A node is answered at its own address, a client on this socket.
            self._watch(dealer, lambda parts: self._on_frame(parts[-1], address))
        return dealer

    def _watch(self, socket: Socket, handler: Callable[[list[bytes]], None]) -> None:
        self._handlers[socket] = handler
        self._loop.add_reader(socket.fileno(), self._drain, socket)
        self._loop.call_soon(self._drain, socket)

    def _drain(self, socket: Socket) -> None:
        for _ in range(_FRAMES_PER_TURN):
            if socket not in self._handlers or not socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                return
            self._handlers[socket](socket.recv_multipart(_NOBLOCK))
        self._call_soon(self._drain, socket)

    def _close(self, socket: Socket, linger_ms: int) -> None:
        if self._handlers.pop(socket, None) is not None:
            self._loop.remove_reader(socket.fileno())
        socket.close(linger_ms)
