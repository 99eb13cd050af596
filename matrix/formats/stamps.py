"""Stamps: hashes by which to tell later whether the files of an input or output have changed.

A small file is known by its contents. A large one is known by its size, both its ends, and its time
of modification, which is only ever compared with an earlier reading of the same field.

Every file is opened. On NFS that, unlike `stat`, asks the server and not the host's cache.
"""

import glob
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import blake2b

from matrix.formats.globs import NameIndex, covers
from matrix.model.outcome import MISSING
from matrix.model.paths import FileQuery, literal

WHOLE_BYTES = 256 << 10
"""A file up to this size is read whole."""
END_BYTES = 16 << 10
_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
_DIRECTORY = b"directory"

_Describe = Callable[[bytes], bytes | None]


class Stamper:
    """It lists a directory for a glob only once, so use a new one to look again."""

    def __init__(self, cluster_dir: bytes) -> None:
        self._cluster_dir = cluster_dir
        self._listings: dict[bytes, NameIndex] = {}

    def stamp(self, query: FileQuery) -> int:
        return self._hash(query, _contents)

    def fingerprint(self, path: bytes) -> int:
        """Unlike a stamp, it changes whenever a file is written, even with the same bytes."""
        return self._hash(FileQuery(path), _status)

    def _hash(self, query: FileQuery, describe: _Describe) -> int:
        """No directory above the files counts, so the whole project may move."""
        name = literal(query.path)
        if (described := describe(name or query.path)) is None:
            if name:
                return MISSING
            top, paths = _fixed_directory(query.path), self._matches(query.path)
        elif described.startswith(_DIRECTORY):
            top, paths = name or query.path, [name or query.path]
        else:
            return _number(blake2b(described, digest_size=8).digest())
        digest, is_found = blake2b(digest_size=8), False
        for path, described in self._walk(paths, query.without, describe):
            digest.update(b"%b\0%d\0%b" % (path[len(top) :], len(described), described))
            is_found = True
        return _number(digest.digest()) if is_found else MISSING

    def _matches(self, pattern: bytes) -> list[bytes]:
        folders, _, last = pattern.rpartition(b"/")
        if not (folder := literal(folders)) or last == b"**":
            return sorted(glob.iglob(pattern, recursive=True))
        if folder not in self._listings:
            self._listings[folder] = NameIndex(_listing(folder))
        names = self._listings[folder].matching(last)
        is_dotted = last.startswith(b".")
        return [folder + b"/" + name for name in names if is_dotted or not name.startswith(b".")]

    def _walk(
        self, paths: list[bytes], without: tuple[bytes, ...], describe: _Describe
    ) -> Iterator[tuple[bytes, bytes]]:
        """A link to a directory is followed only if it is in `paths`, so there is no cycle."""
        left = [(path, True) for path in reversed(paths)]
        while left:
            path, is_named = left.pop()
            if path == self._cluster_dir or any(covers(one, path) for one in without):
                continue
            if (described := describe(path)) is None:
                continue
            is_directory = described.startswith(_DIRECTORY)
            # One that the task made for its outputs was not there when the task started.
            if is_named or not is_directory:
                yield path, described
            if is_directory and (is_named or not os.path.islink(path)):
                left += ((path + b"/" + one, False) for one in sorted(_listing(path), reverse=True))


def _contents(path: bytes) -> bytes | None:
    try:
        descriptor = _open(path)
    except PermissionError:
        return _status(path)
    except (OSError, ValueError):
        return None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return _DIRECTORY if stat.S_ISDIR(status.st_mode) else b"special"
        if (size := status.st_size) <= WHOLE_BYTES:
            return b"small" + os.read(descriptor, size)
        ends = os.read(descriptor, END_BYTES), os.pread(descriptor, END_BYTES, size - END_BYTES)
        return b"large %d %d %b%b" % (size, status.st_mtime_ns, *ends)
    except OSError:
        return None
    finally:
        os.close(descriptor)


def _status(path: bytes) -> bytes | None:
    try:
        with suppress(PermissionError):
            os.close(_open(path))
        link, target = os.lstat(path), os.stat(path)
    except (OSError, ValueError):
        return None
    kind = _DIRECTORY if stat.S_ISDIR(target.st_mode) else b"file"
    facts = target.st_ino, target.st_size, target.st_mtime_ns, target.st_ctime_ns, link.st_ctime_ns
    return b"%b %d %d %d %d %d" % (kind, *facts)


def _open(path: bytes) -> int:
    """NFS remembers that a name was missing, until the directory is opened and found changed."""
    with suppress(FileNotFoundError):
        return os.open(path, _FLAGS)
    if (folder := os.path.dirname(path)) != path:
        os.close(_open(folder))
    return os.open(path, _FLAGS)


def _listing(folder: bytes) -> list[bytes]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        return []


def _fixed_directory(pattern: bytes) -> bytes:
    while (name := literal(pattern)) is None:
        pattern = os.path.dirname(pattern)
    return name


def _number(digest: bytes) -> int:
    """Above MISSING and UNTOUCHED."""
    return int.from_bytes(digest) | 2
