"""The file by which a process shows that it is alive."""

import os
from functools import cache
from pathlib import Path

from msgspec import Struct


class Heartbeat(Struct, frozen=True):
    """A process shows that it is alive by rewriting this with a higher count."""

    host: str
    machine: str
    """Equal for processes that can see each other's pids."""
    pid: int
    born: int | None
    """The process's start time, which tells it from a later process with the same pid."""
    owns_process: bool = False
    """The process ends when the writer stops. A daemon inside a test's process does not own it."""
    count: int = 0
    has_stopped: bool = False
    is_cut_off: bool = False
    """The writer was stopped by a signal, or by the end of its allocation."""
    time: float = 0.0
    """The cluster's, which the next epoch does not go back behind. 0 if the writer has none."""
    leased: int = 0
    """The latest `count` at which the writer had a lease."""

    @classmethod
    def of_private_part(cls, host: str) -> "Heartbeat":
        """Stands in for a node with a private part, whose real heartbeat is not visible here."""
        return cls(host, "", 0, None)

    @property
    def has_private_part(self) -> bool:
        return not self.machine

    def __str__(self) -> str:
        return f"on {self.host}" if self.has_private_part else f"pid {self.pid} on {self.host}"

    @classmethod
    def of_this_process(cls, *, owns_process: bool = False) -> "Heartbeat":
        pid = os.getpid()
        return cls(os.uname().nodename, _machine(), pid, _born(pid), owns_process)

    @property
    def is_local(self) -> bool:
        return self.machine == _machine()

    @property
    def may_be_alive(self) -> bool:
        """Exact for a writer on this machine. For any other, only a clean stop shows at once."""
        if not self.is_local:
            return not self.has_stopped
        return _born(self.pid) == self.born and (self.owns_process or not self.has_stopped)


@cache
def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{os.uname().nodename} {boot} {os.readlink('/proc/self/ns/pid')}"


def _born(pid: int) -> int | None:
    """When a process started, in clock ticks; None if it has exited."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if state in (b"Z", b"X") else int(fields[18])
