"""A process's sign of life."""

import os
import socket
from functools import cache
from pathlib import Path

from msgspec import Struct


class Heartbeat(Struct, frozen=True):
    """Its writer rewrites it with a higher count every ping."""

    host: str
    machine: str
    """Equal for processes that can see each other's pids."""
    pid: int
    born: int | None
    """Tells the process from a later one with its pid."""
    owns_process: bool = False
    """The process ends when the writer does."""
    count: int = 0
    has_stopped: bool = False
    is_cut_off: bool = False
    """It was stopped by a signal, or by the end of its allocation."""

    @classmethod
    def away(cls, host: str) -> "Heartbeat":
        """Stands for a node whose heartbeats do not show here."""
        return cls(host, "", 0, None)

    @property
    def is_away(self) -> bool:
        return not self.machine

    def __str__(self) -> str:
        return f"on {self.host}" if self.is_away else f"pid {self.pid} on {self.host}"

    @classmethod
    def of_this_process(cls, *, owns_process: bool = False) -> "Heartbeat":
        pid = os.getpid()
        return cls(socket.gethostname(), _machine(), pid, _born(pid), owns_process)

    @property
    def is_local(self) -> bool:
        return self.machine == _machine()

    @property
    def may_be_alive(self) -> bool:
        """Exact for a local writer. Of any other, only a clean stop shows at one look."""
        if not self.is_local:
            return not self.has_stopped
        return _born(self.pid) == self.born and (self.owns_process or not self.has_stopped)


@cache
def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"


def _born(pid: int) -> int | None:
    """When a process started, in clock ticks; None if it has exited."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if state in (b"Z", b"X") else int(fields[18])
