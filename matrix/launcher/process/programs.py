"""Finding a task's program and starting it, the way a shell does."""

import errno
import os

from matrix.launcher.errors import LaunchError, Starved, printable, start_error
from matrix.launcher.process.environment import DEFAULT_PATH, Environment
from matrix.launcher.process.spawn import Streams, spawn

_REMEMBERED = 1024


class TooLong(LaunchError):
    """The kernel refuses arguments of this size."""


class Programs:
    """Starts one group's programs, in the current directory and the environment last prepared.

    Like a shell, it remembers where on the PATH it found them.
    """

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._found: dict[tuple[bytes, bytes], bytes] = {}

    def start(self, argv: list[bytes], streams: Streams) -> int:
        """As execvp: a file in no executable format is a script for /bin/sh."""
        name, entries = argv[0], self._environment.entries
        # If the remembered program has moved, or fails in any other way, search again.
        if pid := self._try(self.remembered(name), argv, streams):
            return pid
        path = self.search(name)
        if path is None:
            raise LaunchError(f"cannot run {printable(name)}: command not found", missing=True)
        try:
            try:
                return spawn(path, argv, entries, streams)
            except OSError as error:
                if error.errno != errno.ENOEXEC or _is_binary(path):
                    raise
                return spawn(b"/bin/sh", [b"sh", b"--", path, *argv[1:]], entries, streams)
        except (OSError, ValueError) as error:
            raise _explain(error, path, argv) from error

    def start_plain(self, argv: list[bytes], streams: Streams) -> int | None:
        """Start a simple command line without bash. Returns None if bash might act differently."""
        name, variables = argv[0], self._environment.variables
        if (
            b"BASH_ENV" in variables
            or b"BASH_FUNC_" + name + b"%%" in variables
            or b"BASH_FUNC_" + name + b"()" in variables  # Red Hat's spelling
        ):
            return None
        remembered = self.remembered(name)
        return self._try(remembered, argv, streams) or self._try(self.search(name), argv, streams)

    def remembered(self, name: bytes) -> bytes | None:
        """Where the program was last found. It may have moved since."""
        return self._found.get((self._search_path(), name))

    def search(self, name: bytes) -> bytes | None:
        """The first executable file of that name, or else any file, whose exec will say why not."""
        if b"/" in name:
            return name
        search_path = self._search_path()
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

    def _try(self, path: bytes | None, argv: list[bytes], streams: Streams) -> int | None:
        if path is None:
            return None
        try:
            return spawn(path, argv, self._environment.entries, streams)
        except (OSError, ValueError):
            return None

    def _search_path(self) -> bytes:
        return self._environment.variables.get(b"PATH", DEFAULT_PATH)


def _is_binary(path: bytes) -> bool:
    """Whether it is, say, for another architecture, which /bin/sh would answer with gibberish."""
    with open(path, "rb") as file:
        return b"\0" in file.readline(80)


def _explain(error: OSError | ValueError, path: bytes, argv: list[bytes]) -> Starved | LaunchError:
    code = error.errno if isinstance(error, OSError) else None
    if code == errno.E2BIG:
        return TooLong(
            f"cannot run {printable(path)}: its arguments ({sum(map(len, argv))} bytes) or its"
            f" environment are too long; Linux allows {32 * os.sysconf('SC_PAGESIZE')} bytes"
            f" in one and {os.sysconf('SC_ARG_MAX')} in all"
        )
    if code == errno.ENOENT and os.path.exists(path):
        return LaunchError(
            f"cannot run {printable(path)}: its interpreter is missing;"
            " check its #! line, and for Windows line endings",
            missing=True,
        )
    return start_error(error, "run", path)
