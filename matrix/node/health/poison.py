"""Limits the damage of a poison task: one that may be what kills the nodes that run it."""

from matrix.model.records import TaskRange
from matrix.model.states import Crashes
from matrix.peers import Peers

ALONE_LEASES = 6
"""For at most this many leases' time, one poison task keeps the others from starting here."""


class PoisonTasks:
    """Runs one at a time, so that it is clear which to blame if this node dies."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self.running: int | None = None
        """The id of its attempt."""
        self._limit = peers.clock.timer(self._let_next_start)

    def may_start(self, tasks: TaskRange) -> bool:
        if tasks.crashes is Crashes.NONE:
            return True
        # What may have killed one node must not get at the last copy of a partition.
        is_free = tasks.crashes is not Crashes.POISON or self.running is None
        return is_free and self._peers.view.is_protected

    def on_begun(self, attempt: int) -> None:
        self.running = attempt
        self._limit.set(ALONE_LEASES * self._peers.cluster.lease_s)

    def on_ended(self, attempt: int) -> None:
        if attempt == self.running:
            self._let_next_start()

    def _let_next_start(self) -> None:
        self.running = None
        self._limit.cancel()
