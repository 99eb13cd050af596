"""The launcher's end of call_protocol.py: the sockets of one piece's ranks."""

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from matrix.launcher.framing import Frames, frame
from matrix.launcher.loop import BufferedSocket, Loop
from matrix.launcher.mpi.call_protocol import RankAnswer, RankCall, address_of, is_of_our_user


class RankSocket:
    def __init__(self, loop: Loop, endpoint: socket.socket, server: "CallServer") -> None:
        self.rank: int | None = None
        self.owes_answer = True
        self.endpoint = endpoint
        self.frames: Frames[int | RankAnswer] = Frames(int | RankAnswer)
        self.buffered = BufferedSocket(loop, endpoint.fileno(), partial(server.on_data, self))


class CallServer:
    def __init__(
        self,
        loop: Loop,
        mark: bytes,
        call: RankCall,
        streams: Callable[[], Sequence[int]],
        on_answer: Callable[[RankAnswer], None],
        on_vanished: Callable[[int], None],
    ) -> None:
        """`on_vanished` is given a rank that hangs up while it owes an answer. Raises OSError."""
        self._loop = loop
        self._call = frame(call)
        self._streams = streams
        self._on_answer, self._on_vanished = on_answer, on_vanished
        self._sockets: list[RankSocket] = []
        self._listener = socket.create_server(
            address_of(mark), family=socket.AF_UNIX, backlog=socket.SOMAXCONN
        )
        self._listener.setblocking(False)
        loop.watch(self._listener.fileno(), self._accept)

    def ask(self, rank: int, message: object) -> None:
        for one in self._of(rank):
            one.owes_answer = True
            one.buffered.send(frame(message))

    def release(self, rank: int | None = None) -> None:
        """Let the rank exit. None stands for all."""
        for one in list(self._sockets) if rank is None else self._of(rank):
            self._hang_up(one)

    def has(self, rank: int) -> bool:
        return bool(self._of(rank))

    def close(self) -> None:
        """The ranks are dead, though their sockets may not have been read since."""
        for one in list(self._sockets):
            while one.buffered.read():
                pass
        self.release()
        self._loop.forget(self._listener.fileno())
        self._listener.close()

    def on_data(self, one: RankSocket, data: bytes) -> None:
        if not data:
            self._hang_up(one)
            if one.owes_answer and one.rank is not None:
                self._on_vanished(one.rank)
        for message in one.frames.feed(data):
            if isinstance(message, int):
                one.rank = message
            else:
                one.owes_answer = False
                self._on_answer(message)

    def _of(self, rank: int) -> list[RankSocket]:
        return [one for one in self._sockets if one.rank == rank]

    def _accept(self) -> None:
        try:
            endpoint, _ = self._listener.accept()
        except OSError:
            return  # The rank has died, or stays queued while the node is short of memory.
        with suppress(OSError):  # The rank then finds no call, and fails.
            if is_of_our_user(endpoint):
                socket.send_fds(endpoint, [b"\0"], self._streams())
                self._sockets.append(one := RankSocket(self._loop, endpoint, self))
                one.buffered.send(self._call)
                return
        endpoint.close()

    def _hang_up(self, one: RankSocket) -> None:
        self._sockets.remove(one)
        one.buffered.stop()
        # A child that another thread is starting may have a copy of the descriptor.
        with one.endpoint, suppress(OSError):
            one.endpoint.shutdown(socket.SHUT_RDWR)
