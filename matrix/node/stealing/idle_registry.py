"""How work finds the idle nodes of a large cluster, when none of them is its holder's neighbour.

A node whose neighbours all had nothing for it sends an IdleNotice to its own registry. A node with
tasks to spare sends WorkNotices, first there and then to each registry in turn. A registry answers
with a StealHint to idle nodes that can run the tasks. An idle cluster sends nothing. A registry
starts empty in each view.
"""

import itertools
import zlib

from matrix.model.gpu_shares import GpuShares
from matrix.model.peer_messages import IdleNotice, StealHint, WorkNotice
from matrix.model.resources import Amount
from matrix.model.states import NoLane
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.peers import Peers
from zht.effects import Timing

NODES_PER_REGISTRY = 1024
"""In a busy cluster, a registry gets a notice from so many nodes in each ping."""
HINTS = 8
"""For one WorkNotice. Each thief takes half, and sends a notice of what it cannot start."""
MISFIT_S = 0.1

_Spare = tuple[frozenset[tuple[str, int]], GpuShares]


def registry_for(peers: Peers, turn: int = 0) -> str:
    """The name of this node's own registry, or of the one that comes `turn` places after it."""
    registries = peers.view.members[::-NODES_PER_REGISTRY]
    return registries[(zlib.crc32(peers.me.encode()) + turn) % len(registries)].name


class IdleRegistry:
    """Serves one view."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._spare_of: dict[str, _Spare] = {}
        self._nodes_with: dict[_Spare, dict[str, None]] = {}
        """Most idle nodes are alike, so a WorkNotice is not compared with each."""

    def on_idle_notice(self, node: str, notice: IdleNotice) -> None:
        self._remove(node)
        if counts := frozenset(notice.spare.counts.items()):
            spare = self._spare_of[node] = counts, notice.spare.gpu_shares
            self._nodes_with.setdefault(spare, {})[node] = None

    def on_work_notice(self, victim: str, notice: WorkNotice) -> None:
        fitting = (
            node
            for (counts, gpu_shares), nodes in self._nodes_with.items()
            if notice.demand.need_alone(Amount(dict(counts), gpu_shares))
            for node in nodes
            if node != victim
        )
        for node in list(itertools.islice(fitting, min(notice.tasks, HINTS))):
            self._remove(node)
            self._peers.send(node, StealHint(victim, notice.priority, notice.tasks))

    def _remove(self, node: str) -> None:
        if spare := self._spare_of.pop(node, None):
            del self._nodes_with[spare][node]
            if not self._nodes_with[spare]:
                del self._nodes_with[spare]


class Advertiser:
    """On every node of a large cluster: makes its stealable tasks known beyond its neighbours."""

    def __init__(self, peers: Peers, queues: RunQueues) -> None:
        self._peers = peers
        self._queues = queues
        self._delay_s = self._max_delay_s = Timing(peers.cluster.lease_s).ping_s
        self._turns = itertools.count(1)
        self._notice_timer = peers.clock.timer(self._send_notice)
        self._misfit_timer = peers.clock.timer(self._offer_misfits)

    def on_new_work(self) -> None:
        if not self._notice_timer.is_set:
            self._delay_s = self._max_delay_s / 8
            self._notice_timer.set(self._delay_s)
        self._misfit_timer.set_within(MISFIT_S)

    def _stealable(self) -> list[RunQueue]:
        queues = self._queues.with_tasks()
        return [q for q in queues if q.stealable and q.placement.takers and not q.is_multi_node]

    def _send_notice(self) -> None:
        if queues := self._stealable():
            queue = self._peers.random.choice(queues)
            notice = WorkNotice(queue.spec.demand, queue.spec.priority, queue.stealable)
            turn = next(self._turns) if self._delay_s == self._max_delay_s else 0
            self._peers.send(registry_for(self._peers, turn), notice)
            self._notice_timer.set(self._delay_s)
            self._delay_s = min(2 * self._delay_s, self._max_delay_s)

    def _offer_misfits(self) -> None:
        """Tasks that this node will not run are offered to a node that would, idle or not."""
        peers, others = self._peers, self._peers.others
        if not (others and (queues := list(filter(self._is_misfit, self._queues.with_tasks())))):
            return
        queue, first = peers.random.choice(queues), peers.random.randrange(len(others))
        for thief in others[first:] + others[:first]:
            if self._would_run(thief, queue):
                peers.send(thief, StealHint(peers.me, queue.spec.priority, len(queue.tasks)))
                break
        self._misfit_timer.set(MISFIT_S)

    def _is_misfit(self, queue: RunQueue) -> bool:
        if queue.tasks.count(NoLane.DEFERRED):
            return queue.placement.has_time_for(queue.deferred_s, self._peers.unix_time)
        # Multi-node tasks are a matter for the pilot, and another may be idle.
        return queue.need is None and len(queue.placement.takers) > queue.is_multi_node

    def _would_run(self, node: str, queue: RunQueue) -> bool:
        peers, pilot = self._peers, self._peers.pilot_of(node)
        if pilot.name not in queue.placement.takers:
            return False
        if queue.is_deferred and pilot.stops_at < peers.unix_time + queue.deferred_s:
            return False
        is_first = node == next(iter(peers.pilots[pilot.name].capacities))
        is_alone = queue.spec.demand.need_alone(peers.capacities[node]) is not None
        return is_alone or (is_first and pilot.name != peers.pilot.name)
