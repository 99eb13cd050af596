"""The victim's side of work stealing: what a thief may take, and who is woken for new work."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from matrix.model.job import Chunk
from matrix.model.peer_messages import LAST_PRECEDENCE, Grant, Load, Probe, Steal, StealRequest
from matrix.model.records import TaskRange
from matrix.model.resources import CORES, Amount
from matrix.model.states import NoLane
from matrix.node.fill import plans
from matrix.node.local.dispatch import Dispatcher
from matrix.node.local.schedule import FreeResources
from matrix.node.queues.outgoing import OutgoingGrants
from matrix.node.queues.permits import Permits
from matrix.node.queues.ranges import position
from matrix.node.queues.run_queue import RunQueue, Standing
from matrix.node.queues.run_queues import RunQueues
from matrix.node.stealing.idle_registry import Advertiser
from matrix.node.stealing.locality import SentFiles, cut_graph, movable
from matrix.node.stealing.thief import fanout
from matrix.peers import Peers

WAKE_S = 0.02
MAX_SINGLES = 4096
"""The most tasks that one steal picks one by one."""
STAY_S = 2.0
"""A pilot has this long to start its last multi-node task, before it gives that to an idle one."""


class _Surplus(NamedTuple):
    tasks: int
    near: Sequence[TaskRange] = ()
    """Which they are, if they are near their inputs. Thieves get any others first."""
    chosen: Sequence[TaskRange] = ()
    """Which they are, if a plan has considered them."""


class Victim:
    def __init__(
        self,
        peers: Peers,
        queues: RunQueues,
        outgoing: OutgoingGrants,
        permits: Permits,
        dispatcher: Dispatcher,
    ) -> None:
        self._peers = peers
        self._queues = queues
        self._outgoing = outgoing
        self._permits = permits
        self._dispatcher = dispatcher
        self._free = FreeResources()
        self._arrivals = queues.arrivals
        self._sleepers: dict[str, StealRequest] = {}
        """The thieves for which we had nothing, with what they wanted."""
        self._sent = SentFiles()
        self._waker = peers.clock.timer(self._wake)
        self._advertiser = Advertiser(peers, queues)

    def on_view(self) -> None:
        self._sleepers.clear()

    def on_probe(self, thief: str, probe: Probe) -> None:
        load = self._load(thief, probe.request)
        self._peers.send(thief, load)
        if not load.tasks:
            self._sleepers[thief] = probe.request

    def on_steal(self, thief: str, steal: Steal) -> None:
        ranges: dict[int, list[TaskRange]] = {}
        surplus, graph = self._surplus_for(thief, steal.request), None
        for queue, (count, near, chosen) in surplus.items():
            taken = [queue.tasks.take_from(task, 1) for task in near]
            queue.charge_move(self._sent.add(near, thief))
            if chosen:
                taken += plans.take(queue, chosen)
            else:
                taken += queue.tasks.take_deferred(min(count, self._deferred_for(thief, queue)))
            if rest := count - sum(map(len, taken)):
                taken += _take(queue, rest)
            ranges.setdefault(queue.job, []).extend(taken)
            graph = _graph_of(queue, taken) if len(surplus) == 1 else None
            self._queues.retire_if_empty(queue)
        self._outgoing.send(thief, Grant(ranges, is_stolen=True, inputs=graph))

    def act(self, free: FreeResources) -> None:
        """New work wakes our sleepers, and what those steal wakes theirs."""
        self._free = free
        if self._arrivals == self._queues.arrivals:
            return
        self._arrivals = self._queues.arrivals
        if self._peers.is_large:
            self._advertiser.on_new_work()
        for queue in self._queues.with_tasks():
            # Nobody steals from the thieves of a `self` job, so they would wake nobody in turn.
            if queue.spec.distribution == "self" and queue.stealable:
                load = Load(queue.spec.priority, queue.stealable, free.spare[CORES])
                for thief in self._peers.others:
                    self._peers.send(thief, load)
        self._wake()

    def _wake(self) -> None:
        """A few at a time, until none could take anything, as those woken may steal elsewhere."""
        calls = fanout(len(self._peers.capacities))
        for thief, request in list(self._sleepers.items()):
            if calls and (load := self._load(thief, request)).tasks:
                calls -= 1
                del self._sleepers[thief]
                self._peers.send(thief, load)
        if not calls:
            self._waker.set(WAKE_S)

    def _load(self, thief: str, request: StealRequest) -> Load:
        surplus = self._surplus_for(thief, request)
        priority = next(iter(surplus)).spec.priority if surplus else 0
        return Load(priority, sum(one.tasks for one in surplus.values()), self._free.spare[CORES])

    def _surplus_for(self, thief: str, request: StealRequest) -> dict[RunQueue, _Surplus]:
        """Half of the tasks that the thief can run and wants, of the highest priority with any."""
        capacity = self._peers.capacities.get(thief, Amount())
        pilot = self._peers.pilot_of(thief).name
        counts: dict[RunQueue, _Surplus] = {}
        odd_one = 1
        room = self._free.unclaimed
        for queue in self._queues.with_tasks():
            is_lower = counts and queue.spec.priority < next(iter(counts)).spec.priority
            if is_lower or queue.precedence >= (request.only_before or LAST_PRECEDENCE):
                break
            if queue.group in request.unwanted or pilot not in queue.placement.takers:
                continue
            if (need := queue.spec.demand.need_alone(capacity)) is None:
                if count := self._multi_node_for(thief, request, queue):
                    counts[queue] = _Surplus(count)
                continue
            if (chosen := self._in_time_for(thief, request, queue, need)) is not None:
                if chosen:
                    counts[queue] = _Surplus(len(chosen), chosen=chosen)
                continue
            deferred = self._deferred_for(thief, queue)
            if not deferred and self._can_reach_limit(queue, room):
                continue
            awaited = self._dispatcher.awaited_by(queue)
            startable = about_to_start = 0
            if own_need := awaited or queue.need:
                startable = self._permits.startable(queue)
                if self._dispatcher.has_room_for(queue):
                    about_to_start = min(startable, room // own_need)
                room -= own_need * about_to_start
            surplus = queue.stealable + deferred - about_to_start
            if queue.spec.distribution == "self":
                if (count := min(surplus, request.spare // need * queue.spec.batch)) > 0:
                    counts[queue] = _Surplus(count)
                continue
            surplus -= request.queued.get(queue.group, 0)
            # Rounded up if the thief could start it: a lone task must not wait while a node idles.
            # Otherwise down, or two nodes that cannot would pass it back and forth.
            can_start = request.spare // (awaited or need) and (startable > 0 or deferred)
            if surplus > 0 and surplus % 2 and (can_start or not _runs_here(queue)):
                surplus, odd_one = surplus + odd_one, 1 - odd_one
            if surplus < 2:
                continue
            if free := queue.stealable + deferred - queue.tasks.count(NoLane.NEAR):
                count = min(surplus // 2, free)
                if count := count if deferred else self._cut(queue, count):
                    counts[queue] = _Surplus(count)
            elif can_start and (
                near := self._movable(thief, queue, about_to_start)[: surplus // 2]
            ):
                counts[queue] = _Surplus(len(near), near)
        return counts

    def _in_time_for(
        self, thief: str, request: StealRequest, queue: RunQueue, need: Amount
    ) -> list[TaskRange] | None:
        """What it gets of a `--fill` job. None for other jobs, or if neither is short of time."""
        fill, is_wary = queue.fill, queue.group in request.out_of_time
        if fill is None or not (is_wary or (fill.has_plan and plans.is_plannable(queue))):
            return None
        if queue.spec.max_running or not request.spare // need:
            return [] if is_wary or not queue.spec.max_running else None
        left_s = fill.left_for(self._peers.pilot_of(thief))
        return plans.for_thief(queue, fill, request.spare[CORES], left_s, is_wary=is_wary)

    def _cut(self, queue: RunQueue, wanted: int) -> int:
        if not _runs_here(queue):
            return wanted
        count, refused_s = cut_graph(queue, wanted, self._peers.clock.now)
        self._reconsider(refused_s)
        return count

    def _movable(self, thief: str, queue: RunQueue, starting: int) -> list[TaskRange]:
        tasks, refused_s = movable(queue, starting, thief, self._sent, self._peers.clock.now)
        self._reconsider(refused_s)
        return tasks

    def _reconsider(self, refused_s: float | None) -> None:
        """A task that is not worth moving now will be, if it is still waiting later."""
        if refused_s is not None:
            self._waker.set_within(max(WAKE_S, refused_s / 4))

    def _deferred_for(self, thief: str, queue: RunQueue) -> int:
        """Deferred tasks move only to a later end, so they cannot go back and forth."""
        if not (deferred := queue.tasks.count(NoLane.DEFERRED)):
            return 0
        peers, end = self._peers, self._peers.pilot_of(thief).stops_at
        end = min(end, queue.fill.until) if queue.fill else end
        has_time = end > peers.pilot.stops_at and end >= peers.unix_time + queue.deferred_s
        return deferred if has_time else 0

    def _multi_node_for(self, thief: str, request: StealRequest, queue: RunQueue) -> int:
        """Such tasks move only between pilots, and to the first node of the thief's."""
        peers, demand = self._peers, queue.spec.demand
        if thief in peers.own_capacities:
            return 0
        capacities = peers.pilots[peers.pilot_of(thief).name].capacities
        if thief != next(iter(capacities)) or any(map(demand.need_alone, capacities.values())):
            return 0
        surplus = queue.stealable + (deferred := self._deferred_for(thief, queue))
        is_stuck = deferred or not (queue.is_multi_node or queue.need)
        is_idle = request.spare[CORES] == capacities[thief][CORES]
        is_overdue = is_idle and peers.clock.now - queue.arrived_at > STAY_S
        return (surplus + bool(is_stuck or is_overdue)) // 2

    def _can_reach_limit(self, queue: RunQueue, room: Amount) -> bool:
        """Whether this node alone can use all of `--jobs`. Thieves would only upset the order."""
        limit = queue.spec.max_running
        if limit is None or queue.need is None or not _runs_here(queue):
            return False
        return queue.slots + room // (self._dispatcher.awaited_by(queue) or queue.need) >= limit


def _runs_here(queue: RunQueue) -> bool:
    return queue.need is not None and queue.standing is Standing.HEALTHY


def _graph_of(queue: RunQueue, taken: list[TaskRange]) -> Chunk | None:
    """Their one chunk, if it has edges. The thief must know those before it is robbed in turn."""
    chunk, *others = {tasks.chunk for tasks in taken}
    inputs = None if others else queue.inputs.get(chunk)
    return inputs.chunk if inputs and inputs.crossings else None


def _take(queue: RunQueue, count: int) -> list[TaskRange]:
    tasks, batch = queue.tasks, queue.spec.batch
    if count > tasks.count(NoLane.ANY_SLOT):
        tasks.release_samples()
    if queue.spec.distribution == "self":
        # Each batch becomes a lane, named after its first task, so that it runs in sequence.
        taken = tasks.take_first(slice(min(count, MAX_SINGLES)))
        lanes = [position(task) for task in taken[::batch]]
        return [replace(task, lane=lanes[at // batch]) for at, task in enumerate(taken)]
    if next(tasks.upcoming()).start_order:
        # Every other task, which keeps the order on both sides.
        return tasks.take_first(slice(0, 2 * min(count, MAX_SINGLES), 2))
    return tasks.take_last(count)
