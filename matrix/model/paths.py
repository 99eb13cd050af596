"""The inputs and outputs of tasks. Each is a glob, in which a task's own values are escaped."""

import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from msgspec import Struct

from matrix.model.pattern import Pattern
from matrix.model.quoting import WILDCARD, inside_glob

_UNTIDY = re.compile(rb"\./|/(?:[/.]|\Z)")
_ESCAPED = re.compile(rb"\[([*?[])\]")
_escaped = lru_cache(maxsize=16)(inside_glob)


class FileQuery(Struct, frozen=True, array_like=True, gc=False):
    """The files that one stamp covers. All paths are absolute globs."""

    path: bytes
    without: tuple[bytes, ...] = ()
    """A task's own outputs, which are no part of an input that would take them in."""


def paths_of(patterns: Iterable[Pattern], index: int, values: Sequence[bytes]) -> list[bytes]:
    """One task's inputs or outputs. An empty cell names none."""
    paths = []
    for pattern in patterns:
        if path := pattern.fill(index, values):
            paths.append(os.path.normpath(path) if _UNTIDY.search(path) else path)
    return paths


def absolute(directory: bytes, path: bytes) -> bytes:
    """`path` is from `paths_of`, and `directory` is no glob."""
    if path.startswith(b"/"):
        return path
    joined = b"%b/%b" % (_escaped(directory), path)
    return os.path.normpath(joined) if path.startswith(b".") or directory == b"/" else joined


def literal(path: bytes) -> bytes | None:
    """The one name that a glob without a wildcard stands for."""
    if not WILDCARD.search(path):
        return path
    return None if WILDCARD.search(_ESCAPED.sub(b"", path)) else _ESCAPED.sub(rb"\1", path)


def shown(path: bytes) -> bytes:
    return literal(path) or path


def input_query(directory: bytes, path: bytes, outputs: Sequence[bytes]) -> FileQuery:
    whole = absolute(directory, path)
    is_local = not (path.startswith((b"/", b".")) or WILDCARD.search(path))
    if is_local and not any(one.startswith((path, b"/", b".")) for one in outputs):
        return FileQuery(whole)
    inside = WILDCARD.split(whole + b"/", 1)[0]
    own = (absolute(directory, output) for output in outputs)
    near = (one for one in own if one.startswith(inside) and one != whole)
    # No more than need be, so that tasks with the same input share its query.
    return FileQuery(whole, tuple(one for one in near if _may_meet(whole, one)))


def _may_meet(path: bytes, output: bytes) -> bool:
    if (name := literal(output)) is not None:
        return covers(path, name)
    # Of two globs, one's fixed ending must end the other's, unless one reaches into the other.
    ends = sorted((re.split(rb"[*?\]]", one)[-1] for one in (path, output)), key=len)
    return ends[1].endswith(ends[0]) or path.count(b"/") != output.count(b"/")


def covers(glob: bytes, path: bytes) -> bool:
    """Whether the glob names this path, or a directory above it. Only `**` stands for a slash."""
    return _covers(glob.split(b"/"), path.split(b"/"))


def _covers(globs: list[bytes], names: list[bytes]) -> bool:
    for at, glob in enumerate(globs):
        if glob == b"**":
            return any(_covers(globs[at + 1 :], names[rest:]) for rest in range(at, len(names)))
        if at == len(names) or not (glob == names[at] or fnmatchcase(names[at], glob)):
            return False
    return True
