"""Reads through the writer's own connection, for a file system that has no locks.

SQLite's connections share the index of a log only under a lock. So here a store has one
connection, and a read waits for a write in progress.
"""

import sqlite3
from collections import deque
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from weakref import WeakSet

from novht.errors import Damage
from novht.sqlite import rows
from novht.sqlite.writer import Writer

_PAGE_ITEMS = 64


class _Scan:
    """Reads a page at a time, and keeps no statement open in between."""

    def __init__(self, prefix: bytes, start: bytes) -> None:
        self._prefix = prefix
        self.start: bytes | None = start
        """None once all is read."""
        self.items: deque[tuple[bytes, bytes]] = deque()
        self.failure: Exception | None = None
        """What follows the items."""

    def read(self, connection: sqlite3.Connection, limit: int | None) -> None:
        start, self.start = self.start, None
        if start is not None:
            try:
                with closing(connection.cursor()) as cursor:
                    self.items.extend(islice(rows.scan(cursor, self._prefix, start), limit))
            except (sqlite3.Error, UnicodeDecodeError, Damage) as error:
                self.failure = error
            else:
                if len(self.items) == limit:
                    self.start = self.items[-1][0] + b"\0"


class LocklessReaders:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._scans: WeakSet[_Scan] = WeakSet()
        writer.before_each_write(self._finish_scans)

    def check_total(self) -> None:
        with self._writer.turn() as connection:
            rows.check_total(connection)

    def get(self, key: bytes) -> bytes | None:
        with self._writer.turn() as connection:
            return rows.get(connection, key)

    def scan(self, prefix: bytes, start: bytes) -> Generator[tuple[bytes, bytes], None, None]:
        scan, limit = _Scan(prefix, start), 1
        is_last = False
        while not is_last:
            with self._writer.turn() as connection:
                self._scans.add(scan)
                if not scan.items:
                    scan.read(connection, limit)
                page, scan.items = scan.items, deque()
                is_last = scan.start is None
            yield from page
            limit = min(2 * limit, _PAGE_ITEMS)
        if scan.failure:
            raise scan.failure

    def close(self) -> None:
        """The connection is the writer's to close."""

    def _finish_scans(self, connection: sqlite3.Connection) -> None:
        """A scan must not see a later write, so what it has yet to read moves into memory."""
        for scan in list(self._scans):
            scan.read(connection, None)
