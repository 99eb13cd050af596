"""Reading which libraries a program is linked to, without running it."""

import os
import struct
from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_MAGIC = b"\x7fELF\x02\x01"
"""The start of a 64-bit, little-endian ELF file."""
_HEADER = struct.Struct("<32xQ16xH6x")
"""Where the program headers are, and how many."""
_SEGMENT = struct.Struct("<I4xQQ8xQ16x")
"""Type, offset, address and size in the file."""
_ENTRY = struct.Struct("<qQ")
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_NEEDED, _DT_STRTAB, _DT_STRSZ = 1, 5, 10
_MOST_ENTRIES = 1024
_NAME_BYTES = 256
_MOST_NAMES_BYTES = 16 << 20


class _Dynamic(NamedTuple):
    entries: list[tuple[int, int]]
    names: int
    """The offset in the file of the string table."""


def needed_libraries(path: bytes) -> list[bytes]:
    """The libraries that a program names. Empty for a script or an unreadable or damaged file."""

    def read(fd: int, dynamic: _Dynamic) -> list[bytes]:
        places = (dynamic.names + place for tag, place in dynamic.entries if tag == _DT_NEEDED)
        return [os.pread(fd, _NAME_BYTES, place).partition(b"\0")[0] for place in places]

    return _reading(path, read) or []


def dynamic_names(path: bytes) -> bytes:
    """The names of the program's dynamic symbols and libraries, with a NUL around each."""

    def read(fd: int, dynamic: _Dynamic) -> bytes:
        size = dict(dynamic.entries).get(_DT_STRSZ, 0)
        return os.pread(fd, min(size, _MOST_NAMES_BYTES), dynamic.names)

    return _reading(path, read) or b""


def _reading(path: bytes, read: Callable[[int, _Dynamic], T]) -> T | None:
    try:
        # Without O_NONBLOCK, a FIFO would hold the slot for ever.
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            return read(fd, dynamic) if (dynamic := _dynamic_section(fd)) else None
        finally:
            os.close(fd)
    except (OSError, ValueError, OverflowError, struct.error):
        return None


def _dynamic_section(fd: int) -> _Dynamic | None:
    header = os.pread(fd, _HEADER.size, 0)
    if not header.startswith(_MAGIC):
        return None
    start, count = _HEADER.unpack(header)
    segments = list(_SEGMENT.iter_unpack(os.pread(fd, count * _SEGMENT.size, start)))
    entries: list[tuple[int, int]] = []
    for segment_type, offset, _, size in segments:
        if segment_type == _PT_DYNAMIC:
            entries += _ENTRY.iter_unpack(
                os.pread(fd, min(size, _MOST_ENTRIES * _ENTRY.size), offset)
            )
            break
    names_address = dict(entries).get(_DT_STRTAB, -1)
    for segment_type, offset, address, size in segments:
        if segment_type == _PT_LOAD and address <= names_address < address + size:
            return _Dynamic(entries, offset + names_address - address)
    return None
