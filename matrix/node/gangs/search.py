"""Resource stealing, the holder's side: looks for the cores of one multi-node task."""

import math
from collections.abc import Callable
from typing import NamedTuple

from matrix.model.peer_messages import Offer, Reserve, Unreserve
from matrix.model.records import TaskRange
from matrix.model.resources import CORES, Amount
from matrix.node.queues.ranges import position
from matrix.node.queues.run_queue import RunQueue
from matrix.peers import Peers

FIRST_DELAY_S = 0.004
MAX_DELAY_S = 1.0
ROUND_S = 1.0
"""How long a round waits for its slowest answer."""
PATIENCE_S = 0.1
"""A task that has backed off for this long claims cores as they come free."""


class Placement(NamedTuple):
    gang: int
    pieces: list[tuple[str, int]]
    """Nodes, and the ranks that each has reserved."""
    port: int


class CoreSearch:
    """Rounds of reserving. One that finds too few cores releases them all and backs off."""

    def __init__(
        self,
        peers: Peers,
        gang: int,
        share: RunQueue,
        head: TaskRange,
        free_cores: dict[str, int],
        on_found: Callable[[Placement], None],
    ) -> None:
        self._peers = peers
        self.gang = gang
        self._share = share
        self._demand = share.spec.demand
        self._precedence = (*share.precedence, position(head))
        self._free_cores = free_cores
        """As last heard, from any exchange with each node."""
        self._on_found = on_found
        self._claim_from = peers.clock.now + PATIENCE_S
        self._delay_s = FIRST_DELAY_S
        self._round = 0
        self._asked: list[str] = []
        self._offers: dict[str, Offer] = {}
        self._known: dict[str, Offer] = {}
        self.claims: dict[str, int] = {}
        self._vacant: set[str] = set()
        self._timer = peers.clock.timer(self._on_timer)
        self._ask()

    def close(self, keep: list[str] | None = None) -> None:
        self._timer.cancel()
        for name in dict.fromkeys([*self._asked, *self.claims]):
            if name not in (keep or ()):
                self._peers.send(name, Unreserve(self.gang))

    def on_departure(self, name: str) -> None:
        if name in self._asked:
            self._asked.remove(name)
        for known in (self._offers, self._known, self.claims):
            known.pop(name, None)

    def on_offer(self, name: str, offer: Offer) -> None:
        if offer.round == self._round and name in self._asked:
            self._offers[name] = self._known[name] = offer
            if len(self._offers) == len(self._asked):
                self._conclude()

    def on_vacant(self, name: str) -> None:
        self._vacant.add(name)
        if self.claims and not self._asked and self._vacant >= self.claims.keys():
            self._ask()

    def _on_timer(self) -> None:
        if self._asked:
            self._conclude()
        else:
            self._ask()

    def _ask(self) -> None:
        self._round += 1
        self._offers = {}
        self._asked = self._neighbours()
        for name in self._asked:
            self._peers.send(
                name,
                Reserve(self.gang, self._round, self._precedence, self._share.group, self._demand),
            )
        self._timer.set(ROUND_S)

    def _neighbours(self) -> list[str]:
        """Enough nodes to hold the task: the claimed ones, those heard to be free, or any."""
        workers = self._peers.capacities
        names = [name for name in workers if name not in self.claims]
        self._peers.random.shuffle(names)
        if self._peers.cluster.neighbours == "free":
            hopeful = [(name, self._ranks_if(name, self._heard(name))) for name in names]
            if promising := self._demand.split(hopeful):
                return [*self.claims, *(name for name, _ in promising)]
        count = math.ceil(math.sqrt(len(workers)))
        while count < len(names) and not self._demand.fits([workers[n] for n in names[:count]]):
            count *= 2
        return [*self.claims, *names[:count]]

    def _heard(self, name: str) -> int:
        return self._free_cores.get(name, self._peers.capacities[name][CORES])

    def _ranks_if(self, name: str, cores: int) -> int:
        capacity = self._peers.capacities[name]
        return self._demand.ranks_within(
            capacity & Amount(capacity.counts | {CORES: cores}), capacity
        )

    def _conclude(self) -> None:
        for name, offer in self._offers.items():
            self._free_cores[name] = offer.free_cores
        pieces = self._demand.split((name, offer.ranks) for name, offer in self._offers.items())
        if pieces is None:
            self._back_off()
            return
        for name, ranks in pieces:
            self._free_cores[name] = max(0, self._free_cores[name] - ranks * self._demand.cpus)
        self.close(keep=[name for name, _ in pieces])
        self._on_found(Placement(self.gang, pieces, self._offers[pieces[0][0]].port))

    def _back_off(self) -> None:
        self._peers.counters.backoffs += 1
        self._share.backoffs += 1
        claims = self._choose_claims() if self._peers.clock.now >= self._claim_from else {}
        horizon_s = max((self._known[name].wait_s for name in claims), default=0.0)
        for name in self._asked:
            self._peers.send(name, Unreserve(self.gang, claims.get(name, 0), horizon_s))
        # A node that was chosen from an earlier round gets its claim in the next.
        is_partial = not claims.keys() <= set(self._asked)
        self.claims = claims
        self._asked = []
        self._vacant.clear()
        self._timer.set(0 if is_partial else self._delay_s * self._peers.random.uniform(0.5, 1.0))
        self._delay_s = min(2 * self._delay_s, MAX_DELAY_S)

    def _choose_claims(self) -> dict[str, int]:
        """Keep the claimed nodes while they suffice: what has come free there is not wasted."""
        known = sorted(self._known.items(), key=lambda item: -item[1].ranks)
        attainable = [(name, offer.attainable) for name, offer in known]
        claimed = [(name, ranks) for name, ranks in attainable if name in self.claims]
        kept = all(self._known[name].attainable >= ranks for name, ranks in self.claims.items())
        if kept and sum(self.claims.values()) == self._demand.ranks:
            return self.claims
        return dict(self._demand.split(claimed) or self._demand.split(attainable) or ())
