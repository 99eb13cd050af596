"""Room for a record of every task, in flat memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from matrix.model.errors import InputError


@contextmanager
def scratch_database(schema: str, purpose: str) -> Iterator[sqlite3.Connection]:
    """A database with no name spills to a temporary file, which vanishes with the process."""
    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.executescript(schema)
            yield database
    except sqlite3.OperationalError as error:
        raise InputError(f"cannot {purpose}: {error}. Point TMPDIR at a disk with room.") from None
