"""Finding a task's program and starting it, the way a shell does."""

import errno
import os
import signal

from matrix.execution.errors import LaunchError, Starved, blame, shown

Variables = dict[bytes, bytes]
Actions = list[tuple[int, int, int]]
"""The file actions of os.posix_spawn."""

_DEFAULT_PATH = os.fsencode(os.defpath)
_REMEMBERED = 1024
_SIGNALS = tuple(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))


class TooLong(LaunchError):
    """The kernel refuses arguments of this size."""


class Programs:
    """Starts one job's programs in the current directory, each in a session of its own.

    Like a shell, it remembers where on the PATH it found them.
    """

    def __init__(self) -> None:
        self._found: dict[tuple[bytes, bytes], bytes] = {}

    def start(self, argv: list[bytes], variables: Variables, actions: Actions) -> int:
        """As execvp: a file in no executable format is a script for /bin/sh."""
        name = argv[0]
        if pid := self._start_remembered(argv, variables, actions):
            return pid
        path = self._search(name, variables)
        if path is None:
            raise LaunchError(f"cannot run {shown(name)}: command not found", missing=True)
        try:
            try:
                return _spawn(path, argv, variables, actions)
            except OSError as error:
                if error.errno != errno.ENOEXEC or _is_binary(path):
                    raise
                return _spawn(b"/bin/sh", [b"sh", b"--", path, *argv[1:]], variables, actions)
        except (OSError, ValueError) as error:
            raise _explain(error, path, argv) from error

    def start_plain(self, argv: list[bytes], variables: Variables, actions: Actions) -> int | None:
        """Start a command that was written for bash, or None if bash might do anything else."""
        name = argv[0]
        if (
            b"BASH_ENV" in variables
            or b"BASH_FUNC_" + name + b"%%" in variables
            or b"BASH_FUNC_" + name + b"()" in variables  # Red Hat's spelling
        ):
            return None
        if pid := self._start_remembered(argv, variables, actions):
            return pid
        path = self._search(name, variables)
        return None if path is None else _try_spawn(path, argv, variables, actions)

    def _start_remembered(
        self, argv: list[bytes], variables: Variables, actions: Actions
    ) -> int | None:
        """None also if the program has since moved, or fails to start for any other reason."""
        path = self._found.get((variables.get(b"PATH", _DEFAULT_PATH), argv[0]))
        return None if path is None else _try_spawn(path, argv, variables, actions)

    def _search(self, name: bytes, variables: Variables) -> bytes | None:
        """The first executable file of that name, or else any, whose failure will say why."""
        if b"/" in name:
            return name
        search_path = variables.get(b"PATH", _DEFAULT_PATH)
        self._found.pop((search_path, name), None)
        same_everywhere = True
        unusable = None
        for directory in search_path.split(b":"):
            same_everywhere &= directory.startswith(b"/")
            path = os.path.join(directory, name)
            if not os.path.isfile(path):
                continue
            if os.access(path, os.X_OK):
                if same_everywhere and len(self._found) < _REMEMBERED:
                    self._found[search_path, name] = path
                return path
            unusable = unusable or path
        return unusable


def _spawn(path: bytes, argv: list[bytes], variables: Variables, actions: Actions) -> int:
    return os.posix_spawn(
        path, argv, variables, file_actions=actions, setsid=True, setsigmask=(), setsigdef=_SIGNALS
    )


def _try_spawn(
    path: bytes, argv: list[bytes], variables: Variables, actions: Actions
) -> int | None:
    try:
        return _spawn(path, argv, variables, actions)
    except (OSError, ValueError):
        return None


def _is_binary(path: bytes) -> bool:
    """A program for another architecture, say, which /bin/sh would answer with gibberish."""
    with open(path, "rb") as file:
        return b"\0" in file.readline(80)


def _explain(error: OSError | ValueError, path: bytes, argv: list[bytes]) -> Starved | LaunchError:
    code = error.errno if isinstance(error, OSError) else None
    if code == errno.E2BIG:
        return TooLong(
            f"cannot run {shown(path)}: its arguments ({sum(map(len, argv))} bytes) or its"
            f" environment are too long; Linux allows {32 * os.sysconf('SC_PAGESIZE')} bytes"
            f" in one and {os.sysconf('SC_ARG_MAX')} in all"
        )
    if code == errno.ENOENT and os.path.exists(path):
        return LaunchError(
            f"cannot run {shown(path)}: its interpreter is missing;"
            " check its #! line, and for Windows line endings",
            missing=True,
        )
    return blame(error, "run", path)
