"""Reading which libraries a program is linked to, without running it."""

import os
import struct

_MAGIC = b"\x7fELF\x02\x01"
"""64 bits, little-endian."""
_HEADER = struct.Struct("<32xQ16xH6x")
"""Where the program headers are, and how many."""
_SEGMENT = struct.Struct("<I4xQQ8xQ16x")
"""Type, offset, address and size in the file."""
_ENTRY = struct.Struct("<qQ")
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_NEEDED, _DT_STRTAB = 1, 5
_MOST_ENTRIES = 1024
_NAME_BYTES = 256


def needed_libraries(path: bytes) -> list[bytes]:
    """Those named by the program itself. None if it is a script, unreadable or damaged."""
    try:
        # Without O_NONBLOCK, a FIFO would stop the launcher.
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            return _needed(fd)
        finally:
            os.close(fd)
    except (OSError, ValueError, OverflowError, struct.error):
        return []


def _needed(fd: int) -> list[bytes]:
    header = os.pread(fd, _HEADER.size, 0)
    if not header.startswith(_MAGIC):
        return []
    start, count = _HEADER.unpack(header)
    segments = list(_SEGMENT.iter_unpack(os.pread(fd, count * _SEGMENT.size, start)))
    entries: list[tuple[int, int]] = []
    for kind, offset, _, size in segments:
        if kind == _PT_DYNAMIC:
            entries += _ENTRY.iter_unpack(
                os.pread(fd, min(size, _MOST_ENTRIES * _ENTRY.size), offset)
            )
            break
    names_address = dict(entries).get(_DT_STRTAB, -1)
    for kind, offset, address, size in segments:
        if kind == _PT_LOAD and address <= names_address < address + size:
            names = offset + names_address - address
            return [
                os.pread(fd, _NAME_BYTES, names + place).partition(b"\0")[0]
                for tag, place in entries
                if tag == _DT_NEEDED
            ]
    return []
