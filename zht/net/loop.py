"""What a shell needs of an event loop, and a loop that has nothing else.

A server runs on uvloop. A client has this one: importing asyncio would be a tenth of a short
command's time, and its loop adds as much to a round trip as the client's own code does.
"""

import math
import os
import select
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

_HALF_TICK_S = 0.0005
"""Timers are rounded to the nearest millisecond, as uvloop's are."""


class Cancellable(Protocol):
    def cancel(self) -> None: ...


class EventLoop(Protocol):
    """A part of asyncio's interface."""

    def call_soon(self, callback: Callable[..., object], /, *args: Any) -> object: ...

    def call_soon_threadsafe(self, callback: Callable[..., object], /, *args: Any) -> object: ...

    def call_later(self, delay_s: float, callback: Callable[[], object], /) -> Cancellable: ...

    def add_reader(self, fd: int, callback: Callable[..., object], /, *args: Any) -> None: ...

    def remove_reader(self, fd: int, /) -> object: ...

    def create_future(self) -> Any: ...


class _Timer:
    def __init__(self, pending: set["_Timer"], due: float, callback: Callable[[], object]) -> None:
        self._pending, self.due, self.callback = pending, due, callback
        pending.add(self)

    def cancel(self) -> None:
        self._pending.discard(self)


class _Ending:
    """As much of a future as a shell uses. `concurrent.futures` would load `logging`."""

    def __init__(self) -> None:
        self._is_done = False
        self.error: BaseException | None = None

    def done(self) -> bool:
        return self._is_done

    def set_result(self, _: None) -> None:
        self._is_done = True

    def set_exception(self, error: BaseException) -> None:
        self._is_done, self.error = True, error


class ClientLoop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._ready: deque[Callable[[], object]] = deque()
        self._timers: set[_Timer] = set()
        """A shell has only one."""
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.add_reader(self._bell, os.eventfd_read, self._bell)

    def call_soon(self, callback: Callable[..., object], /, *args: Any) -> None:
        self._ready.append(partial(callback, *args))

    def call_soon_threadsafe(self, callback: Callable[..., object], /, *args: Any) -> None:
        self.call_soon(callback, *args)
        os.eventfd_write(self._bell, 1)

    def call_later(self, delay_s: float, callback: Callable[[], object], /) -> Cancellable:
        return _Timer(self._timers, time.monotonic() + delay_s, callback)

    def add_reader(self, fd: int, callback: Callable[..., object], /, *args: Any) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        self._readers[fd] = partial(callback, *args)

    def remove_reader(self, fd: int, /) -> None:
        self._epoll.unregister(fd)
        del self._readers[fd]

    def create_future(self) -> _Ending:
        return _Ending()

    def run_until_complete(self, future: _Ending) -> None:
        while not future.done():
            for fd, _ in self._epoll.poll(self._timeout_s()):
                if reader := self._readers.get(fd):
                    reader()
            now = time.monotonic() + _HALF_TICK_S
            for timer in [timer for timer in self._timers if timer.due <= now]:
                timer.cancel()
                timer.callback()
            for _ in range(len(self._ready)):
                self._ready.popleft()()
        if future.error is not None:
            raise future.error

    def close(self) -> None:
        self._epoll.close()
        os.close(self._bell)

    def _timeout_s(self) -> float | None:
        if self._ready:
            return 0
        due = min((timer.due for timer in self._timers), default=math.inf)
        return None if due == math.inf else max(0, due - time.monotonic() - _HALF_TICK_S)
