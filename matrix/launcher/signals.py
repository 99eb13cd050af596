"""The signals that a launcher receives, as events of its loop."""

import os
import signal
from collections.abc import Callable

from matrix.launcher.loop import Loop
from matrix.launcher.process import linux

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


def watch_children(loop: Loop, on_child: Callable[[], None]) -> None:
    """Hear of each child's death, and block the signals that are left to the daemon."""
    # If SIGCHLD was inherited as ignored, the kernel would throw exit statuses away.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, *_LEFT_TO_THE_DAEMON])
    fd = linux.signalfd([signal.SIGCHLD])

    def on_readable() -> None:
        # Read before reaping: a child that dies after this raises the signal again.
        os.read(fd, linux.SIGNAL_RECORD_BYTES)
        on_child()

    loop.watch(fd, on_readable)
