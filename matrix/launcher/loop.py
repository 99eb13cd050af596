"""Waiting for descriptors and deadlines."""

import math
import select
import time
from collections.abc import Callable
from functools import partial

from matrix.launcher.process import linux

clock: Callable[[], float] = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
"""Every deadline is a reading of the boot clock, which also counts a suspension."""

NEVER = math.inf
_FARTHEST_S = 2.0**31 - 1


class Loop:
    """Calls a handler for each ready descriptor.

    A handler may close a descriptor whose event is later in the same batch, and the number may be
    reused at once. So descriptors are non-blocking, and handlers expect to find nothing.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}

    def watch(self, fd: int, handler: Callable[[], None]) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        self._handlers[fd] = handler

    def watch_writable(self, fd: int, wanted: bool) -> None:
        """Whether a watched descriptor's handler is also called when it has room."""
        self._epoll.modify(fd, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def forget(self, fd: int) -> None:
        # Closing would not be enough: a child in the middle of exec still holds a copy.
        self._epoll.unregister(fd)
        del self._handlers[fd]

    def turn(self) -> None:
        for fd, _ in self._epoll.poll(None, 128):
            if handler := self._handlers.get(fd):
                handler()


class Timer:
    """Rings once, at the earliest time asked for since it last rang.

    Deadlines are never withdrawn, so a task that ends in time costs no timer work. The handler
    looks at what is really due, and asks again for the rest.
    """

    def __init__(self, loop: Loop, handler: Callable[[], None]) -> None:
        self._fd = linux.timerfd()
        self._at = NEVER
        self._handler = handler
        loop.watch(self._fd, self._ring)

    def ring_by(self, deadline: float) -> None:
        if deadline < self._at:
            self._at = deadline
            linux.set_timerfd(self._fd, min(deadline, _FARTHEST_S))

    def _ring(self) -> None:
        self._at = NEVER
        linux.set_timerfd(self._fd, 0)
        self._handler()
