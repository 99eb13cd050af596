"""The launcher's end of a socket, to its daemon or to a worker."""

import os
from collections.abc import Callable

from matrix.launcher.loop import Loop

_READ_BYTES = 64 * 1024


class Link:
    """Never blocks: a launcher must enforce the lease precisely when the other end is stuck.

    What is unsent is bounded all the same. A worker has one batch at a time, an attempt is
    reported at most twice, and a daemon that reads nothing feeds nothing more.
    """

    def __init__(self, loop: Loop, fd: int, on_data: Callable[[bytes], None]) -> None:
        """`on_data` is given no bytes when the other end has gone."""
        self._loop = loop
        self._fd = fd
        self._on_data = on_data
        self._unsent = bytearray()
        self._congested = False
        os.set_blocking(fd, False)
        loop.watch(fd, self._on_ready)

    def send(self, data: bytes) -> None:
        self._unsent += data
        if not self._congested:
            self._write()

    def _on_ready(self) -> None:
        if self._congested:
            self._write()
        try:
            data = os.read(self._fd, _READ_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        self._on_data(data)

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._fd, self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()
        if self._congested != bool(self._unsent):
            self._congested = not self._congested
            self._loop.watch_writable(self._fd, self._congested)
