"""The threads that call the file system, so that the loop never does.

Any such call may take a minute, and the loop must go on enforcing the lease meanwhile.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from matrix.launcher.errors import printable
from matrix.launcher.loop import Loop, Timer, clock
from matrix.launcher.process import linux
from matrix.model.launcher_messages import FileWait

T = TypeVar("T")

_NOTABLE_S = 1.0
_QUIET_S = 0.02
_STACK_BYTES = 512 * 1024

_waits: dict[int, tuple[float, str, bytes, bool]] = {}
"""By thread: since when it waits, to do what, to which path, and whether for space."""


def waiting_to(action: str, path: bytes, *, full_since: float | None = None) -> None:
    """Name what this thread is about to do, in case it takes long."""
    _waits[threading.get_ident()] = (full_since or clock(), action, path, full_since is not None)


def longest_wait() -> FileWait | None:
    if waits := list(_waits.values()):
        since, action, path, is_full = min(waits)
        if (seconds := clock() - since) >= _NOTABLE_S:
            return FileWait(seconds, f"{action} {printable(path)}", is_full)
    return None


_Call = tuple[Callable[[], Any], Callable[[Any], None], int]
"""What to do, whom to tell, and a number from 1 if the call is quiet, or else 0."""


class Threads:
    """Gives each call a thread of its own, up to `most`. Further calls wait their turn.

    A thread never ends, because its children would pass to the main thread, whose children the
    supervisor takes for orphans.
    """

    def __init__(self, loop: Loop, most: int) -> None:
        """Threads inherit the signal mask, so this must follow `watch_children`."""
        self.unfinished = 0
        self._most = most
        self._count = 0
        self._calls: deque[_Call] = deque()
        self._new = 0
        """How many of the calls no thread has been woken for."""
        self._wakeups = linux.Semaphore()
        self._results: deque[tuple[Callable[[Any], None], Any]] = deque()
        self._quiet_calls = self._awaited = 0
        """How many quiet calls there have been, and up to which number they wake the loop."""
        self._timer = Timer(loop, self.hurry)
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        loop.watch(self._bell, self._on_bell)
        self._add_thread()

    def run(
        self,
        call: Callable[[], T],
        then: Callable[[T], None] = lambda _: None,
        *,
        quiet: bool = False,
    ) -> None:
        """Make `call` on a thread, and give its result to `then` on the loop.

        If a `quiet` call returns None, `then` may wait up to _QUIET_S for the loop to wake for
        another reason. An exception in `call` is our bug, and is raised on the loop.
        """
        self.unfinished += 1
        if quiet:
            self._quiet_calls += 1
            self._timer.fire_by(clock() + _QUIET_S)
        self._new += 1
        self._calls.append((call, then, self._quiet_calls if quiet else 0))

    def hurry(self) -> None:
        """Have even the quiet calls that are under way wake the loop."""
        self._awaited = self._quiet_calls

    def take_results(self) -> None:
        """Call this at the end of every turn, as a call may have ended just before `hurry`."""
        while self._results:
            then, result = self._results.popleft()
            self.unfinished -= 1
            then(result)

    def hand_over(self) -> None:
        """Call this just before the loop sleeps, so that no thread wakes only to wait for it."""
        while self._new:
            self._new -= 1
            if self._count < self.unfinished and self._count < self._most:
                # If the node has no thread to spare, the call waits for one of those that we have.
                with suppress(RuntimeError):
                    self._add_thread()
            self._wakeups.post()

    def _add_thread(self) -> None:
        threading.stack_size(_STACK_BYTES)
        threading.Thread(target=self._serve, daemon=True).start()
        self._count += 1

    def _serve(self) -> None:
        while True:
            self._wakeups.wait()
            self._make(*self._calls.popleft())

    def _make(self, call: Callable[[], Any], then: Callable[[Any], None], number: int) -> None:
        try:
            result = call()
        except BaseException as bug:
            then, result = _raise, bug
        _waits.pop(threading.get_ident(), None)
        self._results.append((then, result))
        if result is not None or number <= self._awaited:
            os.eventfd_write(self._bell, 1)

    def _on_bell(self) -> None:
        os.eventfd_read(self._bell)


def _raise(bug: BaseException) -> None:
    raise bug
