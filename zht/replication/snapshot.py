"""Reads a stopped table from the stores that it left, and seeds the stores of the next table."""

from collections.abc import Callable, Iterable, Mapping

from zht import disk
from zht.view import View


def best_copies(view: View, partition: int, stores: Mapping[str, disk.StoreReader]) -> list[str]:
    """The partition's in-sync copies among `stores`, by the last view.

    Each copy has every acknowledged write, unless its disk silently lost the last few, so the
    copy with the latest position comes first.
    """
    reached = {}
    for name in view.copies[partition]:
        if name in stores:
            position = disk.read_position(stores[name], partition)
            reached[name] = (position.view, position.sequence)
    return sorted(reached, key=reached.__getitem__, reverse=True)


def seed(
    view: View,
    partition: int,
    service: int,
    items: Iterable[tuple[bytes, bytes]],
    write: Callable[[str, list[tuple[bytes, bytes]]], None],
) -> None:
    """Give a service's keys to each store that the first view makes a copy of the partition."""
    prefix = disk.service_prefix(partition, service)
    if stored := [(prefix + key, value) for key, value in items]:
        for name in view.copies[partition]:
            write(name, stored)
