"""Stamps: hashes by which to tell later whether the files of an input or output have changed.

A small file is known by its contents. A large one is known by its size, both its ends, and its time
of modification, which is only ever compared with an earlier reading of the same field.

A stamp's last bits count the files, so that a directory which has lost one can be told from one
that has only changed.

Every file is opened. On NFS that, unlike `stat`, asks the server and not the host's cache.
"""

import glob
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import blake2b

from matrix.formats.globs import NameIndex
from matrix.model.outcome import MISSING
from matrix.model.paths import FileQuery, covers, literal
from matrix.model.quoting import WILDCARD

WHOLE_BYTES = 256 << 10
"""A file up to this size is read whole."""
END_BYTES = 16 << 10
_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
_DIRECTORY = b"directory"
_COUNT = (1 << 22) - 1

_Describe = Callable[[bytes], bytes | None]


def has_fewer_files(now: int, then: int) -> bool:
    return now & _COUNT < then & _COUNT


def keeping_count(now: int, then: int) -> int:
    """The new stamp, with the old one's count. Files that others have added need not stay."""
    return now & ~_COUNT | then & _COUNT


class Stamper:
    """It lists a directory for a glob only once, so use a new one to look again."""

    def __init__(self, cluster_dir: bytes) -> None:
        self._cluster_dir = cluster_dir
        self._listings: dict[bytes, list[bytes] | NameIndex] = {}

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
            return _number(blake2b(described, digest_size=8).digest(), 1)
        digest, is_found, files = blake2b(digest_size=8), False, 0
        for path, described in self._walk(paths, query.without, describe):
            digest.update(b"%b\0%d\0%b" % (path[len(top) :], len(described), described))
            is_found, files = True, files + (not described.startswith(_DIRECTORY))
        return _number(digest.digest(), files) if is_found else MISSING

    def _matches(self, pattern: bytes) -> list[bytes]:
        folders, _, last = pattern.rpartition(b"/")
        if not (folder := literal(folders)) or last == b"**":
            with suppress(RecursionError, ValueError):
                return sorted(glob.iglob(pattern, recursive=True))
            return []
        # An index pays only from the second glob on, and an attempt seldom has one.
        if (listed := self._listings.get(folder)) is None:
            listed = self._listings[folder] = _listing(folder)
            head = WILDCARD.split(last, 1)[0]
            listed = NameIndex(name for name in listed if name.startswith(head))
        elif isinstance(listed, list):
            listed = self._listings[folder] = NameIndex(listed)
        names = listed.matching(last)
        is_dotted = last.startswith(b".")
        return [folder + b"/" + name for name in names if is_dotted or not name.startswith(b".")]

    def _walk(
        self, paths: list[bytes], without: tuple[bytes, ...], describe: _Describe
    ) -> Iterator[tuple[bytes, bytes]]:
        """Links are followed, but not twice, nor to a directory that they are in."""
        left, followed = [(path, True) for path in reversed(paths)], set[bytes]()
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
            if is_directory and (is_named or _may_enter(path, followed)):
                left += ((path + b"/" + one, False) for one in sorted(_listing(path), reverse=True))


def _may_enter(path: bytes, followed: set[bytes]) -> bool:
    if not os.path.islink(path):
        return True
    target, here = os.path.realpath(path), os.path.realpath(os.path.dirname(path))
    is_new = target not in followed and os.path.commonpath((target, here)) != target
    followed.add(target)
    return is_new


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
    folder = b"/"
    for name in path.split(b"/")[:-1]:
        with suppress(PermissionError):
            os.close(os.open(folder := os.path.join(folder, name), _FLAGS))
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


def _number(digest: bytes, files: int) -> int:
    """Above MISSING and UNTOUCHED."""
    return (int.from_bytes(digest) | 1 << 63) & ~_COUNT | min(files, _COUNT)
