"""Lets one Store at a time open a directory, by the lock that LevelDB also takes."""

import fcntl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_held: set[Path] = set()
"""A process may take an fcntl lock twice, and loses it by closing any descriptor of the file."""
_changing = threading.Lock()


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    path = directory.resolve() / "LOCK"
    with _changing:
        if path in _held:
            raise OSError("this process holds its lock already")
        _held.add(path)
    try:
        with path.open("ab") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError) as error:
                raise OSError("another process holds its lock") from error
            yield
    finally:
        _held.remove(path)
