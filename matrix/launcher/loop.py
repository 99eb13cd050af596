"""The launcher's event loop, and its sources of events: timers, sockets and SIGCHLD."""

import math
import os
import select
import signal
import time
from collections.abc import Callable
from functools import partial

from matrix.launcher.process import linux

clock: Callable[[], float] = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
"""Every deadline is a reading of the boot clock, which also counts a suspension."""

NEVER = math.inf
_FARTHEST_S = 2.0**31 - 1
_READ_BYTES = 64 * 1024
_LEFT_TO_THE_DAEMON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGTSTP,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
"""A terminal or a batch system sends these to the daemon and the launcher together. Were both to
die of one, nobody would give the tasks their grace, or kill them."""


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
        """Set whether a watched descriptor's handler is also called when it is writable."""
        self._epoll.modify(fd, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def forget(self, fd: int) -> None:
        # Closing would not be enough: a child in the middle of exec still has a copy.
        self._epoll.unregister(fd)
        del self._handlers[fd]

    def turn(self) -> None:
        for fd, _ in self._epoll.poll(None, 128):
            if handler := self._handlers.get(fd):
                handler()


class Timer:
    """Calls its handler once, at the earliest time asked for since it last fired.

    Deadlines are never withdrawn, so a task that ends in time costs no timer work. The handler
    looks at what is really due, and asks again for the rest.
    """

    def __init__(self, loop: Loop, handler: Callable[[], None]) -> None:
        self._fd = linux.timerfd()
        self._at = NEVER
        self._handler = handler
        loop.watch(self._fd, self._fire)

    def fire_by(self, deadline: float) -> None:
        if deadline < self._at:
            self._at = deadline
            linux.set_timerfd(self._fd, min(deadline, _FARTHEST_S))

    def _fire(self) -> None:
        self._at = NEVER
        linux.set_timerfd(self._fd, 0)
        self._handler()


class BufferedSocket:
    """The launcher's end of a socket, to its daemon or to a worker.

    It never blocks: a launcher must enforce the lease precisely when the other end is stuck.

    The unsent bytes are bounded all the same. A worker has one batch at a time, an attempt is
    reported at most twice, and a daemon that reads nothing feeds nothing more.
    """

    def __init__(self, loop: Loop, fd: int, on_data: Callable[[bytes], None]) -> None:
        """`on_data` is called with empty bytes when the other end has gone."""
        self._loop = loop
        self._fd = fd
        self._on_data = on_data
        self._unsent = bytearray()
        self._congested = False
        self._is_open = True
        os.set_blocking(fd, False)
        loop.watch(fd, self._on_ready)

    def send(self, data: bytes) -> None:
        if self._is_open:
            self._unsent += data
            if not self._congested:
                self._write()

    def read(self) -> bool:
        """Pass on some of what has arrived. Returns whether more may be waiting."""
        if not self._is_open:
            return False
        try:
            data = os.read(self._fd, _READ_BYTES)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        self._on_data(data)
        return bool(data)

    def stop(self) -> None:
        """Neither read nor send any more."""
        if self._is_open:
            self._is_open = False
            self._loop.forget(self._fd)

    def _on_ready(self) -> None:
        if self._congested:
            self._write()
        self.read()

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


def watch_children(loop: Loop, on_child: Callable[[], None]) -> None:
    """Call `on_child` when children die, and block the signals that are left to the daemon."""
    # If SIGCHLD was inherited as ignored, the kernel would throw exit statuses away.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, *_LEFT_TO_THE_DAEMON])
    fd = linux.signalfd([signal.SIGCHLD])

    def on_readable() -> None:
        # Read before reaping: a child that dies after this raises the signal again.
        os.read(fd, linux.SIGNAL_RECORD_BYTES)
        on_child()

    loop.watch(fd, on_readable)
