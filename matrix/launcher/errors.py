"""The ways in which an attempt does not start."""

import errno
import os

_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM}


class StartFailure(Exception):
    """No process was started."""


class Withdrawn(StartFailure):
    """The attempt was stopped while it was being started."""


class Starved(StartFailure):
    """The node is short of descriptors, processes or memory. The task is not to blame."""


class LaunchError(StartFailure):
    """The task cannot be started as it was submitted."""

    def __init__(self, message: str, *, missing: bool = False) -> None:
        super().__init__(message)
        self.stderr_line = stderr_line(message)
        self.exit_code = 127 if missing else 126


def start_error(error: OSError | ValueError, action: str, subject: bytes) -> Starved | LaunchError:
    """The exception to raise for a failed system call. ValueError means a NUL in its arguments."""
    what = f"cannot {action} {printable(subject)}"
    if not isinstance(error, OSError):
        return LaunchError(f"{what}: {error}")
    if error.errno in _SHORTAGES:
        return Starved()
    return LaunchError(f"{what}: {error.strerror}", missing=error.errno == errno.ENOENT)


def as_launch_error(failure: StartFailure) -> LaunchError:
    """For a failure that comes too late to return the attempt as never started."""
    if isinstance(failure, LaunchError):
        return failure
    return LaunchError("cannot start a process: the node has run out of processes or memory")


def stderr_line(message: str) -> bytes:
    """Format `message` as a line of a task's standard error."""
    return os.fsencode(f"matrix: {message}\n")


def printable(name: bytes) -> str:
    """`name` for a message: quoted, on one line, and of a readable length."""
    text = os.fsdecode(name)
    return repr(text if len(text) <= 300 else text[:300] + "...")
