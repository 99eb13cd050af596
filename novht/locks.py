"""Lets one Store at a time open a directory, as far as its file system allows."""

import errno
import fcntl
import hashlib
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from weakref import WeakSet

LOCK = "LOCK"
"""The file that LevelDB locks too."""

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_HELD = "another process holds its lock"

_locked_paths: set[Path] = set()
"""A process may take an fcntl lock twice, and loses it by closing any descriptor of the file."""
_locked_paths_guard = threading.Lock()
_host_locks: WeakSet[socket.socket] = WeakSet()


@contextmanager
def locked(directory: Path) -> Iterator[bool]:
    """Yields whether the file system has locks. If not, only this host's processes are kept out."""
    directory = directory.resolve()
    with ExitStack() as held:
        with _locked_paths_guard:
            if directory in _locked_paths:
                raise OSError("this process holds its lock already")
            _locked_paths.add(directory)
            held.callback(_locked_paths.remove, directory)
        if not (has_locks := _lock_file(directory / LOCK, held)):
            _lock_on_host(directory, held)
        yield has_locks


def _lock_file(path: Path, held: ExitStack) -> bool:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except OSError as error:
        if error.errno == errno.ELOOP:
            return False  # Another process is within `diverted`, or was killed there.
        raise
    held.callback(os.close, descriptor)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError) as error:
        raise OSError(_HELD) from error
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return False
        raise
    return True


def _lock_on_host(directory: Path, held: ExitStack) -> None:
    """Take the name of an abstract socket, which the kernel frees however its process ends."""
    identity = b"%d %s" % (directory.stat().st_ino, os.fsencode(directory))
    lock = held.enter_context(socket.socket(socket.AF_UNIX))
    _host_locks.add(lock)
    try:
        lock.bind(f"\0novht-{hashlib.sha256(identity).hexdigest()}")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise OSError(_HELD) from error
        raise


@contextmanager
def diverted(directory: Path) -> Iterator[None]:
    """Within the block, whoever opens the LOCK file gets a pipe, which Linux can always lock.

    LevelDB cannot be told to do without its lock. The caller must keep other processes out.
    """
    path = directory / LOCK
    with ExitStack() as made:
        for end in os.pipe():
            made.callback(os.close, end)
        path.unlink(missing_ok=True)
        path.symlink_to(f"/proc/self/fd/{end}")
        made.callback(path.unlink)
        yield


def _release_in_child() -> None:
    """A forked child does not inherit an fcntl lock, and must not prolong its stand-in."""
    for lock in list(_host_locks):
        lock.close()


os.register_at_fork(after_in_child=_release_in_child)
