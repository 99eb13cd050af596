"""Reads a LevelDB manifest, as doc/log_format.md and db/version_edit.cc of LevelDB define it."""

import struct
from collections.abc import Iterator
from io import BytesIO

_BLOCK_BYTES = 32768
_HEADER = struct.Struct("<IHB")
"""A fragment's checksum, length and type."""
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
_NEW_TABLE = 7
_FIELDS = {1: "s", 2: "n", 3: "n", 4: "n", 5: "ns", 6: "nn", _NEW_TABLE: "nnnss", 9: "n"}
"""The numbers and strings that follow each tag. A table's own number is its second field."""


def tables_in(manifest: bytes) -> set[int]:
    """The number of every table that the manifest has ever added, or ValueError.

    This checks no checksum, so it suits only a manifest that LevelDB has just accepted.
    """
    tables = set()
    for record in _records(manifest):
        edit = BytesIO(record)
        while edit.tell() < len(record):
            if (tag := _number(edit)) not in _FIELDS:
                raise ValueError(f"unknown tag {tag}")
            fields = [
                _number(edit) if kind == "n" else len(edit.read(_number(edit)))
                for kind in _FIELDS[tag]
            ]
            if tag == _NEW_TABLE:
                tables.add(fields[1])
    return tables


def _records(manifest: bytes) -> Iterator[bytes]:
    """Like LevelDB, this ignores a last record that was cut short."""
    record = b""
    for start in range(0, len(manifest), _BLOCK_BYTES):
        block = BytesIO(manifest[start : start + _BLOCK_BYTES])
        while len(header := block.read(_HEADER.size)) == _HEADER.size:
            _, length, kind = _HEADER.unpack(header)
            if kind not in (_WHOLE, _FIRST, _MIDDLE, _LAST):
                raise ValueError(f"unknown type of fragment {kind}")
            if len(fragment := block.read(length)) < length:
                break
            record = fragment if kind in (_WHOLE, _FIRST) else record + fragment
            if kind in (_WHOLE, _LAST):
                yield record


def _number(edit: BytesIO) -> int:
    number = shift = 0
    while byte := edit.read(1):
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
        shift += 7
    raise ValueError("a record ends within a number")
