"""Keeps a node's lease while its event loop waits for the file system.

State machines read their store synchronously, and on a shared file system any read may take a
minute. The loop's thread therefore marks each such call with `with standby:`, which costs it only
a lock. If a turn grows long, the standby's own thread takes the lock, and with it the sockets and
the machine, and exchanges pings. The loop's thread takes the lock back before it goes on.
"""

import threading

from zht.net.shell import Shell, now

_LOOKS_PER_PING = 4
_ROUNDS_PER_PING = 50


class Standby:
    """Make it, enter it and close it on the loop's thread. Blocks do not nest."""

    def __init__(self, shell: Shell, ping_s: float) -> None:
        self._shell = shell
        self._ping_s = ping_s
        self._blocked_at = 0.0
        self._machine_lock = threading.Lock()
        self._machine_lock.acquire()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="zht-standby", daemon=True)
        self._thread.start()

    def __enter__(self) -> None:
        self._blocked_at = now()
        self._machine_lock.release()

    def __exit__(self, *_: object) -> None:
        self._machine_lock.acquire()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        has_stood_in = False
        while not self._closed.wait(
            self._ping_s / (_ROUNDS_PER_PING if has_stood_in else _LOOKS_PER_PING)
        ):
            # One long call is not the test: a turn may also make many calls that are each slow.
            is_late = now() - min(self._shell.turn_began, self._blocked_at) > self._ping_s
            has_stood_in = is_late and self._machine_lock.acquire(blocking=False)
            if has_stood_in:
                try:
                    self._shell.stand_in(now() - self._blocked_at)
                finally:
                    self._machine_lock.release()
