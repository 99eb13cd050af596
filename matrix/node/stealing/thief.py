"""Work stealing, the thief's side: it asks a few peers for their load, and robs the busiest."""

import math

from matrix.model.peer_messages import (
    Grant,
    IdleNotice,
    Load,
    Probe,
    Steal,
    StealHint,
    StealRequest,
)
from matrix.model.resources import CORES, Amount
from matrix.model.states import NoLane
from matrix.node.context import Context
from matrix.peers import SMALL
from zht.effects import Timing

FIRST_DELAY_S = 0.002
PROBE_S = 0.1
"""How long a thief waits for the slowest of the peers that it probed."""
STEAL_S = 1.0
LAST_PRECEDENCE: tuple[float, float] = (math.inf, math.inf)
_Want = tuple[tuple[float, float], bool]
"""The gist of an appetite: its floor, and whether a core is spare."""


def fanout(nodes: int) -> int:
    return math.ceil(math.sqrt(min(nodes, SMALL)))


class Thief:
    """Never stops asking: a node with plenty to do still looks for work that should go first."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._peers = context.peers
        self._timer = context.peers.clock.timer(self._on_timer)
        self._max_delay_s = Timing(context.peers.cluster.lease_s).ping_s
        self._spare = Amount()
        self._wanted: _Want = (LAST_PRECEDENCE, True)
        self._supplier: str | None = None
        """The last peer that had work for us. It is always among those probed."""
        self.on_view()

    def on_view(self) -> None:
        self._probed: set[str] = set()
        self._loads: dict[str, Load] = {}
        self._told: dict[str, _Want] = {}
        """Each of these will wake us when it has what we wanted then."""
        self._victim: str | None = None
        self._manager: str | None = None
        """Has just given us tasks under the `self` distribution, so there is no need to probe."""
        self._posted = Amount()
        """Our vacancy, as the board has it."""
        self._retry_soon()

    def settle(self, spare: Amount) -> None:
        self._spare = spare
        if self._is_busy or not self._peers.others or not self._may_steal:
            return
        # Those who sent us away wake us only for what we wanted then.
        floor, had_room = self._wanted
        has_room = spare[CORES] > 0
        if self._manager:
            if has_room:
                self._steal_from(self._manager)
        elif (has_room and not had_room) or (self._floor() or LAST_PRECEDENCE) > floor:
            self._retry_soon()

    def on_load(self, peer: str, load: Load) -> None:
        """Unasked, it is a wake-up call, and worth a steal like any other."""
        self._probed.discard(peer)
        if load.tasks:
            self._told.pop(peer, None)
        if load.tasks and self._victim is None:
            self._loads[peer] = load
            self._timer.set_within(PROBE_S)
        if self._loads and not self._probed:
            self._steal()

    def on_referral(self, referral: StealHint) -> None:
        self._posted = Amount()
        if referral.victim in self._peers.view.by_name:
            self.on_load(referral.victim, Load(referral.priority, referral.tasks, free_cores=0))

    def on_loot(self, victim: str, loot: Grant) -> None:
        counters = self._peers.counters
        counters.steals += bool(loot.ranges)
        for job, ranges in loot.ranges.items():
            counters.stolen += sum(map(len, ranges))
            for share in self._context.shares.of_job(job):
                share.steals += share.spec_id == ranges[0].spec_id
        if victim == self._victim:
            self._victim = None
            are_dealt = any(ranges[0].lane > NoLane.ANY_SLOT for ranges in loot.ranges.values())
            self._manager = victim if are_dealt else None
            self._start_over(self._max_delay_s if are_dealt else FIRST_DELAY_S)
            self._back_off()

    @property
    def _is_busy(self) -> bool:
        return self._victim is not None or bool(self._loads)

    def _retry_soon(self) -> None:
        self._start_over(FIRST_DELAY_S)
        self._timer.set_within(0)

    def _start_over(self, delay_s: float) -> None:
        """With a core to spare, asking everybody again is quicker than waiting to be woken."""
        self._delay_s = delay_s
        self._told = {name: (floor, room) for name, (floor, room) in self._told.items() if not room}

    def _untold(self) -> list[str]:
        """The neighbours that do not know what we want now."""
        want = self._want(self._floor())
        return [name for name in self._peers.neighbours if self._told.get(name) != want]

    def _back_off(self) -> None:
        self._timer.set(self._delay_s * self._peers.random.uniform(0.5, 1.0))
        self._delay_s = min((2 if self._untold() else 8) * self._delay_s, self._max_delay_s)

    def _on_timer(self) -> None:
        self._victim = None
        if self._loads:
            self._steal()
        elif self._peers.neighbours:
            if self._peers.is_large and self._delay_s == self._max_delay_s:
                self._post_vacancy()
            self._back_off()
            if self._may_steal:
                self._probe()

    def _probe(self) -> None:
        peers, untold = self._peers, self._untold()
        count = min(fanout(len(peers.capacities)), len(untold))
        # Once all know what we want they will wake us, and one probe is only for lost messages.
        probed = peers.random.sample(untold or peers.neighbours, count or 1)
        if count and self._supplier in peers.capacities and self._supplier not in probed:
            probed.append(self._supplier)
        self._probed = set(probed)
        probe = Probe(self._steal_request())
        self._told |= dict.fromkeys(probed, self._wanted)
        for peer in probed:
            peers.send(peer, probe)

    def _post_vacancy(self) -> None:
        spare = self._spare if self._spare[CORES] else Amount()
        if spare != self._posted:
            self._posted = spare
            self._peers.send(self._peers.idle_registry, IdleNotice(spare))

    @property
    def _may_steal(self) -> bool:
        return self._context.is_accepting and not self._context.shares.unfetched

    def _steal(self) -> None:
        victim = max(self._loads, key=lambda p: (self._loads[p].priority, self._loads[p].tasks))
        self._supplier = victim
        self._loads.clear()
        self._probed.clear()
        if self._may_steal:
            self._steal_from(victim)
        else:
            self._back_off()

    def _steal_from(self, victim: str) -> None:
        self._victim = victim
        self._peers.send(victim, Steal(self._steal_request()))
        self._timer.set(STEAL_S)

    def _floor(self) -> tuple[int, int] | None:
        """The rank at which the queue holds a task for every core, if it does."""
        capacity = self._context.ledger.capacity
        cores = 0
        for share in self._context.shares.queued():
            if share.need is not None:
                next_up = min(self._context.permits.startable(share), capacity // share.need)
                cores += next_up * share.need[CORES]
                if cores >= capacity[CORES]:
                    return share.precedence
        return None

    def _want(self, floor: tuple[int, int] | None) -> _Want:
        return floor or LAST_PRECEDENCE, self._spare[CORES] > 0

    def _steal_request(self) -> StealRequest:
        capacity = self._context.ledger.capacity
        shares = self._context.shares.queued()
        floor = self._floor()
        self._wanted = self._want(floor)
        # A node that has had to park a group's tasks would only park more of them.
        unwanted = (
            share.group
            for share in shares
            if share.need and (share.startable >= capacity // share.need or not share.unparked)
        )
        return StealRequest(
            floor,
            self._spare,
            {share.group: share.stealable for share in shares},
            (*unwanted, *self._context.shares.held),
        )
