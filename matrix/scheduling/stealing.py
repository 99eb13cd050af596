"""Work stealing: a node asks a few peers for their load, and takes half of the busiest one's."""

import math

from msgspec.structs import replace

from matrix.model.job import CHUNK_TASKS
from matrix.model.parcels import Appetite, Grant, Load, Probe, Steal
from matrix.model.records import ANYONE, Lot
from matrix.model.resources import CORES, Amount
from matrix.peers import SMALL
from matrix.scheduling.context import Context
from matrix.scheduling.shares import Share
from zht.effects import Timing

FIRST_DELAY_S = 0.002
PROBE_S = 0.1
"""How long a thief waits for the slowest of the peers that it probed."""
STEAL_S = 1.0
JOBS_CONSIDERED = 256
MAX_SINGLES = 4096
"""The most tasks that one steal picks one by one."""
_LAST: tuple[float, float] = (math.inf, math.inf)


def fanout(nodes: int) -> int:
    return math.ceil(math.sqrt(min(nodes, SMALL)))


class Thief:
    """Never stops asking: a node with plenty to do still looks for work that should go first."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._peers = context.peers
        self._alarm = context.peers.agenda.alarm(self._on_alarm)
        self._max_delay_s = Timing(context.peers.cluster.lease_s).ping_s
        self._spare = Amount()
        self._wanted = (_LAST, True)
        self._supplier: str | None = None
        """The last peer that had work for us. It is always among those probed."""
        self.on_view()

    def on_view(self) -> None:
        self._probed: set[str] = set()
        self._loads: dict[str, Load] = {}
        self._victim: str | None = None
        self._manager: str | None = None
        """Has just given us tasks under the `self` distribution, so there is no need to probe."""
        self._retry_soon()

    def settle(self, spare: Amount) -> None:
        self._spare = spare
        if not self._peers.others or self._context.shares.unfetched:
            return
        # Those who sent us away wake us only for what we wanted then.
        floor, had_room = self._wanted
        is_hungrier = (self._floor() or _LAST) > floor or (spare[CORES] > 0 and not had_room)
        if self._is_busy or not self._may_steal:
            return
        if self._manager and spare[CORES] > 0:
            self._steal_from(self._manager)
        elif is_hungrier and not self._manager:
            self._retry_soon()

    def on_load(self, peer: str, load: Load) -> None:
        """Unasked, it is a wake-up call, and worth a steal like any other."""
        self._probed.discard(peer)
        if load.tasks and self._victim is None:
            self._loads[peer] = load
            self._alarm.set_within(PROBE_S)
        if self._loads and not self._probed:
            self._steal()

    def on_loot(self, victim: str, loot: Grant) -> None:
        counters = self._peers.counters
        counters.steals += bool(loot.lots)
        for job, lots in loot.lots.items():
            counters.stolen += sum(map(len, lots))
            for share in self._context.shares.of_job(job):
                share.steals += share.kind == lots[0].kind
        if victim == self._victim:
            self._victim = None
            are_dealt = any(lots[0].worker > ANYONE for lots in loot.lots.values())
            self._manager = victim if are_dealt else None
            self._start_over(self._max_delay_s if are_dealt else FIRST_DELAY_S)
            self._back_off()

    @property
    def _is_busy(self) -> bool:
        return self._victim is not None or bool(self._loads)

    def _retry_soon(self) -> None:
        self._start_over(FIRST_DELAY_S)
        self._alarm.set_within(0)

    def _start_over(self, delay_s: float) -> None:
        self._delay_s = delay_s
        self._unasked = list(self._peers.neighbours)
        """Those that do not know what we want now, and so would not wake us."""

    def _back_off(self) -> None:
        self._alarm.set(self._delay_s * self._peers.random.uniform(0.5, 1.0))
        self._delay_s = min((2 if self._unasked else 8) * self._delay_s, self._max_delay_s)

    def _on_alarm(self) -> None:
        self._victim = None
        if self._loads:
            self._steal()
        elif neighbours := self._peers.neighbours:
            self._back_off()
            if self._may_steal:
                count = min(len(neighbours), fanout(len(self._peers.workers)))
                candidates = self._unasked or neighbours
                probed = self._peers.random.sample(candidates, min(count, len(candidates)))
                if self._supplier in self._peers.workers and self._supplier not in probed:
                    probed.append(self._supplier)
                self._probed = set(probed)
                self._unasked = [name for name in self._unasked if name not in probed]
                probe = Probe(self._appetite())
                for peer in probed:
                    self._peers.send(peer, probe)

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
        self._peers.send(victim, Steal(self._appetite()))
        self._alarm.set(STEAL_S)

    def _floor(self) -> tuple[int, int] | None:
        """The rank at which the queue holds a task for every core, if it does."""
        capacity = self._context.ledger.capacity
        cores = 0
        for share in self._context.shares.queued(JOBS_CONSIDERED):
            if share.need is not None:
                next_up = min(self._context.permits.startable(share), capacity // share.need)
                cores += next_up * share.need[CORES]
                if cores >= capacity[CORES]:
                    return share.rank
        return None

    def _appetite(self) -> Appetite:
        capacity = self._context.ledger.capacity
        shares = self._context.shares.queued(JOBS_CONSIDERED)
        floor = self._floor()
        self._wanted = (floor or _LAST, self._spare[CORES] > 0)
        # A node that has had to park a group's tasks would only park more of them.
        sated = (
            share.group
            for share in shares
            if share.need and (share.startable >= capacity // share.need or not share.unparked)
        )
        return Appetite(
            floor,
            self._spare,
            {share.group: share.queue.count(ANYONE) for share in shares},
            (*sated, *self._context.shares.held),
        )


class Victim:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._peers = context.peers
        self._spare = self._unclaimed = Amount()
        self._sleepers: dict[str, Appetite] = {}
        self._advertiser = context.peers.agenda.alarm(self._advertise)

    def on_view(self) -> None:
        self._sleepers.clear()

    def on_probe(self, thief: str, probe: Probe) -> None:
        load = self._load(thief, probe.appetite)
        self._peers.send(thief, load)
        if not load.tasks:
            self._sleepers[thief] = probe.appetite

    def on_steal(self, thief: str, steal: Steal) -> None:
        lots: dict[int, list[Lot]] = {}
        for share, count in self._loot(thief, steal.appetite):
            lots.setdefault(share.job, []).extend(_take(share, count))
            self._context.shares.drop_if_empty(share)
        self._peers.send(thief, Grant(lots, is_loot=True))

    def settle(self, spare: Amount, unclaimed: Amount) -> None:
        """New work wakes sleepers, and what they steal wakes theirs.

        `unclaimed` is what our own tasks may take, and `spare` what they leave.
        """
        self._spare, self._unclaimed = spare, unclaimed
        shares = self._context.shares
        if not shares.has_new_work:
            return
        shares.has_new_work = False
        for share in shares.queued(JOBS_CONSIDERED):
            if len(self._peers.workers) > SMALL:
                self._advertiser.set_within(self._peers.cluster.lease_s if share.need else PROBE_S)
            # Nobody steals from a manager's thieves, so the news would not spread.
            if share.spec.distribution == "self" and share.queue.count(ANYONE):
                for thief in self._peers.others:
                    load = Load(share.spec.priority, len(share.queue), spare[CORES])
                    self._peers.send(thief, load)
        calls = fanout(len(self._peers.workers))
        for thief, appetite in list(self._sleepers.items()):
            if calls and (load := self._load(thief, appetite)).tasks:
                calls -= 1
                del self._sleepers[thief]
                self._peers.send(thief, load)

    def _advertise(self) -> None:
        """The only nodes that are idle, or that can run a task, may be none of our neighbours."""
        peers, others = self._peers, self._peers.others
        shares = self._context.shares.queued(JOBS_CONSIDERED)
        if not (others and (stealable := [share for share in shares if share.queue.count(ANYONE)])):
            return
        share, first = peers.random.choice(stealable), peers.random.randrange(len(others))
        fits = share.spec.demand.need_alone
        for thief in others[first:] + others[:first]:
            if fits(peers.workers[thief]):
                peers.send(thief, Load(share.spec.priority, len(share.queue), self._spare[CORES]))
                break
        self._advertiser.set(peers.cluster.lease_s if share.need else PROBE_S)

    def _load(self, thief: str, appetite: Appetite) -> Load:
        loot = self._loot(thief, appetite)
        priority = loot[0][0].spec.priority if loot else 0
        return Load(priority, sum(count for _, count in loot), self._spare[CORES])

    def _loot(self, thief: str, appetite: Appetite) -> list[tuple[Share, int]]:
        """Half of what the thief can run and wants, of the highest priority that has any."""
        capacity = self._peers.workers.get(thief, Amount())
        loot: list[tuple[Share, int]] = []
        odd_one = 1
        room = self._unclaimed
        for share in self._context.shares.queued(JOBS_CONSIDERED):
            is_lower = loot and share.spec.priority < loot[0][0].spec.priority
            if is_lower or share.rank >= (appetite.floor or _LAST):
                break
            need = share.spec.demand.need_alone(capacity)
            if need is None or share.group in appetite.sated:
                continue
            if self._can_reach_limit(share, room):
                continue
            startable = self._context.permits.startable(share) if share.need else 0
            about_to_start = min(startable, room // share.need) if share.need else 0
            if share.need:
                room -= share.need * about_to_start
            surplus = share.queue.count(ANYONE) - about_to_start
            if share.spec.distribution == "self":
                if (count := min(surplus, appetite.spare // need * share.spec.batch)) > 0:
                    loot.append((share, count))
                continue
            surplus -= appetite.queued.get(share.group, 0)
            # Rounded up if the thief could start it: a lone task must not wait while a node idles.
            # Otherwise down, or two nodes that cannot would pass it back and forth.
            can_start = appetite.spare // need and startable > 0
            if surplus > 0 and surplus % 2 and (can_start or share.need is None or share.is_held):
                surplus, odd_one = surplus + odd_one, 1 - odd_one
            if surplus >= 2:
                loot.append((share, surplus // 2))
        return loot

    def _can_reach_limit(self, share: Share, room: Amount) -> bool:
        """Then thieves would add nothing to a job with --jobs, and would upset its order."""
        limit = share.spec.max_running
        if limit is None or share.need is None or share.is_held:
            return False
        return share.seats + room // share.need >= limit


def _take(share: Share, count: int) -> list[Lot]:
    queue, batch = share.queue, share.spec.batch
    if share.spec.distribution == "self":
        tasks = queue.take_first(slice(min(count, MAX_SINGLES)))
        workers = [lot.chunk * CHUNK_TASKS + lot.start for lot in tasks[::batch]]
        return [replace(lot, worker=workers[place // batch]) for place, lot in enumerate(tasks)]
    if next(queue.upcoming()).turn:
        # Every other one, which keeps the order on both sides.
        return queue.take_first(slice(0, 2 * min(count, MAX_SINGLES), 2))
    return queue.take_last(count)
