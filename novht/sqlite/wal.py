"""Reads a write-ahead log, as "Database File Format" in SQLite's documentation defines it."""

import struct
from pathlib import Path

_HEADER = struct.Struct(">4I8s2I")
"""Magic number, version, page size, checkpoint number, salt and checksum."""
_FRAME = struct.Struct(">2I8s2I")
"""Page number, the database's size if the frame ends a commit, salt and checksum."""
_BYTE_ORDERS = {0x377F0682: "<", 0x377F0683: ">"}


def has_commit(path: Path) -> bool:
    """Whether SQLite would recover at least one commit from this log."""
    if not path.exists():
        return False
    with path.open("rb") as log:
        if len(header := log.read(_HEADER.size)) < _HEADER.size:
            return False
        magic, _, page_bytes, _, salt, *stored = _HEADER.unpack(header)
        order = _BYTE_ORDERS.get(magic)
        if order is None or (checksum := _add([0, 0], header[:-8], order)) != stored:
            return False
        frame_bytes = _FRAME.size + page_bytes
        while len(frame := log.read(frame_bytes)) == frame_bytes:
            _, ends_commit, frame_salt, *stored = _FRAME.unpack_from(frame)
            checksum = _add(checksum, frame[:8] + frame[_FRAME.size :], order)
            if frame_salt != salt or checksum != stored:
                return False
            if ends_commit:
                return True
    return False


def _add(checksum: list[int], data: bytes, order: str) -> list[int]:
    first, second = checksum
    for even, odd in struct.iter_unpack(f"{order}2I", data):
        first = (first + even + second) & 0xFFFFFFFF
        second = (second + odd + first) & 0xFFFFFFFF
    return [first, second]
