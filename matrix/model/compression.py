"""A chunk's inputs and its lists of results are stored deflated, if they are many and small.

Neighbouring tasks then repeat each other, and shrink to about a tenth.
The store itself compresses nothing.
"""

import zlib

LEAST_TASKS = 16
MAX_TASK_BYTES = 1024
"""Larger tasks carry users' data, which may not shrink and would stall the daemon in vain."""
_MARK = b"\xc1"
"""The one byte that MessagePack never uses."""


def deflated(encoded: bytes, tasks: int) -> bytes:
    if tasks < LEAST_TASKS or len(encoded) > tasks * MAX_TASK_BYTES:
        return encoded
    return _MARK + zlib.compress(encoded, zlib.Z_BEST_SPEED)


def inflated(stored: bytes) -> bytes:
    return zlib.decompress(stored[1:]) if stored.startswith(_MARK) else stored
