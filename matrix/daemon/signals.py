"""The signals that stop a daemon.

An event loop may run a signal's handler only after input that came later, such as the news of a
task that the same sender went on to end. So these are blocked, and can be looked for at any moment.
"""

import asyncio
import os
import select
import signal
from collections.abc import Callable

from matrix.launcher.process import linux

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""Batch systems warn of the end with the last two."""


class StopSignals:
    """Make it before any thread starts: one that does not block a signal would die of it."""

    def __init__(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)
        self._fd = linux.signalfd(_STOPPING)
        self._pending = select.poll()
        self._pending.register(self._fd, select.POLLIN)
        self._on_signal: Callable[[], None] = lambda: None

    def watch(self, on_signal: Callable[[], None]) -> None:
        self._on_signal = on_signal
        asyncio.get_running_loop().add_reader(self._fd, self.heed)

    def heed(self) -> None:
        """Act now on a signal that was sent before this call."""
        if self._pending.poll(0):
            os.read(self._fd, linux.SIGNAL_RECORD_BYTES)
            self._on_signal()
