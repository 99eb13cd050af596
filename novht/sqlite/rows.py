"""The tables of a store, and the checksums that SQLite does not have.

- The index has a checksum of each key and of its value, so a damaged or stale value shows.
- A search that a damaged key has misled ends next to that key. So a key counts as absent only if
  the keys on both sides of its place are intact.
- The total of all checksums is checked on opening, which finds lost and stale parts of the index.
"""

from collections.abc import Generator, Iterable, Iterator
from sqlite3 import Connection, Cursor
from typing import Any
from zlib import crc32

from novht.engines import Change
from novht.errors import Damage

SCHEMA = """
CREATE TABLE items (key BLOB NOT NULL, key_crc INTEGER, value_crc INTEGER, value BLOB);
CREATE INDEX by_key ON items (key, key_crc, value_crc);
CREATE TABLE total (crcs INTEGER);
INSERT INTO total VALUES (0);
CREATE VIEW changes AS SELECT * FROM items;
CREATE TRIGGER apply INSTEAD OF INSERT ON changes BEGIN
    UPDATE total SET crcs = crcs + new.value_crc
        - ifnull((SELECT value_crc FROM items WHERE key = new.key), 0);
    DELETE FROM items WHERE key = new.key;
    SELECT RAISE(IGNORE) WHERE new.value IS NULL;
    INSERT INTO items VALUES (new.key, new.key_crc, new.value_crc, new.value);
END;
"""
"""The trigger lets one statement make many changes. After each statement, the writer's thread
must win the GIL back from a busy event loop."""

_FROM = """SELECT key, key_crc, value_crc, CASE WHEN {} THEN value END
    FROM items INDEXED BY by_key WHERE key >= ?1 ORDER BY key"""
_GET = _FROM.format("key = ?1") + " LIMIT 1"
_SCAN = _FROM.format("substr(key, 1, length(?2)) = ?2")
_BEFORE = "SELECT key, key_crc FROM items INDEXED BY by_key WHERE key < ? ORDER BY key DESC LIMIT 1"
_TOTAL = "SELECT crcs = (SELECT ifnull(sum(value_crc), 0) FROM items INDEXED BY by_key) FROM total"

_COLUMNS = 4
_STATEMENT_ROWS = 64
"""A connection caches 128 statements, which is then enough for every length."""
_STATEMENT_BYTES = 1 << 20


def check_total(connection: Connection) -> None:
    if connection.execute(_TOTAL).fetchall() != [(1,)]:
        raise Damage("some of its keys are missing or out of date")


def get(connection: Connection, wanted: bytes) -> bytes | None:
    for key, key_crc, value_crc, value in connection.execute(_GET, (wanted,)).fetchall():
        _check(key, key_crc)
        if key == wanted:
            return _check(value, value_crc, key_crc)
    _check_before(connection, wanted)
    return None


def scan(cursor: Cursor, prefix: bytes, start: bytes) -> Generator[tuple[bytes, bytes], None, None]:
    start = max(prefix, start)
    _check_before(cursor.connection, start)
    for key, key_crc, value_crc, value in cursor.execute(_SCAN, (start, prefix)):
        if _check(key, key_crc) < start:
            raise Damage("its keys are out of order")
        if not key.startswith(prefix):
            return
        yield key, _check(value, value_crc, key_crc)
        start = key + b"\0"


def _check_before(connection: Connection, wanted: bytes) -> None:
    for key, key_crc in connection.execute(_BEFORE, (wanted,)).fetchall():
        _check(key, key_crc)


def _check(data: object, crc: object, seed: int = 0) -> bytes:
    if not isinstance(data, bytes) or crc32(data, seed) != crc:
        raise Damage("a checksum does not match")
    return data


def statements(changes: Iterable[Change]) -> Iterator[tuple[str, list[Any]]]:
    """The INSERT statements and their parameters, kept small since SQLite copies parameters."""
    parameters: list[Any] = []
    size = 0
    for key, value in changes:
        key_crc = crc32(key)
        parameters += (key, key_crc, 0 if value is None else crc32(value, key_crc), value)
        size += len(value or b"")
        if len(parameters) == _COLUMNS * _STATEMENT_ROWS or size >= _STATEMENT_BYTES:
            yield _insert(parameters)
            parameters, size = [], 0
    if parameters:
        yield _insert(parameters)


def _insert(parameters: list[Any]) -> tuple[str, list[Any]]:
    # OR ROLLBACK spares SQLite a journal with which to undo this statement alone.
    rows = ",".join(["(?,?,?,?)"] * (len(parameters) // _COLUMNS))
    return f"INSERT OR ROLLBACK INTO changes VALUES {rows}", parameters
