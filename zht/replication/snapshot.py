"""Reads a stopped table from the stores that it left, and prepares the next table's stores."""

from collections.abc import Callable, Iterable, Iterator, Mapping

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


def are_alike(view: View, partition: int, stores: Mapping[str, disk.StoreReader]) -> bool:
    """Whether every copy stopped after the same batch, and so has the same contents."""
    return len({disk.read_position(stores[one], partition) for one in view.copies[partition]}) == 1


def leftovers(view: View, name: str, service: int, store: disk.StoreReader) -> Iterator[bytes]:
    """The keys that a store has and a seeded one would not. It skips the service's own, unread.

    Among them are the identity, the vote and the view, the positions, the answers to once-only
    requests, and partitions of which the store has no in-sync copy.
    """
    held = (partition for partition, copies in enumerate(view.copies) if name in copies)
    start = b""
    for partition in held:
        kept = disk.service_prefix(partition, service)
        for key, _ in store.scan(b"", start):
            if key >= kept:
                break
            yield key
        start = disk.service_prefix(partition, service + 1)
    yield from (key for key, _ in store.scan(b"", start))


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
