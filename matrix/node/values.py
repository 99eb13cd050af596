"""The node's side of its value files: gathers orders for the shell, and counts bytes moved."""

import itertools
from collections.abc import Callable, Iterable, Mapping

from matrix.model.values import Discard, Persist, Repair, ValueFile, ValueOrder
from matrix.peers import Peers

FILES_REMEMBERED = 1 << 16
"""A file that was last read before so many others counts as moved again."""

OnPersisted = Callable[[Mapping[str, str]], None]


def not_kept_line(error: str) -> bytes:
    """For the standard error of an attempt whose value file could not be persisted."""
    return f"matrix: the result could not be kept: {error}\n".encode(errors="replace")


class NodeValues:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._orders: list[ValueOrder] = []
        self._ids = itertools.count()
        self._persisting: dict[int, OnPersisted] = {}
        self._read: dict[str, None] = {}
        """The names of other nodes' files, from the one that was read longest ago."""
        self._repaired_in = 0
        self.moved_bytes = 0

    @property
    def is_needed(self) -> bool:
        """Some file may lack its two copies on other nodes, so this one must not leave yet."""
        peers = self._peers
        has_passed_on = peers.me not in peers.capacities and self._repaired_in == peers.view.number
        return not (peers.cluster.is_shared or has_passed_on)

    def take_orders(self) -> tuple[ValueOrder, ...]:
        orders = tuple(self._orders)
        self._orders.clear()
        return orders

    def persist(self, job: int, files: list[ValueFile], then: OnPersisted) -> None:
        """Another node's file is that of a gang's first piece, whose node has persisted it."""
        if own := [file for file in files if file.writer == self._peers.me]:
            self._persisting[order := next(self._ids)] = then
            self._orders.append(Persist(order, job, own))
        else:
            then({})

    def on_persisted(self, order: int, errors: Mapping[str, str]) -> None:
        self._persisting.pop(order)(errors)

    def discard(self, job: int, file: ValueFile) -> None:
        self._orders.append(Discard(job, [file]))

    def on_view(self) -> None:
        if not self._peers.cluster.is_shared:
            self._orders.append(Repair(self._peers.view.number))

    def on_repaired(self, view: int) -> None:
        self._repaired_in = view

    def count_moved(self, read: Iterable[ValueFile]) -> int:
        """The bytes of those files that this node has neither written nor read before."""
        moved = 0
        for file in read:
            if file.writer != self._peers.me:
                moved += 0 if file.name in self._read else file.size
                self._read.pop(file.name, None)
                self._read[file.name] = None
                if len(self._read) > FILES_REMEMBERED:
                    del self._read[next(iter(self._read))]
        self.moved_bytes += moved
        return moved
