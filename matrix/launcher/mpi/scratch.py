"""Host files and scratch directories, under a directory that only this user can enter."""

import itertools
import os
import shutil
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from matrix.launcher.errors import start_error
from matrix.launcher.threads import Threads, waiting_to

_IDLE_HOSTFILES = 32


class Scratch:
    """Creating and deleting a file would cost a short task a tenth of its time, so host files are
    shared between attempts and kept for the next.

    A task or a cleaner of /tmp may remove any file at any time. The file is then made anew.
    The directory of a launcher that was killed is removed by the next one on its host.

    TMPDIR may be on a shared file system, so `hostfile` and `new_directory` are for threads.
    """

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._root: bytes | None = None
        self._held = ExitStack()
        """Closing it removes the root."""
        self._root_lock = threading.Lock()
        self._names = itertools.count(1)
        self._hostfiles: dict[bytes, bytes] = {}
        """Paths by content, the least recently used first."""
        self._users: Counter[bytes] = Counter()
        self._lock = threading.Lock()
        """Guards those two. The loop takes it, so it is never held during a call on a file."""

    def hold(self, content: bytes) -> None:
        """Keep the host file with this content until `release`."""
        with self._lock:
            self._users[content] += 1

    def release(self, content: bytes) -> None:
        with self._lock:
            self._users[content] -= 1
            if not self._users[content]:
                del self._users[content]

    def hostfile(self, content: bytes) -> bytes:
        """The path of a file with this content, which the caller holds."""
        waiting_to("write a host file under", _base())
        path = known = self._hostfiles.get(content)
        if path is None or not os.access(path, os.R_OK):
            try:
                path = self._new_path()
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o400), "wb") as file:
                    file.write(content)
            except OSError as error:
                raise start_error(error, "write a host file under", _base()) from error
        unwanted = []
        with self._lock:
            if (latest := self._hostfiles.pop(content, path)) not in (known, path):
                # Another thread has made one too, and its task may be using that.
                unwanted.append(path)
                path = latest
            self._hostfiles[content] = path
            if len(self._hostfiles) > len(self._users) + _IDLE_HOSTFILES:
                oldest = next(kept for kept in self._hostfiles if kept not in self._users)
                unwanted.append(self._hostfiles.pop(oldest))
        for each in unwanted:
            with suppress(OSError):
                os.unlink(each)
        return path

    def new_directory(self) -> bytes:
        waiting_to("make a directory under", _base())
        try:
            os.mkdir(path := self._new_path(), 0o700)
        except OSError as error:
            raise start_error(error, "make a directory under", _base()) from error
        return path

    def clear(self) -> None:
        """Have every file removed. No attempt may be using any."""
        if self._root is not None:
            self._threads.run(partial(_release, self._held, self._root))
        with self._lock:
            self._root, self._held = None, ExitStack()
            self._hostfiles.clear()

    def _new_path(self) -> bytes:
        root = self._root
        if root is None or not _is_ours(root):
            with self._root_lock:
                if self._root is None or self._root == root:
                    from novht.scratch import within

                    base = Path(os.fsdecode(_base() if os.path.isdir(_base()) else b"/tmp"))
                    self._held.close()
                    self._root = bytes(self._held.enter_context(within(base)))
                root = self._root
        return b"%b/%d" % (root, next(self._names))


def remove_tree(path: bytes) -> None:
    waiting_to("remove", path)
    shutil.rmtree(os.fsdecode(path), ignore_errors=True)


def _release(held: ExitStack, root: bytes) -> None:
    waiting_to("remove", root)
    held.close()


def _base() -> bytes:
    base = os.environb.get(b"TMPDIR", b"")
    return base if os.path.isabs(base) else b"/tmp"


def _is_ours(path: bytes) -> bool:
    """Once our directory has been removed, another user could take its name."""
    with suppress(FileNotFoundError):
        return os.lstat(path).st_uid == os.geteuid()
    return False
