"""The thief's side of work stealing: it probes a few peers for their load, and robs the busiest.

A peer that has nothing for us remembers what we wanted, and wakes us when it has some of that.
"""

import math
from typing import NamedTuple

from matrix.model.peer_messages import (
    LAST_PRECEDENCE,
    Grant,
    IdleNotice,
    JobPrecedence,
    Load,
    Probe,
    Steal,
    StealHint,
    StealRequest,
)
from matrix.model.resources import CORES, Amount
from matrix.node.health.checks import HealthChecks
from matrix.node.local.slots import SlotAllocator
from matrix.node.local.waiting import WaitingTasks
from matrix.node.queues.permits import Permits
from matrix.node.queues.run_queue import QueueState, RunQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.node.state import NodeState
from matrix.node.stealing.idle_registry import registry_for
from matrix.peers import SMALL, Peers
from zht.effects import Timing

FIRST_DELAY_S = 0.002
PROBE_S = 0.1
"""How long a thief waits for the slowest of the peers that it probed."""
STEAL_S = 1.0


class _Want(NamedTuple):
    """The part of a StealRequest whose change is worth telling the neighbours again."""

    only_before: JobPrecedence
    has_spare_core: bool
    refused: frozenset[int] = frozenset()
    """The groups that may not start here, because of the tasks that wait."""


def fanout(nodes: int) -> int:
    """How many peers are probed, or woken, at a time."""
    return math.ceil(math.sqrt(min(nodes, SMALL)))


class Thief:
    """Never stops asking: a node with plenty to do still looks for work that should go first."""

    def __init__(
        self,
        peers: Peers,
        state: NodeState,
        slots: SlotAllocator,
        queues: RunQueues,
        permits: Permits,
        health: HealthChecks,
        waiting: WaitingTasks,
    ) -> None:
        self._peers = peers
        self._state = state
        self._capacity = slots.capacity
        self._queues = queues
        self._permits = permits
        self._health = health
        self._waiting = waiting
        self._timer = peers.clock.timer(self._on_timer)
        self._max_delay_s = Timing(peers.cluster.lease_s).ping_s
        self._spare = Amount()
        self._last_want = _Want(LAST_PRECEDENCE, has_spare_core=True)
        self._last_victim: str | None = None
        """It is always among the peers that are probed."""
        self.steals = self.stolen = 0
        """The steals that brought any tasks, and those tasks."""
        self.on_view()

    def on_view(self) -> None:
        self._probed: set[str] = set()
        self._loads: dict[str, Load] = {}
        self._told: dict[str, _Want] = {}
        """Each of these peers will wake us when it has what we wanted then."""
        self._victim: str | None = None
        """The peer whose answer to a Steal we await."""
        self._manager: str | None = None
        """It has just given us tasks under the `self` distribution, so we need not probe."""
        self._registered = Amount()
        """What the idle registry thinks that we have to spare."""
        self._retry_soon()

    def act(self, spare: Amount) -> None:
        self._spare = spare
        is_busy = self._victim is not None or self._loads
        if is_busy or not self._peers.others or not self._may_steal:
            return
        has_spare_core, last = spare[CORES] > 0, self._last_want
        if self._manager:
            if has_spare_core:
                self._steal_from(self._manager)
        # Peers wake us only for what we wanted when we last asked, so ask again if we want more.
        elif (
            has_spare_core > last.has_spare_core
            or self._only_before() > last.only_before
            or (last.refused and has_spare_core and last.refused - self._refused())
        ):
            self._retry_soon()

    def on_load(self, peer: str, load: Load) -> None:
        """A Load that we did not ask for is a wake-up call, and worth a steal like any other."""
        self._probed.discard(peer)
        if load.tasks:
            self._told.pop(peer, None)
        if load.tasks and self._victim is None:
            self._loads[peer] = load
            self._timer.set_within(PROBE_S)
        if self._loads and not self._probed:
            self._steal()

    def on_hint(self, hint: StealHint) -> None:
        self._registered = Amount()
        if hint.victim in self._peers.view.by_name:
            self.on_load(hint.victim, Load(hint.priority, hint.tasks, free_cores=0))

    def on_stolen(self, victim: str, grant: Grant) -> None:
        self.steals += bool(grant.ranges)
        for job, ranges in grant.ranges.items():
            self.stolen += sum(map(len, ranges))
            for queue in self._queues.of_job(job):
                if queue.spec_id == ranges[0].spec_id:
                    queue.add_effort(steals=1)
        if victim == self._victim:
            self._victim = None
            is_manager = any(ranges[0].has_lane for ranges in grant.ranges.values())
            self._manager = victim if is_manager else None
            self._start_over(self._max_delay_s if is_manager else FIRST_DELAY_S)
            self._back_off()

    @property
    def _may_steal(self) -> bool:
        return self._state.is_accepting and not self._queues.fetching and self._capacity[CORES] > 0

    def _retry_soon(self) -> None:
        self._start_over(FIRST_DELAY_S)
        self._timer.set_within(0)

    def _start_over(self, delay_s: float) -> None:
        """With a core to spare, asking everybody again is quicker than waiting to be woken."""
        self._delay_s = delay_s
        self._told = {name: want for name, want in self._told.items() if not want.has_spare_core}

    def _untold(self) -> list[str]:
        """The neighbours that do not know what we want now."""
        want = self._want()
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
                self._register_as_idle()
            self._back_off()
            if self._may_steal:
                self._probe()

    def _probe(self) -> None:
        peers, untold = self._peers, self._untold()
        count = min(fanout(len(peers.capacities)), len(untold))
        # Once all know what we want they will wake us, and one probe is only for lost messages.
        probed = peers.random.sample(untold or peers.neighbours, count or 1)
        if count and self._last_victim in peers.capacities and self._last_victim not in probed:
            probed.append(self._last_victim)
        self._probed = set(probed)
        probe = Probe(self._request())
        self._told |= dict.fromkeys(probed, self._last_want)
        for peer in probed:
            peers.send(peer, probe)

    def _register_as_idle(self) -> None:
        spare = self._spare if self._spare[CORES] else Amount()
        if spare != self._registered:
            self._registered = spare
            self._peers.send(registry_for(self._peers), IdleNotice(spare))

    def _steal(self) -> None:
        victim = max(self._loads, key=lambda p: (self._loads[p].priority, self._loads[p].tasks))
        self._last_victim = victim
        self._loads.clear()
        self._probed.clear()
        if self._may_steal:
            self._steal_from(victim)
        else:
            self._back_off()

    def _steal_from(self, victim: str) -> None:
        self._victim = victim
        self._peers.send(victim, Steal(self._request()))
        self._timer.set(STEAL_S)

    def _only_before(self) -> JobPrecedence:
        """The precedence down to which our queues have a task for every core, or else the last."""
        cores = 0
        for queue in self._queues.with_tasks():
            if queue.need is not None and self._waiting.room_for(queue):
                next_up = min(self._permits.startable(queue), self._capacity // queue.need)
                cores += next_up * queue.need[CORES]
                if cores >= self._capacity[CORES]:
                    return queue.precedence
        return LAST_PRECEDENCE

    def _want(self) -> _Want:
        return _Want(self._only_before(), self._spare[CORES] > 0, self._refused())

    def _refused(self) -> frozenset[int]:
        """Empty queues count too, or two nodes would pass a task that neither may start."""
        if not self._waiting:
            return frozenset()
        known = (queue for queue in self._queues if queue.state is not QueueState.FETCHING)
        return self._waiting.refused(known)

    def _request(self) -> StealRequest:
        queues = self._queues.with_tasks()
        want = self._last_want = self._want()
        enough = (queue.group for queue in queues if self._has_enough(queue))
        return StealRequest(
            only_before=None if want.only_before == LAST_PRECEDENCE else want.only_before,
            spare=self._spare,
            queued={queue.group: queue.stealable for queue in queues},
            unwanted=(*enough, *self._health.avoided_groups, *sorted(want.refused)),
            out_of_time=tuple(queue.group for queue in queues if _has_stolen_in_vain(queue)),
        )

    def _has_enough(self, queue: RunQueue) -> bool:
        """A node that has had to defer a group's tasks would only defer more of them.

        But under `--fill` it can ask for those that fit, once its own plan has run out.
        """
        if queue.need is None:
            return queue.is_multi_node
        if queue.fill and queue.fill.has_plan:
            return queue.startable > 0
        is_out_of_time = queue.is_deferred and not queue.fill
        return queue.startable >= self._capacity // queue.need or is_out_of_time


def _has_stolen_in_vain(queue: RunQueue) -> bool:
    """Whether it has had to leave out all the tasks of `--fill` that last came."""
    return bool(queue.fill) and queue.is_deferred and queue.advanced_at <= queue.arrived_at
