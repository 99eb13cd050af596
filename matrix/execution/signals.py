"""The signals that a launcher receives, as events of its loop."""

import os
import signal
from collections.abc import Callable

from matrix.execution import linux
from matrix.execution.loop import Loop

_HANDLED = (signal.SIGCHLD,)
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

_RECORD_BYTES = 128
"""Of a signalfd_siginfo."""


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
        os.read(self._fd, _RECORD_BYTES)
        self._on_child()
