"""A temporary database, for a record of every task that would not fit in memory."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from matrix.model.errors import InputError

if TYPE_CHECKING:
    from sqlite3 import Connection


@contextmanager
def scratch_database(schema: str, purpose: str) -> Iterator["Connection"]:
    """A database with no name spills to a temporary file, which vanishes with the process."""
    import sqlite3  # Most jobs need none.

    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.executescript(schema)
            yield database
    except sqlite3.OperationalError as error:
        raise InputError(f"cannot {purpose}: {error}. Point TMPDIR at a disk with room.") from None
