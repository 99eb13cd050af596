"""The launcher's end of its socket to the daemon."""

import os
from collections.abc import Callable

from matrix.execution.channel import Frames, frame
from matrix.execution.loop import Loop
from matrix.model.launching import Order, Report

_READ_BYTES = 64 * 1024


class Stop(Exception):
    """The daemon is gone."""


class Link:
    """Never blocks: a launcher must enforce the lease precisely when its daemon is stuck.

    What is unsent is bounded all the same, since an attempt is reported at most twice, and a
    daemon that reads nothing feeds nothing more.
    """

    def __init__(self, loop: Loop, fd: int, on_order: Callable[[Order], None]) -> None:
        self._loop = loop
        self._fd = fd
        self._on_order = on_order
        self._orders: Frames[Order] = Frames(Order)
        self._unsent = bytearray()
        self._congested = False
        os.set_blocking(fd, False)
        loop.watch(fd, self._on_ready)

    def send(self, report: Report) -> None:
        self._unsent += frame(report)
        if not self._congested:
            self._write()

    def _on_ready(self) -> None:
        if self._congested:
            self._write()
        try:
            data = os.read(self._fd, _READ_BYTES)
        except BlockingIOError:
            return
        except ConnectionError as error:
            raise Stop from error
        if not data:
            raise Stop
        for order in self._orders.feed(data):
            self._on_order(order)

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._fd, self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError as error:
            raise Stop from error
        if self._congested != bool(self._unsent):
            self._congested = not self._congested
            self._loop.watch_writable(self._fd, self._congested)
