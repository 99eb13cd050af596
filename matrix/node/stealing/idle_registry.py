"""How work finds the idle nodes of a large cluster, when none of them is its holder's neighbour.

One voter keeps a board. A node that has been sent away by all its neighbours posts its vacancy
there, and a node with tasks to spare an advert, to which the board refers the vacancies that fit.
An idle cluster sends it nothing. It is soft state, and starts empty in each view.
"""

import itertools

from matrix.model.peer_messages import IdleNotice, StealHint, WorkNotice
from matrix.model.resources import Amount
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.peers import Peers
from zht.effects import Timing

REFERRALS = 8
"""For one advert. Each thief takes half, and advertises what it cannot start."""
CANVASS_S = 0.1

_Spare = frozenset[tuple[str, int]]


class IdleRegistry:
    """Serves one view."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._spare_of: dict[str, _Spare] = {}
        self._nodes_with: dict[_Spare, dict[str, None]] = {}
        """Most vacancies are alike, so an advert is not compared with each."""

    def on_vacancy(self, node: str, vacancy: IdleNotice) -> None:
        self._remove(node)
        if spare := frozenset(vacancy.spare.counts.items()):
            self._spare_of[node] = spare
            self._nodes_with.setdefault(spare, {})[node] = None

    def on_advert(self, victim: str, advert: WorkNotice) -> None:
        fitting = (
            node
            for spare, nodes in self._nodes_with.items()
            if advert.demand.need_alone(Amount(dict(spare)))
            for node in nodes
            if node != victim
        )
        for node in list(itertools.islice(fitting, min(advert.tasks, REFERRALS))):
            self._remove(node)
            self._peers.send(node, StealHint(victim, advert.priority, advert.tasks))

    def _remove(self, node: str) -> None:
        if spare := self._spare_of.pop(node, None):
            del self._nodes_with[spare][node]
            if not self._nodes_with[spare]:
                del self._nodes_with[spare]


class Advertiser:
    def __init__(self, peers: Peers, shares: RunQueues) -> None:
        self._peers = peers
        self._shares = shares
        self._delay_s = self._max_delay_s = Timing(peers.cluster.lease_s).ping_s
        self._poster = peers.clock.timer(self._post)
        self._canvasser = peers.clock.timer(self._canvass)

    def on_new_work(self) -> None:
        if not self._poster.is_set:
            self._delay_s = self._max_delay_s / 8
            self._poster.set(self._delay_s)
        self._canvasser.set_within(CANVASS_S)

    def _stealable(self) -> list[RunQueue]:
        queued = self._shares.queued()
        return [share for share in queued if share.stealable and not share.is_wide]

    def _post(self) -> None:
        if shares := self._stealable():
            share = self._peers.random.choice(shares)
            advert = WorkNotice(share.spec.demand, share.spec.priority, share.stealable)
            self._peers.send(self._peers.idle_registry, advert)
            self._poster.set(self._delay_s)
            self._delay_s = min(2 * self._delay_s, self._max_delay_s)

    def _canvass(self) -> None:
        """Tasks that cannot run here are offered to a node that can run them, vacant or not."""
        peers, others = self._peers, self._peers.others
        if not (others and (shares := [share for share in self._stealable() if not share.need])):
            return
        share, first = peers.random.choice(shares), peers.random.randrange(len(others))
        for thief in others[first:] + others[:first]:
            if share.spec.demand.need_alone(peers.capacities[thief]):
                peers.send(thief, StealHint(peers.me, share.spec.priority, share.stealable))
                break
        self._canvasser.set(CANVASS_S)
