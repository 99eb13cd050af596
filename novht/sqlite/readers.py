"""Gives each read its own connection, so that the read never waits and sees one commit."""

import sqlite3
from collections.abc import Callable, Generator

from novht.sqlite import rows


class Readers:
    def __init__(self, connect: Callable[[], sqlite3.Connection]) -> None:
        self._connect = connect
        self._idle: list[sqlite3.Connection] = []
        self._scanning: set[sqlite3.Cursor] = set()
        self._is_closed = False

    def check_total(self) -> None:
        connection = self._take()
        try:
            rows.check_total(connection)
        finally:
            self._idle.append(connection)

    def get(self, key: bytes) -> bytes | None:
        connection = self._take()
        try:
            return rows.get(connection, key)
        finally:
            self._idle.append(connection)

    def scan(self, prefix: bytes, start: bytes) -> Generator[tuple[bytes, bytes], None, None]:
        cursor = self._take().cursor()
        self._scanning.add(cursor)
        try:
            yield from rows.scan(cursor, prefix, start)
        finally:
            self._end_scan(cursor)

    def close(self) -> None:
        """A connection with an unfinished scan would stay open, and write when that ends."""
        self._is_closed = True
        for cursor in list(self._scanning):
            self._end_scan(cursor)
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> sqlite3.Connection:
        if self._is_closed:
            raise sqlite3.ProgrammingError("it is closed")
        try:
            return self._idle.pop()
        except IndexError:
            return self._connect()

    def _end_scan(self, cursor: sqlite3.Cursor) -> None:
        if cursor in self._scanning:
            self._scanning.remove(cursor)
            cursor.close()
            self._idle.append(cursor.connection)
