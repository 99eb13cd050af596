"""Keeps a daemon's resident memory near what it uses.

glibc gives each thread an arena, and keeps that as large as the thread's worst burst, such as a
compaction. So a daemon with many threads would grow for as long as it runs.
"""

import asyncio

from matrix.launcher.process.linux import libc

TRIM_S = 30.0
_M_ARENA_MAX = -8


def keep_small() -> None:
    """Call it on the loop, before any thread starts. Only the first arena can be trimmed whole."""
    if hasattr(libc, "malloc_trim"):  # Other C libraries have neither call, nor such arenas.
        libc.mallopt(_M_ARENA_MAX, 1)
        _trim()


def _trim() -> None:
    libc.malloc_trim(0)
    asyncio.get_running_loop().call_later(TRIM_S, _trim)
