"""posix_spawn, called in the C library, by several threads at once.

os.posix_spawn will not do. Where Python was built for an old C library, as conda's is, it cannot
start a session. It also converts the whole environment again for every call, and keeps the
interpreter's lock until the program is loaded.
"""

import ctypes
import errno
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import TypeAlias

from matrix.launcher.errors import Withdrawn
from matrix.launcher.loop import clock
from matrix.launcher.process.fork import fork_exec
from matrix.launcher.process.inheritance import TaskInheritance
from matrix.launcher.process.linux import libc, signal_set, unshare_directory_and_umask
from matrix.launcher.threads import waiting_to
from matrix.model.process import Signals

Strings: TypeAlias = "ctypes.Array[ctypes.c_char_p]"
Descriptors = tuple[tuple[int, int], ...]
"""Pairs of a descriptor of the launcher's, and the number that it gets in the child."""

HAS_CHDIR_ACTION = hasattr(libc, "posix_spawn_file_actions_addchdir_np")
"""glibc has it from 2.29."""
_USUAL_S = 0.05
"""A spawn that takes longer than this has been waiting for the file system."""
_VERDICT_S = 0.005
_SETSIGDEF, _SETSIGMASK, _SETSID = 0x04, 0x08, 0x80
_SIGNALS = frozenset(range(1, 65))
_Opaque = ctypes.c_uint64 * 64
"""Room for a posix_spawnattr_t or a posix_spawn_file_actions_t."""
_Pid = ctypes.c_int * 1
_shared_directory = threading.Lock()


def strings(items: Sequence[bytes]) -> Strings:
    """As C takes an argument list or an environment. An item ends at its first NUL."""
    return _array_type(len(items) + 1)(*items)


class Start:
    """One thread's work for an execution, in which it may spawn one child.

    The loop may withdraw it at any moment. After that, either the child is already listed in /proc,
    or it never runs its program.
    """

    pid = 0
    called = 0.0
    """A reading of the boot clock. The child is no older."""
    running_since = 0.0
    _is_withdrawn = False
    _path: "ctypes.Array[ctypes.c_char] | None" = None

    def __init__(self, lease_end: Callable[[], float]) -> None:
        self._lease_end = lease_end

    def withdraw(self) -> None:
        self._is_withdrawn = True
        # The thread may be past its last check.
        self._spoil_path()

    def check(self) -> None:
        # After a suspension this thread may wake first. The loop soon renews the lease, or ends it.
        while clock() >= self._lease_end() and not self._is_withdrawn:
            time.sleep(_VERDICT_S)
        if self._is_withdrawn:
            raise Withdrawn

    def spawn(
        self,
        path: bytes,
        argv: Sequence[bytes],
        environment: Strings,
        directory: bytes,
        descriptors: Descriptors,
        inheritance: TaskInheritance,
    ) -> None:
        """Start a program in a new session."""
        if b"\0" in b"".join(argv) or b"\0" in directory:
            raise ValueError("an argument holds a null byte")
        waiting_to("start", path)
        arguments, name = strings(argv), path + b"\0"
        self._path = buffer = _buffer_type(len(name)).from_buffer_copy(name)
        try:
            if inheritance.enter(revoke := self._spoil_path):
                try:
                    self._posix_spawn(arguments, environment, directory, descriptors, inheritance)
                except OSError as error:
                    # A fork will do if the loan was revoked, or a descriptor is beyond the limit.
                    if buffer.value and error.errno != errno.EBADF:
                        raise
                finally:
                    inheritance.leave(revoke)
            if not self.pid:
                self._path = shared = _in_shared_memory(name)
                self.check()
                self.called = clock()
                execve = shared, arguments, environment
                self.pid = fork_exec(execve, directory, descriptors, inheritance.impose)
        except OSError:
            self.check()
            raise
        self.running_since = max(self.called, clock() - _USUAL_S)

    def _posix_spawn(
        self,
        argv: Strings,
        environment: Strings,
        directory: bytes,
        descriptors: Descriptors,
        inheritance: TaskInheritance,
    ) -> None:
        actions = _file_actions(descriptors, directory if HAS_CHDIR_ACTION else None)
        signals, pid = attributes(inheritance.state.ignored, inheritance.state.blocked), _Pid()
        self.check()
        self.called = clock()
        if HAS_CHDIR_ACTION:
            code = libc.posix_spawn(pid, self._path, actions.memory, signals, argv, environment)
        else:
            with _inside(directory):
                code = libc.posix_spawn(pid, self._path, actions.memory, signals, argv, environment)
        if code:
            _checked(code)
        self.pid = pid[0]

    def _spoil_path(self) -> None:
        """The child shares this memory until it execs, and so finds an empty path."""
        if self._path is not None:
            self._path[0] = b"\0"


def _in_shared_memory(data: bytes) -> "ctypes.Array[ctypes.c_char]":
    """A forked child sees what is written to this later."""
    buffer = _buffer_type(len(data)).from_buffer(mmap.mmap(-1, len(data)))
    buffer.raw = data
    return buffer


@contextmanager
def _inside(directory: bytes) -> Iterator[None]:
    """Enter the directory, for a child to inherit.

    A container may refuse a thread a working directory of its own. Threads then take turns.
    """
    with nullcontext() if unshare_directory_and_umask() else _shared_directory:
        os.chdir(directory)
        try:
            yield
        finally:
            # Staying would keep the directory's file system from being unmounted.
            os.chdir("/")


def _checked(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))


class _FileActions:
    def __init__(self, descriptors: Descriptors, directory: bytes | None) -> None:
        self.memory = _Opaque()
        self._destroy = libc.posix_spawn_file_actions_destroy
        _checked(libc.posix_spawn_file_actions_init(self.memory))
        for fd, target in descriptors:
            _checked(libc.posix_spawn_file_actions_adddup2(self.memory, fd, target))
        if directory is not None:
            _checked(libc.posix_spawn_file_actions_addchdir_np(self.memory, directory))

    def __del__(self) -> None:
        self._destroy(self.memory)


_file_actions = lru_cache(maxsize=256)(_FileActions)
"""They name descriptors only by number, and the same few numbers keep coming back."""


@lru_cache(maxsize=64)
def _array_type(length: int) -> type[Strings]:
    return ctypes.c_char_p * length


@lru_cache(maxsize=64)
def _buffer_type(length: int) -> "type[ctypes.Array[ctypes.c_char]]":
    return ctypes.c_char * length


@lru_cache(maxsize=64)
def attributes(ignored: Signals = (), blocked: Signals = ()) -> object:
    """Raises OSError if the C library cannot start a session, as glibc before 2.26 cannot.

    The child ignores those of `ignored` that the launcher does.
    """
    memory = _Opaque()
    _checked(libc.posix_spawnattr_init(memory))
    _checked(libc.posix_spawnattr_setsigmask(memory, signal_set(blocked)))
    _checked(libc.posix_spawnattr_setsigdefault(memory, signal_set(_SIGNALS.difference(ignored))))
    _checked(libc.posix_spawnattr_setflags(memory, _SETSIGDEF | _SETSIGMASK | _SETSID))
    return memory
