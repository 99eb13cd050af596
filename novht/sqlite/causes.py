"""Finds the system's error behind SQLite's, which calls a full quota a "disk I/O error"."""

import ctypes
import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

_errno_location = ctypes.CDLL(None)["__errno_location"]
_errno_location.restype = ctypes.POINTER(ctypes.c_int)


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Put this directly around calls of SQLite: the next system call to fail replaces errno.

    Python does not offer `sqlite3_system_errno`, which also is errno as read after the failure.
    """
    location = _errno_location()
    location[0] = 0
    try:
        yield
    except sqlite3.OperationalError as error:
        number, code = location[0], getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_FULL and number != errno.EDQUOT:
            number = errno.ENOSPC
        if number and code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise OSError(number, os.strerror(number)) from error
        raise
