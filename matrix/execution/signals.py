"""The signals that a launcher receives, as events of its loop."""

import os
import signal
import struct
from collections.abc import Callable

from matrix.execution import linux
from matrix.execution.link import Stop
from matrix.execution.loop import Loop

_HANDLED = (signal.SIGCHLD, signal.SIGTERM)
_LEFT_TO_THE_DAEMON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTSTP,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
"""A terminal or a batch system sends these to the daemon and the launcher together. Were both to
die of one, nobody would kill the tasks."""

_RECORD = struct.Struct("I124x")
"""A signalfd_siginfo, which starts with the signal's number."""
_TERMINATE = (int(signal.SIGTERM),)


class Signals:
    def __init__(self, loop: Loop, on_child: Callable[[], None]) -> None:
        # If SIGCHLD was inherited as ignored, the kernel would throw exit statuses away.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED + _LEFT_TO_THE_DAEMON)
        self._fd = linux.signalfd(_HANDLED)
        self._on_child = on_child
        loop.watch(self._fd, self._on_readable)

    def _on_readable(self) -> None:
        # Read before reaping: a child that dies after this raises the signal again.
        if _TERMINATE in _RECORD.iter_unpack(os.read(self._fd, _RECORD.size * len(_HANDLED))):
            raise Stop
        self._on_child()
