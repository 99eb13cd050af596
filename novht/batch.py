"""Changes that take effect together."""

from collections.abc import Iterator
from typing import Protocol

from novht.errors import StoreError

Changes = dict[bytes, bytes | None]


class _BatchSource(Protocol):
    def get(self, key: bytes) -> bytes | None: ...

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]: ...


class Batch:
    """Made by `Store.batch`, and usable until its block ends."""

    def __init__(self, store: _BatchSource) -> None:
        self._store = store
        self._changes: Changes | None = {}

    def put(self, key: bytes, value: bytes) -> None:
        if not isinstance(value, bytes):
            raise TypeError(f"values are bytes, not {type(value).__name__}")
        self._open_changes()[key] = value

    def remove(self, key: bytes) -> None:
        self._open_changes()[key] = None

    def append(self, key: bytes, value: bytes) -> None:
        """Add to the end of a value. A missing key counts as empty."""
        changes = self._open_changes()
        before = changes[key] if key in changes else self._store.get(key)
        changes[key] = (before or b"") + value

    def clear(self, prefix: bytes) -> None:
        """Remove every key that starts with `prefix`."""
        changes = self._open_changes()
        removed = [key for key in changes if key.startswith(prefix)]
        removed += (key for key, _ in self._store.scan(prefix))
        changes.update(dict.fromkeys(removed))

    def _open_changes(self) -> Changes:
        if self._changes is None:
            raise StoreError("this batch has ended: change it inside its `with` block")
        return self._changes

    def _end(self) -> Changes:
        changes, self._changes = self._open_changes(), None
        return changes
