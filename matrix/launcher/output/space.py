"""Waiting for space on a full disk. Only threads call this."""

import errno
import os
import time
from collections.abc import Callable
from typing import TypeVar

from matrix.launcher.loop import clock
from matrix.launcher.threads import waiting_to

T = TypeVar("T")

PATIENCE_S = 15.0
HEADROOM_BYTES = 32 << 20
"""Output leaves this much free, or an eighth of a small disk, for the stores to record results."""
_RETRY_S = 0.25


def check_headroom(fd: int, size: int) -> None:
    """Raise ENOSPC unless the disk of this file can spare `size` bytes."""
    disk = os.fstatvfs(fd)
    headroom = min(HEADROOM_BYTES, disk.f_blocks * disk.f_frsize // 8)
    # Some file systems do not tell their size.
    if disk.f_blocks and disk.f_bavail * disk.f_frsize < headroom + size:
        kept = f"the last {headroom / 2**20:.3g} MiB are kept for recording results"
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} ({kept})")


class SpaceWait:
    """Repeats calls that one disk refuses for want of space, until it has been full for PATIENCE_S.

    From then on they fail at once, until one succeeds. Otherwise each task would wait anew.
    """

    def __init__(self) -> None:
        self._full_since: float | None = None

    def repeat(self, call: Callable[[], T], action: str, path: bytes) -> T:
        waiting_to(action, path)
        refused: float | None = None
        while True:
            try:
                result = call()
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                now = clock()
                since = self._full_since = self._full_since or now
                # Smaller writes may succeed meanwhile, and must not keep this one waiting for ever.
                refused = min(refused or now, since)
                if now - refused >= PATIENCE_S:
                    raise
                waiting_to(action, path, full_since=refused)
                time.sleep(_RETRY_S)
            else:
                self._full_since = None
                return result
