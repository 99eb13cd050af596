"""The launcher's file descriptors: kept from tasks, and never exhausted."""

import os
from contextlib import suppress

from matrix.launcher.process.inheritance import launcher_state

_PER_ATTEMPT = 7
"""For each of two streams, both ends of a pipe and an output file; and a script."""
_SPARE = 30
"""Four for the pipes that wait between two executions, and eight for the threads that write output.
The rest are the launcher's own, so that it can always read /proc to find what it must kill."""
_SLACK = 256
"""The launcher's limit is reconsidered only when the need rises, or has fallen by this much."""


def hide_inherited() -> None:
    """Keep the descriptors that the daemon passed down open, but away from tasks."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2:
            # One of them belonged to the listing.
            with suppress(OSError):
                os.set_inheritable(fd, False)


class DescriptorBudget:
    """Admits an attempt only if everything that it may come to need can be opened."""

    def __init__(self) -> None:
        self._reserved = len(os.listdir("/proc/self/fd")) + _SPARE
        self._by_attempt: dict[int, int] = {}
        self._allowed = 0
        self._launcher = launcher_state()

    def reserve(self, attempt: int, extra: int) -> bool:
        """Whether the attempt is admitted. A refusal reserves nothing.

        `extra` is the number of descriptors that it needs beyond those of a plain command.
        """
        needed = self._reserved + _PER_ATTEMPT + extra
        if not 0 <= self._allowed - needed < _SLACK:
            if not self._launcher.allow_descriptors(needed):
                return False
            self._allowed = needed
        self._by_attempt[attempt] = needed - self._reserved
        self._reserved = needed
        return True

    def release(self, attempt: int) -> None:
        self._reserved -= self._by_attempt.pop(attempt)
