"""The signals that stop a daemon.

An event loop may run a signal's handler only after input that came later, such as the report of a
task that the same sender went on to signal. So these signals are blocked, and the daemon looks for
them before the node acts on a report.
"""

import os
import select
import signal

from matrix.launcher.process import linux

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""Batch systems warn of the end with the last two."""


class StopSignals:
    """Make it before any thread starts: one that does not block a signal would die of it."""

    def __init__(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)
        self.fd = linux.signalfd(_STOPPING)
        self._pending = select.poll()
        self._pending.register(self.fd, select.POLLIN)

    def take(self) -> bool:
        """Whether a signal was sent before this call, and not taken yet."""
        if not self._pending.poll(0):
            return False
        os.read(self.fd, linux.SIGNAL_RECORD_BYTES)
        return True
