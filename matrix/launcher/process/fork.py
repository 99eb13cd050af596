"""fork and exec, for a child that needs a state which posix_spawn cannot give it."""

import ctypes
import errno
import os
import resource
import select
from collections.abc import Callable
from typing import NoReturn

from matrix.launcher.process import tree
from matrix.launcher.process.linux import libc

_LOOK_MS = 100


def fork_exec(
    arguments: tuple[object, object, object],
    directory: bytes,
    descriptors: tuple[tuple[int, int], ...],
    prepare: Callable[[], None],
) -> int:
    """As posix_spawn, it returns the pid once the program is loaded, or raises OSError.

    `arguments` are execve's. The child leads a new session, and calls `prepare` last.
    """
    reader, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    with open(reader, "rb", buffering=0) as pipe:
        try:
            if not (pid := os.fork()):
                _become(arguments, directory, descriptors, prepare, writer)
        finally:
            os.close(writer)
        news = select.poll()
        news.register(pipe, select.POLLIN)
        # The exec may not end the pipe: another thread's child may have stalled with a copy of it.
        while not news.poll(_LOOK_MS) and tree.is_before_exec(pid):
            pass
        if failure := pipe.read(1):
            raise OSError(failure[0], os.strerror(failure[0]))
    return pid


def _become(
    arguments: tuple[object, object, object],
    directory: bytes,
    descriptors: tuple[tuple[int, int], ...],
    prepare: Callable[[], None],
    failures: int,
) -> NoReturn:
    """Only this thread lives on in the child, so it must take no lock that another might hold."""
    code = errno.EINVAL
    try:
        os.setsid()
        # The launcher's limit may for now be another job's, and below a number that we need.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        for fd, target in descriptors:
            os.dup2(fd, target)
        os.chdir(directory)
        prepare()
        libc.execve(*arguments)
        code = ctypes.get_errno()
    except OSError as error:
        code = error.errno or code
    finally:
        try:
            os.write(failures, bytes([code]))
        finally:
            os._exit(127)
