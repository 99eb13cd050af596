"""Hands a node's orders about value files to threads, and brings it their answers."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from matrix.daemon.epoch import Epoch
from matrix.daemon.values.disk import ValueDisk
from matrix.daemon.values.incarnation import Incarnation
from matrix.model.settings import ClusterSettings
from matrix.model.values import Discard, Persist, Repair, ValueOrder
from matrix.node.node import Node
from zht.keys import Key
from zht.net.shell import Shell
from zht.view import View

if TYPE_CHECKING:
    from matrix.daemon.values.replicator import Replicator

PATIENCE_LEASES = 6
"""By then, a peer that has died has been evicted."""


class ValueOrders:
    """No method waits for a file or a peer, not even `close`."""

    def __init__(
        self, epoch: Epoch, cluster: ClusterSettings, node: str, key: Key, host: str
    ) -> None:
        self._incarnation: Incarnation | None = None
        self._disk = ValueDisk(epoch.cluster_dir, self._on_bug)
        self._replicator: Replicator | None = None
        if not cluster.is_shared:
            from matrix.daemon.values import replicator

            patience_s = PATIENCE_LEASES * max(cluster.lease_s, ClusterSettings().lease_s)
            self._replicator = replicator.Replicator(
                epoch, node, key, host, patience_s, self._disk, self._on_bug
            )
        self.address = self._replicator.address if self._replicator else ""

    def serve(self, node: Node, shell: Shell) -> None:
        """The orders from now on are this incarnation's."""
        self._incarnation = Incarnation(node, shell)
        if self._replicator:
            self._replicator.serve(self._incarnation)

    def perform(self, view: View, orders: Iterable[ValueOrder]) -> None:
        if self._replicator:
            self._replicator.follow(view)
        for order in orders:
            match order:
                case Discard(job, files):
                    self._disk.delete(job, files)
                case Persist() if self._replicator and any(f.is_durable for f in order.files):
                    self._disk.sync(order, partial(self._on_synced, self._incarnation, order))
                case Persist() if self._replicator:
                    self._replicator.persist(order)
                case Persist() if self._incarnation:
                    self._disk.sync(order, partial(self._incarnation.on_persisted, order.id))
                case Repair() if self._replicator:
                    self._replicator.repair(order)

    def _on_synced(self, asker: Incarnation | None, order: Persist, errors: dict[str, str]) -> None:
        if asker is not None and asker is self._incarnation and self._replicator:
            if error := next(iter(errors.values()), None):
                asker.on_persisted(order.id, {file.name: error for file in order.files})
            else:
                self._replicator.persist(order)

    def close(self) -> None:
        if self._replicator:
            self._replicator.close()
        self._disk.close()

    def _on_bug(self, error: Exception) -> None:
        if self._incarnation is None:
            raise error
        self._incarnation.fail(error)
