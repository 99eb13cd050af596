"""Host files and scratch directories, under a directory that only this user can enter."""

import os
import shutil
from collections import Counter
from contextlib import suppress

from matrix.launcher.errors import start_error

_IDLE_HOSTFILES = 32


class Scratch:
    """Creating and deleting a file would cost a short task a tenth of its time, so host files are
    shared between attempts and kept for the next.

    A task or a cleaner of /tmp may remove any file at any time. The file is then made anew.
    """

    def __init__(self) -> None:
        base = os.environb.get(b"TMPDIR", b"")
        self._base = base if os.path.isabs(base) and os.path.isdir(base) else b"/tmp"
        self._root: bytes | None = None
        self._names = 0
        self._hostfiles: dict[bytes, bytes] = {}
        """Paths by content, the least recently taken first."""
        self._users: Counter[bytes] = Counter()

    def take_hostfile(self, content: bytes) -> bytes:
        path = self._hostfiles.pop(content, None)
        if path is None or not os.access(path, os.R_OK):
            try:
                path = self._new_path()
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o400), "wb") as file:
                    file.write(content)
            except OSError as error:
                raise start_error(error, "write a host file under", self._base) from error
        self._hostfiles[content] = path
        self._users[content] += 1
        return path

    def return_hostfile(self, content: bytes) -> None:
        self._users[content] -= 1
        if not self._users[content]:
            del self._users[content]
        if len(self._hostfiles) > len(self._users) + _IDLE_HOSTFILES:
            oldest = next(kept for kept in self._hostfiles if kept not in self._users)
            with suppress(OSError):
                os.unlink(self._hostfiles.pop(oldest))

    def new_directory(self) -> bytes:
        try:
            os.mkdir(path := self._new_path(), 0o700)
        except OSError as error:
            raise start_error(error, "make a directory under", self._base) from error
        return path

    def clear(self) -> None:
        """Remove every file. No attempt may be using any."""
        if self._root is not None:
            remove_tree(self._root)
        self._root = None
        self._hostfiles.clear()

    def _new_path(self) -> bytes:
        if self._root is None or not _is_ours(self._root):
            root = os.path.join(self._base, b"matrix-" + os.urandom(6).hex().encode())
            os.mkdir(root, 0o700)
            self._root = root
        self._names += 1
        return b"%b/%d" % (self._root, self._names)


def remove_tree(path: bytes) -> None:
    shutil.rmtree(os.fsdecode(path), ignore_errors=True)


def _is_ours(path: bytes) -> bool:
    """Once our directory has been removed, another user could take its name."""
    with suppress(FileNotFoundError):
        return os.lstat(path).st_uid == os.geteuid()
    return False
