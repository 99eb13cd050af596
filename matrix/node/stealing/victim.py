"""Work stealing, the victim's side: what a thief may take, and who is told of new work."""

from msgspec.structs import replace

from matrix.model.peer_messages import Grant, Load, Probe, Steal, StealRequest
from matrix.model.records import TaskRange
from matrix.model.resources import CORES, Amount
from matrix.model.states import NoLane
from matrix.node.context import Context
from matrix.node.queues.ranges import position
from matrix.node.queues.run_queue import RunQueue
from matrix.node.stealing.idle_registry import Advertiser
from matrix.node.stealing.thief import LAST_PRECEDENCE, fanout

WAKE_S = 0.02
MAX_SINGLES = 4096
"""The most tasks that one steal picks one by one."""


class Victim:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._peers = context.peers
        self._spare = self._unclaimed = Amount()
        self._sleepers: dict[str, StealRequest] = {}
        self._waker = context.peers.clock.timer(self._wake)
        self._advertiser = Advertiser(context.peers, context.shares)

    def on_view(self) -> None:
        self._sleepers.clear()

    def on_probe(self, thief: str, probe: Probe) -> None:
        load = self._load(thief, probe.request)
        self._peers.send(thief, load)
        if not load.tasks:
            self._sleepers[thief] = probe.request

    def on_steal(self, thief: str, steal: Steal) -> None:
        ranges: dict[int, list[TaskRange]] = {}
        for share, count in self._loot(thief, steal.request):
            ranges.setdefault(share.job, []).extend(_take(share, count))
            self._context.shares.drop_if_empty(share)
        self._peers.send(thief, Grant(ranges, is_stolen=True))

    def settle(self, spare: Amount, unclaimed: Amount) -> None:
        """New work wakes sleepers, and what they steal wakes theirs.

        `unclaimed` is what our own tasks may take, and `spare` what they leave.
        """
        self._spare, self._unclaimed = spare, unclaimed
        shares = self._context.shares
        if not shares.has_new_work:
            return
        shares.has_new_work = False
        if self._peers.is_large:
            self._advertiser.on_new_work()
        for share in shares.queued():
            # Nobody steals from a manager's thieves, so the news would not spread.
            if share.spec.distribution == "self" and share.stealable:
                for thief in self._peers.others:
                    self._peers.send(
                        thief, Load(share.spec.priority, share.stealable, spare[CORES])
                    )
        self._wake()

    def _wake(self) -> None:
        """A few at a time, until none could take anything: those woken may steal elsewhere."""
        calls = fanout(len(self._peers.capacities))
        for thief, request in list(self._sleepers.items()):
            if calls and (load := self._load(thief, request)).tasks:
                calls -= 1
                del self._sleepers[thief]
                self._peers.send(thief, load)
        if not calls:
            self._waker.set(WAKE_S)

    def _load(self, thief: str, request: StealRequest) -> Load:
        loot = self._loot(thief, request)
        priority = loot[0][0].spec.priority if loot else 0
        return Load(priority, sum(count for _, count in loot), self._spare[CORES])

    def _loot(self, thief: str, request: StealRequest) -> list[tuple[RunQueue, int]]:
        """Half of what the thief can run and wants, of the highest priority that has any."""
        capacity = self._peers.capacities.get(thief, Amount())
        loot: list[tuple[RunQueue, int]] = []
        odd_one = 1
        room = self._unclaimed
        for share in self._context.shares.queued():
            is_lower = loot and share.spec.priority < loot[0][0].spec.priority
            if is_lower or share.precedence >= (request.floor or LAST_PRECEDENCE):
                break
            need = share.spec.demand.need_alone(capacity)
            if (
                need is None
                or share.group in request.unwanted
                or self._can_reach_limit(share, room)
            ):
                continue
            startable = about_to_start = 0
            if own_need := share.awaited or share.need:
                startable = self._context.permits.startable(share)
                about_to_start = min(startable, room // own_need)
                room -= own_need * about_to_start
            surplus = share.stealable - about_to_start
            if share.spec.distribution == "self":
                if (count := min(surplus, request.spare // need * share.spec.batch)) > 0:
                    loot.append((share, count))
                continue
            surplus -= request.queued.get(share.group, 0)
            # Rounded up if the thief could start it: a lone task must not wait while a node idles.
            # Otherwise down, or two nodes that cannot would pass it back and forth.
            can_start = request.spare // (share.awaited or need) and startable > 0
            is_better_there = can_start or share.need is None or share.is_held
            if surplus > 0 and surplus % 2 and is_better_there:
                surplus, odd_one = surplus + odd_one, 1 - odd_one
            if surplus >= 2:
                loot.append((share, surplus // 2))
        return loot

    def _can_reach_limit(self, share: RunQueue, room: Amount) -> bool:
        """Then thieves would add nothing to a job with --jobs, and would upset its order."""
        limit = share.spec.max_running
        if limit is None or share.need is None or share.is_held:
            return False
        return share.slots + room // (share.awaited or share.need) >= limit


def _take(share: RunQueue, count: int) -> list[TaskRange]:
    queue, batch = share.queue, share.spec.batch
    if count > queue.count(NoLane.ANY_SLOT):
        queue.unpin(NoLane.SAMPLE, NoLane.SAMPLE)
    if share.spec.distribution == "self":
        tasks = queue.take_first(slice(min(count, MAX_SINGLES)))
        workers = [position(task_range) for task_range in tasks[::batch]]
        return [
            replace(task_range, lane=workers[place // batch])
            for place, task_range in enumerate(tasks)
        ]
    if next(queue.upcoming()).start_order:
        # Every other one, which keeps the order on both sides.
        return queue.take_first(slice(0, 2 * min(count, MAX_SINGLES), 2))
    return queue.take_last(count)
