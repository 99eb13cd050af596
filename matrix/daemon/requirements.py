"""What launchers need of a host, checked before its node joins a cluster.

It is apart from `machine`, which clients import too, to spare them the launcher's imports.
"""

import os
import platform
import re

from matrix.launcher.process import spawn
from matrix.model.errors import ClusterError


def check_host() -> None:
    try:
        spawn.attributes()
    except OSError:
        found = " ".join(platform.libc_ver()).strip() or "another C library"
        raise ClusterError(
            f"this host has {found}, whose posix_spawn cannot start a session. MATRIX needs glibc "
            "2.26 or later: use a newer system, or run it in a container that has one."
        ) from None
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        raise ClusterError(
            "this host's /proc does not list a process's children. MATRIX needs a kernel with "
            "CONFIG_PROC_CHILDREN, to find all that a task has started."
        )
    if [int(number) for number in re.findall(r"\d+", platform.release())[:2]] < [3, 19]:
        raise ClusterError(
            f"this host runs Linux {platform.release()}, which gives a task's orphans to whichever "
            "thread started the task. MATRIX needs Linux 3.19 or later to find them."
        )
