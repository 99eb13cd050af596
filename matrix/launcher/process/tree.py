"""Finding, inspecting and signalling trees of processes, through /proc.

Any process but an unreaped child can vanish between two calls, and one that changed its user hides
from us and refuses our signals. Neither is an error here.
"""

import os
import signal
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from matrix.launcher.process import linux

_OUT_OF_REACH = (FileNotFoundError, ProcessLookupError, PermissionError)
_PAGE_BYTES = os.sysconf("SC_PAGESIZE")
_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_STATE, _PARENT, _FLAGS, _START = 0, 1, 6, 19
_PF_FORKNOEXEC = 0x40
_CPU_TIMES = slice(11, 15)


class ProcessIdentity(NamedTuple):
    """Names a process that is not our child, whose pid alone may come to be another's."""

    pid: int
    start_tick: int


class Resident(NamedTuple):
    """In bytes."""

    own: int
    mapped: int
    """Pages of files, which the kernel can drop."""


def adopt_orphans() -> None:
    """From now on, a descendant whose parent dies becomes a child of this process."""
    linux.set_child_subreaper()


def kill_descendants(spare: Collection[int] = ()) -> None:
    """SIGKILL and reap every descendant, except the spared children and their trees.

    The caller must have adopted orphans. Then whatever escapes one round, by forking during it,
    is a child in the next, and a round that finds no child proves that nothing is left.
    """
    while doomed := [pid for pid in children(os.getpid()) if pid not in spare]:
        for pid in trees(doomed):
            with suppress(*_OUT_OF_REACH):
                os.kill(pid, signal.SIGKILL)
        for pid in doomed:
            # Another thread may be waiting for the same child.
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def children(pid: int) -> list[int]:
    """The children of a process, zombies included. Exact only if none is reaped meanwhile."""
    threads = _listdir(f"/proc/{pid}/task")
    return [child for thread in threads for child in children_of_thread(pid, int(thread))]


def children_of_thread(pid: int, thread: int) -> list[int]:
    return list(map(int, _read(pid, f"task/{thread}/children").split()))


def trees(roots: Iterable[int]) -> list[int]:
    """These processes and their descendants, parents first."""
    found = list(roots)
    for pid in found:
        found += children(pid)
    return found


def signal_groups(pids: Collection[int], number: signal.Signals) -> None:
    """Signal these processes once each, along with their process groups.

    A signal to a group also reaches a child that is being forked. A group never spans sessions, so
    the group of an attempt's process contains nothing but that attempt's processes.
    """
    groups = []
    for pid in pids:
        with suppress(*_OUT_OF_REACH):
            groups.append(os.getpgid(pid))
    for group in dict.fromkeys(groups):
        # A wrapper that exec'd this process may have left it a child in the daemon's own group.
        if group != os.getpgrp():
            with suppress(*_OUT_OF_REACH):
                os.killpg(group, number)


def kill(pids: Collection[int]) -> None:
    """SIGKILL these processes and their groups."""
    signal_groups(pids, signal.SIGKILL)
    # A process may have left its group just before the group was signalled.
    for pid in pids:
        with suppress(*_OUT_OF_REACH):
            os.kill(pid, signal.SIGKILL)


def pin(pids: Iterable[int], cpus: Collection[int]) -> None:
    """Move every thread of these processes to `cpus`."""
    for pid in pids:
        for thread in _listdir(f"/proc/{pid}/task"):
            with suppress(*_OUT_OF_REACH):
                os.sched_setaffinity(int(thread), cpus)


def sessions(pids: Iterable[int]) -> set[int]:
    found = set()
    for pid in pids:
        with suppress(*_OUT_OF_REACH):
            found.add(os.getsid(pid))
    return found


def environment(pid: int) -> set[bytes]:
    """The NAME=value entries that the process was started with."""
    return set(_read(pid, "environ").split(b"\0"))


def open_files(pid: int) -> set[str]:
    """What a process's descriptors refer to: paths, or names such as pipe:[1234]."""
    found = set()
    for fd in _listdir(f"/proc/{pid}/fd"):
        with suppress(*_OUT_OF_REACH):
            found.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return found


def mapped_files(pid: int) -> set[bytes]:
    rows = (line.split(maxsplit=5) for line in _read(pid, "maps").splitlines())
    return {row[5] for row in rows if len(row) == 6}


def command_line(pid: int) -> bytes:
    """Empty once the process is exiting."""
    return _read(pid, "cmdline").rstrip(b"\0").replace(b"\0", b" ")


def cpu_seconds(pid: int) -> float:
    """With those of the children that it has reaped."""
    return sum(map(int, _status(pid)[_CPU_TIMES])) * _TICK_S


def is_busy(pid: int) -> bool:
    """Whether a thread of the process wants a CPU, or waits for a disk."""
    threads = map(int, _listdir(f"/proc/{pid}/task"))
    return any(_status(thread)[:1] in ([b"R"], [b"D"]) for thread in threads)


def is_before_exec(pid: int) -> bool:
    """Whether it was forked, and has yet to load a program of its own."""
    fields = _status(pid)
    return bool(fields and int(fields[_FLAGS]) & _PF_FORKNOEXEC)


def program(pid: int) -> bytes:
    with suppress(*_OUT_OF_REACH):
        return os.readlink(b"/proc/%d/exe" % pid)
    return b""


def started_before(pid: int) -> float:
    """A reading of the boot clock by which the process existed."""
    fields = _status(pid)
    return (int(fields[_START]) + 1) * _TICK_S if fields else float("inf")


def identity(pid: int) -> ProcessIdentity | None:
    fields = _status(pid)
    return ProcessIdentity(pid, int(fields[_START])) if fields else None


def parent(pid: int) -> ProcessIdentity | None:
    fields = _status(pid)
    return identity(int(fields[_PARENT])) if fields else None


def is_alive(process: ProcessIdentity) -> bool:
    fields = _status(process.pid)
    return bool(fields) and int(fields[_START]) == process.start_tick and fields[_STATE] != b"Z"


def _status(pid: int) -> list[bytes]:
    # These follow the program's name, which may contain spaces and parentheses.
    return _read(pid, "stat").rpartition(b")")[2].split()


def resident_bytes(pid: int) -> int:
    fields = _read(pid, "statm").split()
    return int(fields[1]) * _PAGE_BYTES if fields else 0


def resident_parts(pid: int) -> Resident:
    sizes = _sizes(pid, "status")
    mapped = sizes.get(b"RssFile", 0)
    return Resident(sizes.get(b"VmRSS", 0) - mapped, mapped)


def proportional_bytes(pid: int) -> int:
    """A process's memory, with each page divided among its sharers. Costs a walk over its pages.

    Mapped files are left out where the kernel can tell them apart, since it can drop their pages.
    """
    sizes = _sizes(pid, "smaps_rollup")
    if b"Pss_Anon" in sizes:
        return sizes[b"Pss_Anon"] + sizes[b"Pss_Shmem"]
    return sizes[b"Pss"] if sizes else resident_bytes(pid)


def peak_bytes(pid: int) -> int:
    """The most memory that a process has had resident since its last exec."""
    return _sizes(pid, "status")[b"VmHWM"]


def _sizes(pid: int, name: str) -> dict[bytes, int]:
    rows = (line.split() for line in _read(pid, name).splitlines() if line.endswith(b" kB"))
    return {row[0].rstrip(b":"): int(row[1]) * 1024 for row in rows}


def _read(pid: int, name: str) -> bytes:
    with suppress(*_OUT_OF_REACH), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def _listdir(path: str) -> list[str]:
    with suppress(*_OUT_OF_REACH):
        return os.listdir(path)
    return []
