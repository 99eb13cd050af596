"""The files that --stdout and --stderr name, which a task writes itself. Only threads call this."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from matrix.launcher.errors import printable, start_error
from matrix.launcher.output.space import SpaceWait
from matrix.launcher.threads import waiting_to

# Without O_NONBLOCK, a FIFO that nobody reads would hold the slot for ever.
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY


class Redirect(NamedTuple):
    path: bytes
    fd: int

    def empty(self, may_empty: Callable[[], None]) -> None:
        """`may_empty` is called last, and may raise."""
        try:
            if os.fstat(self.fd).st_size:
                may_empty()
                os.ftruncate(self.fd, 0)
        except OSError as error:
            raise start_error(error, "write to", self.path) from error

    def add(self, line: bytes) -> None:
        """Write the line if that can be done at once. The outcome has it too."""
        waiting_to("write to", self.path)
        os.set_blocking(self.fd, False)
        with suppress(OSError):
            os.write(self.fd, line)

    def close(self) -> str | None:
        """Returns what went wrong: a network file system may report a failed write only now."""
        waiting_to("close", self.path)
        try:
            os.close(self.fd)
        except OSError as error:
            return f"cannot write to {printable(self.path)}: {error.strerror}"
        return None


def open_redirect(
    path: bytes, space: SpaceWait, withheld: int, *, appends: bool, may_create: Callable[[], None]
) -> Redirect:
    """What is created lacks the permissions in `withheld`, as well as those in the umask.

    `may_create` is called before parents are made and before each retry, and may raise.
    """
    flags, mode = _FLAGS | (os.O_APPEND if appends else 0), 0o666 & ~withheld
    is_retry = False

    def create() -> int:
        nonlocal is_retry
        if not is_retry:
            is_retry = True
            with suppress(FileNotFoundError):
                return os.open(path, flags, mode)
        may_create()
        waiting_to("open", path)
        _make_directory(os.path.dirname(path), 0o777 & ~withheld)
        return os.open(path, flags, mode)

    try:
        fd = space.repeat(create, "open", path)
    except (OSError, ValueError) as error:
        raise start_error(error, "write to", path) from error
    os.set_blocking(fd, True)
    return Redirect(path, fd)


def _make_directory(path: bytes, mode: int) -> None:
    """With its parents, to which os.makedirs would not give the mode."""
    missing = []
    while path and not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    for directory in reversed(missing):
        with suppress(FileExistsError):
            os.mkdir(directory, mode)
