"""Notes what an identity was computed from, so that checking it is cheaper than computing it."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import chain
from operator import call, is_
from typing import Any

ABSENT = object()


class Guards:
    """Each method reads something that can change, and `hold` tells whether all is as it was."""

    def __init__(self) -> None:
        self._readers: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._collections: list[Collection[object]] = []
        self._lengths: list[int] = []
        self._items: list[object] = []
        self.are_complete = True
        """False once something was read that can change unseen, such as an array."""

    def attribute(self, thing: object, name: str) -> Any:
        return self._read(partial(getattr, thing, name))

    def entry(self, scope: Mapping[Any, object], name: str | bytes) -> Any:
        return self._read(partial(scope.get, name, ABSENT))

    def _read(self, reader: Callable[[], object]) -> object:
        value = reader()
        self._readers.append(reader)
        self._values.append(value)
        return value

    def items(self, collection: Collection[Any]) -> list[Any]:
        if not self._read(partial(bool, collection)):  # The common case, and quicker to check.
            return []
        items = list(collection)
        self._collections.append(collection)
        self._lengths.append(len(items))
        self._items += items
        return items

    def copy(self, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
        keys = self.items(mapping)
        return dict(zip(keys, self.items(mapping.values()), strict=False)) if keys else {}

    def extend(self, other: "Guards") -> None:
        self._readers += other._readers
        self._values += other._values
        self._collections += other._collections
        self._lengths += other._lengths
        self._items += other._items

    def hold(self) -> bool:
        try:
            if not all(map(is_, map(call, self._readers), self._values)):
                return False
        except (AttributeError, ValueError):  # An attribute, or a closure's variable, was deleted.
            return False
        return not self._collections or (
            list(map(len, self._collections)) == self._lengths
            and all(map(is_, chain.from_iterable(self._collections), self._items))
        )
