"""The run queues of one job take turns at the GPUs, while any of them asks for a share.

Otherwise the queue that came first would always go first. Its shares, which end one at a time,
would keep every device from its job's larger tasks for as long as more of them came.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from matrix.node.queues.run_queue import RunQueue

PATIENCE_S = 1.0
"""A turn may cost the draining of a device, so short tasks do not take turns one by one."""


class GpuTurns:
    def __init__(self) -> None:
        self._since: WeakKeyDictionary[RunQueue, float] = WeakKeyDictionary()
        """When each began to wait for its next start."""

    def overdue(self, queues: Sequence[RunQueue], now: float) -> dict[RunQueue, float]:
        """Of these queues, which wait, those whose turn it is. Each has when it began to wait."""
        if not any(queue.spec.demand.per_node.gpu_shares for queue in queues):
            return {}
        wanting = (queue for queue in queues if queue.spec.demand.per_node.gpu_parts)
        self._since = WeakKeyDictionary({one: self._since.get(one, now) for one in wanting})
        return {one: since for one, since in self._since.items() if now - since >= PATIENCE_S}

    def on_started(self, queue: RunQueue) -> None:
        self._since.pop(queue, None)
