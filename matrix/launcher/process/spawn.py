"""posix_spawn, called in the C library.

os.posix_spawn will not do. Where Python was built for an old C library, as conda's is, it cannot
start a session. It also converts the whole environment again for every call.
"""

import ctypes
import os
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TypeAlias

from matrix.launcher.process.linux import SignalSet, libc

Strings: TypeAlias = "ctypes.Array[ctypes.c_char_p]"
Streams = tuple[int, int, int]
"""The descriptors that become a child's 0, 1 and 2."""

_SETSIGDEF, _SETSIGMASK, _SETSID = 0x04, 0x08, 0x80
_Opaque = ctypes.c_uint64 * 64
"""Room for a posix_spawnattr_t or a posix_spawn_file_actions_t."""


def strings(items: Sequence[bytes]) -> Strings:
    """As C takes an argument list or an environment. An item ends at its first NUL."""
    return _array_type(len(items) + 1)(*items)


def spawn(path: bytes, argv: Sequence[bytes], environment: Strings, streams: Streams) -> int:
    """Start a program in a new session, with no signal ignored or blocked."""
    if b"\0" in b"".join(argv):
        raise ValueError("an argument holds a null byte")
    actions = _file_actions(streams).memory
    _checked(libc.posix_spawn(_pid, path, actions, attributes(), strings(argv), environment))
    return int(_pid[0])


def _checked(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))


class _FileActions:
    def __init__(self, streams: Streams) -> None:
        self.memory = _Opaque()
        self._destroy = libc.posix_spawn_file_actions_destroy
        _checked(libc.posix_spawn_file_actions_init(self.memory))
        for target, fd in enumerate(streams):
            _checked(libc.posix_spawn_file_actions_adddup2(self.memory, fd, target))

    def __del__(self) -> None:
        self._destroy(self.memory)


_file_actions = lru_cache(maxsize=256)(_FileActions)
"""They name descriptors only by number, and the same few numbers keep coming back."""


@lru_cache(maxsize=64)
def _array_type(length: int) -> type[Strings]:
    return ctypes.c_char_p * length


@cache
def attributes() -> object:
    """Raises OSError if the C library cannot start a session, as glibc before 2.26 cannot."""
    memory, none, every = _Opaque(), SignalSet(), SignalSet()
    libc.sigfillset(every)
    _checked(libc.posix_spawnattr_init(memory))
    _checked(libc.posix_spawnattr_setsigmask(memory, none))
    _checked(libc.posix_spawnattr_setsigdefault(memory, every))
    _checked(libc.posix_spawnattr_setflags(memory, _SETSIGDEF | _SETSIGMASK | _SETSID))
    return memory


_pid = (ctypes.c_int * 1)()
