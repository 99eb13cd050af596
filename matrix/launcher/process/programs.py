"""Finding a task's program and starting it, the way a shell does."""

import errno
import os

from matrix.launcher.errors import LaunchError, Starved, printable, start_error
from matrix.launcher.process.environment import DEFAULT_PATH, Prepared
from matrix.launcher.process.inheritance import TaskInheritance
from matrix.launcher.process.spawn import Descriptors, Start
from matrix.launcher.threads import waiting_to

FoundPrograms = dict[tuple[bytes, bytes], bytes]
"""By PATH and name, where programs were found. Like a shell, a group remembers that."""
_REMEMBERED = 1024
_BASH = b"/bin/bash"


class TooLong(LaunchError):
    """The kernel refuses arguments of this size."""


class Programs:
    """The programs that one child could be, given its environment and its directory."""

    __slots__ = (
        "_descriptors",
        "_directory",
        "_environment",
        "_found",
        "_inheritance",
        "_search_path",
        "_start",
    )

    def __init__(
        self,
        start: Start,
        found: FoundPrograms,
        environment: Prepared,
        directory: bytes,
        descriptors: Descriptors,
        inheritance: TaskInheritance,
    ) -> None:
        self._start, self._found, self._environment = start, found, environment
        self._directory, self._descriptors, self._inheritance = directory, descriptors, inheritance
        self._search_path = environment.variables.get(b"PATH", DEFAULT_PATH)

    def start(self, argv: list[bytes]) -> None:
        """As in bash, a file in no executable format is a script for bash."""
        name = argv[0]
        # If the remembered program has moved, or fails in any other way, search again.
        if self._try(self.remembered(name), argv):
            return
        path = self.search(name)
        if path is None:
            raise LaunchError(f"cannot run {printable(name)}: command not found", missing=True)
        try:
            try:
                self._spawn(path, argv)
            except OSError as error:
                if error.errno != errno.ENOEXEC or _is_binary(os.path.join(self._directory, path)):
                    raise
                self._start_script(path, argv[1:])
        except (OSError, ValueError) as error:
            raise _explain(error, self._directory, path, argv) from error

    def start_plain(self, argv: list[bytes]) -> bool:
        """Start a simple command line without bash. Returns False if bash might act differently."""
        name, variables = argv[0], self._environment.variables
        if (
            b"BASH_ENV" in variables
            or b"BASH_FUNC_" + name + b"%%" in variables
            or b"BASH_FUNC_" + name + b"()" in variables  # Red Hat's spelling
        ):
            return False
        return self._try(self.remembered(name), argv) or self._try(self.search(name), argv)

    def remembered(self, name: bytes) -> bytes | None:
        """Where the program was last found. It may have moved since."""
        return self._found.get((self._search_path, name))

    def search(self, name: bytes) -> bytes | None:
        """The first executable file of that name, or else any file, whose exec will say why not."""
        if b"/" in name:
            return name
        search_path = self._search_path
        self._found.pop((search_path, name), None)
        same_everywhere = True
        unusable = None
        for directory in search_path.split(b":"):
            same_everywhere &= directory.startswith(b"/")
            path = os.path.join(directory, name)
            waiting_to("look for", file := os.path.join(self._directory, path))
            if not os.path.isfile(file):
                continue
            if os.access(file, os.X_OK):
                if same_everywhere and len(self._found) < _REMEMBERED:
                    self._found[search_path, name] = path
                return path
            unusable = unusable or path
        return unusable

    def _start_script(self, path: bytes, arguments: list[bytes]) -> None:
        if bash := self.search(b"bash") or (os.path.exists(_BASH) and _BASH):
            self._spawn(bash, [b"bash", b"--norc", b"--", path, *arguments])
        else:
            self._spawn(b"/bin/sh", [b"sh", b"--", path, *arguments])

    def _try(self, path: bytes | None, argv: list[bytes]) -> bool:
        if path is None:
            return False
        try:
            self._spawn(path, argv)
        except (OSError, ValueError):
            return False
        return True

    def _spawn(self, path: bytes, argv: list[bytes]) -> None:
        entries = self._environment.entries
        entries[0] = b"_=" + path  # A shell names each program that it starts in this variable.
        self._start.spawn(
            path, argv, entries, self._directory, self._descriptors, self._inheritance
        )


def _is_binary(path: bytes) -> bool:
    """Whether it is, say, for another architecture, which a shell would answer with gibberish."""
    with open(path, "rb") as file:
        return b"\0" in file.readline(80)


def _explain(
    error: OSError | ValueError, directory: bytes, path: bytes, argv: list[bytes]
) -> Starved | LaunchError:
    code = error.errno if isinstance(error, OSError) else None
    if code == errno.E2BIG:
        return TooLong(
            f"cannot run {printable(path)}: its arguments ({sum(map(len, argv))} bytes) or its"
            f" environment are too long; Linux allows {32 * os.sysconf('SC_PAGESIZE')} bytes"
            f" in one and {os.sysconf('SC_ARG_MAX')} in all"
        )
    if code == errno.ENOENT and os.path.exists(os.path.join(directory, path)):
        return LaunchError(
            f"cannot run {printable(path)}: its interpreter is missing;"
            " check its #! line, and for Windows line endings",
            missing=True,
        )
    return start_error(error, "run", path)
