"""Looks for the cores of one multi-node task, in rounds of reserving them on other nodes.

It asks only the holder's own pilot, so that the end of another allocation costs the task nothing.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from matrix.model.peer_messages import Offer, Reserve, TaskPrecedence, Unreserve
from matrix.model.records import TaskRange
from matrix.model.resources import CORES, Amount
from matrix.node.queues.ranges import position
from matrix.node.queues.run_queue import RunQueue
from matrix.peers import Peers

FIRST_DELAY_S = 0.004
MAX_DELAY_S = 1.0
ROUND_S = 1.0
"""How long a round waits for its slowest answer."""
CLAIM_AFTER_S = 0.1
"""A task that has backed off for this long claims cores as they come free."""


class Reserved(NamedTuple):
    gang: int
    pieces: list[tuple[str, int]]
    """Nodes, each with the ranks that it has reserved."""
    port: int


class SearchOwner(Protocol):
    @property
    def free_cores(self) -> Mapping[str, int]:
        """As last heard from each node."""

    def on_round_ended(self, free_cores: dict[str, int]) -> None: ...

    def on_backoff(self, queue: RunQueue) -> None: ...

    def on_found(self, queue: RunQueue, reserved: Reserved) -> None: ...


class CoreSearch:
    """A round that finds too few cores releases them all, and backs off."""

    def __init__(
        self, peers: Peers, owner: SearchOwner, gang: int, queue: RunQueue, head: TaskRange
    ) -> None:
        self._peers = peers
        self._owner = owner
        self.gang = gang
        self._queue = queue
        self.spec, self._definition = queue.spec, queue.definition
        """The queue's may change, and the search is then void."""
        self._demand = queue.spec.demand
        self._precedence = TaskPrecedence(*queue.precedence, position(head))
        self._claim_from = peers.clock.now + CLAIM_AFTER_S
        self._delay_s = FIRST_DELAY_S
        self._round = 0
        self._asked: list[str] = []
        """In the current round. It is empty between rounds."""
        self._offers: dict[str, Offer] = {}
        """Of the current round."""
        self._latest_offers: dict[str, Offer] = {}
        """Of any round."""
        self.claims: dict[str, int] = {}
        """The ranks claimed on each node."""
        self._ready_claims: set[str] = set()
        self._timer = peers.clock.timer(self._on_timer)
        self._begin_round()

    def close(self, keep: Collection[str] = ()) -> None:
        self._timer.cancel()
        for name in dict.fromkeys([*self._asked, *self.claims]):
            if name not in keep:
                self._peers.send(name, Unreserve(self.gang))

    def on_departure(self, name: str) -> None:
        if name in self._asked:
            self._asked.remove(name)
        for known in (self._offers, self._latest_offers, self.claims):
            known.pop(name, None)

    def on_offer(self, name: str, offer: Offer) -> None:
        if offer.round == self._round and name in self._asked:
            self._offers[name] = self._latest_offers[name] = offer
            if len(self._offers) == len(self._asked):
                self._end_round()

    def on_claim_ready(self, name: str) -> None:
        self._ready_claims.add(name)
        if self.claims and not self._asked and self._ready_claims >= self.claims.keys():
            self._begin_round()

    def _on_timer(self) -> None:
        if self._asked:
            self._end_round()
        else:
            self._begin_round()

    def _begin_round(self) -> None:
        self._round += 1
        self._offers = {}
        self._asked = self._nodes_to_ask()
        request = Reserve(self.gang, self._round, self._precedence, self._definition, self._demand)
        for name in self._asked:
            self._peers.send(name, request)
        self._timer.set(ROUND_S)

    def _nodes_to_ask(self) -> list[str]:
        """Enough nodes for the task: the claimed ones, and those heard to be free, or else any."""
        capacities = self._peers.own_capacities
        names = [name for name in capacities if name not in self.claims]
        self._peers.random.shuffle(names)
        if self._peers.cluster.neighbours == "free":
            expected = [(name, self._ranks_expected_of(name)) for name in names]
            if promising := self._demand.split(expected):
                return [*self.claims, *(name for name, _ in promising)]
        count = math.ceil(math.sqrt(len(capacities)))
        while count < len(names) and not self._demand.fits([capacities[n] for n in names[:count]]):
            count *= 2
        return [*self.claims, *names[:count]]

    def _ranks_expected_of(self, name: str) -> int:
        capacity = self._peers.capacities[name]
        cores = self._owner.free_cores.get(name, capacity[CORES])
        free = capacity & Amount(capacity.counts | {CORES: cores})
        return self._demand.ranks_within(free, capacity)

    def _end_round(self) -> None:
        free_cores = {name: offer.free_cores for name, offer in self._offers.items()}
        pieces = self._demand.split((name, offer.ranks) for name, offer in self._offers.items())
        for name, ranks in pieces or ():
            free_cores[name] = max(0, free_cores[name] - ranks * self._demand.cpus)
        self._owner.on_round_ended(free_cores)
        if pieces is None:
            self._back_off()
        else:
            nodes = [name for name, _ in pieces]
            self.close(keep=nodes)
            port = self._offers[nodes[0]].port
            self._owner.on_found(self._queue, Reserved(self.gang, pieces, port))

    def _back_off(self) -> None:
        self._owner.on_backoff(self._queue)
        claims = self._choose_claims() if self._peers.clock.now >= self._claim_from else {}
        horizon_s = max((self._latest_offers[name].wait_s for name in claims), default=0.0)
        for name in self._asked:
            self._peers.send(name, Unreserve(self.gang, claims.get(name, 0), horizon_s))
        # A node that was chosen for its offer in an earlier round gets its claim in the next.
        is_partial = not claims.keys() <= set(self._asked)
        self.claims = claims
        self._asked = []
        self._ready_claims.clear()
        self._timer.set(0 if is_partial else self._delay_s * self._peers.random.uniform(0.5, 1.0))
        self._delay_s = min(2 * self._delay_s, MAX_DELAY_S)

    def _choose_claims(self) -> dict[str, int]:
        """Keep the claimed nodes while they suffice, so that what came free there is not wasted."""
        offers = self._latest_offers
        freest_first = sorted(offers, key=lambda name: -offers[name].ranks)
        attainable = [(name, offers[name].attainable) for name in freest_first]
        claimed = [(name, ranks) for name, ranks in attainable if name in self.claims]
        are_attainable = all(offers[name].attainable >= n for name, n in self.claims.items())
        if are_attainable and sum(self.claims.values()) == self._demand.ranks:
            return self.claims
        return dict(self._demand.split(claimed) or self._demand.split(attainable) or ())
