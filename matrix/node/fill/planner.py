"""Plans this node's remaining time for each `--fill` job, and plans again as things change.

The search is an order to the shell, which answers with `on_planned`. One is under way at a time.
"""

import itertools
import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from matrix.formats.plans import PlanTask, Problem
from matrix.model.estimate import Estimate
from matrix.model.events import LeftOut, spans_of
from matrix.model.resources import CORES, Amount
from matrix.model.states import NoLane
from matrix.node.attempts.attempts import Attempts
from matrix.node.events import EventLog
from matrix.node.fill import plans
from matrix.node.fill.busy import busy_cores
from matrix.node.fill.job import FilledJob
from matrix.node.fill.windows import Windows
from matrix.node.local.slots import SlotAllocator
from matrix.node.queues.ranges import position
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.node.queues.walltime import WalltimeLimit
from matrix.node.state import NodeState
from matrix.peers import Peers
from matrix.planning.moldable.replan import Plan, PlanOrder

CPU_SHARE = 0.1
"""Of one core, for all jobs together."""
BURST_S = 2.0
"""The CPU time by which planning may be ahead of its share."""
SEARCH_SHARE, SHORTEST_SEARCH_S, LONGEST_SEARCH_S = 0.005, 0.1, 5.0
"""A search takes this share of the time that is left. Cores idle during a job's first."""
START_S = 0.2
"""What it takes to start a search."""
TASK_S = 1e-4
"""What it takes to pose a problem, for each task."""
GATHER_S, PAUSE_S = 0.05, 0.25
"""A job's tasks have this long to arrive before its first plan, and this much lies between two."""
LIFETIME = 0.1
"""A plan is renewed after this share of its time, even if no task has come or gone."""


class _Situation(NamedTuple):
    """It does not change when a task starts, which is what the plan expects."""

    tasks: int
    deferred: int
    finished: int


@dataclass
class _Planning:
    """When a job was last planned, and from what."""

    not_before: float
    expires_at: float = 0.0
    waits_until: float = math.inf
    """Until then, the tasks wait for the first plan."""
    planned_in: _Situation | None = None
    topped_up_in: _Situation | None = None
    estimates: dict[int, Estimate | None] = field(default_factory=dict)
    """By position. The queues' caches may be too small for all the chunks at once."""


class _PendingSearch(NamedTuple):
    id: int
    job: int
    tasks: dict[int, PlanTask]
    began: float


class FillPlanner:
    def __init__(
        self,
        peers: Peers,
        state: NodeState,
        events: EventLog,
        slots: SlotAllocator,
        queues: RunQueues,
        attempts: Attempts,
        walltime: WalltimeLimit,
    ) -> None:
        self._peers = peers
        self._clock = peers.clock
        self._state = state
        self._events = events
        self._slots = slots
        self._queues = queues
        self._attempts = attempts
        self._walltime = walltime
        self._windows = Windows(peers, queues, attempts)
        self._jobs: dict[int, _Planning] = {}
        self._ids = itertools.count(1)
        self._search: _PendingSearch | None = None
        self._order: PlanOrder | None = None
        self._rested_at = 0.0
        """From then on, planning has used no more than its share."""
        self._wake = peers.clock.timer(lambda: None)

    def take_order(self) -> PlanOrder | None:
        order, self._order = self._order, None
        return order

    def before_scheduling(self) -> None:
        filled = self._queues.filled
        if not (filled or self._jobs):
            return
        self._windows.act()
        first = self._clock.now + GATHER_S
        self._jobs = {job: self._jobs.get(job) or _Planning(first) for job in sorted(filled)}
        for job, planning in self._jobs.items():
            self._consider(job, filled[job], planning)

    def after_scheduling(self, spare: Amount) -> None:
        """Cores that a plan has no more use for get the longest task that has come to fit."""
        for job, fill in self._queues.filled.items() if spare[CORES] else ():
            queues, planning = self._plannable(job), self._jobs[job]
            situation = self._situation(queues)
            if situation == planning.topped_up_in or any(one.startable for one in queues):
                continue
            planning.topped_up_in = situation
            for queue in queues:
                if fitting := plans.for_idle_cores(queue, fill, spare[CORES], fill.left_s):
                    fill.add_to_plan(position(fitting[0]))
                    self._queues.requeue(queue, plans.take(queue, fitting[:1]))
                    self._wake.set_within(0)
                    break

    def on_planned(self, order: int, plan: Plan | None) -> None:
        """None: the search has failed, so the tasks start as if there were room for all."""
        if (search := self._search) is None or search.id != order:
            return
        self._search = None
        self._charge(self._clock.now - search.began)
        if fill := self._queues.filled.get(search.job):
            if plan is None:
                self._drop_plan(search.job, fill, search.tasks, search.tasks)
            else:
                self._follow(search.job, fill, search.tasks, plan)

    def _consider(self, job: int, fill: FilledJob, planning: _Planning) -> None:
        now, queues = self._clock.now, self._plannable(job)
        is_changed = self._situation(queues) != planning.planned_in
        rested_at = self._rested_at - BURST_S / CPU_SHARE
        due = max(planning.not_before, rested_at, 0 if is_changed else planning.expires_at)
        is_ours = self._search is not None and self._search.job == job
        is_put_off = not is_ours and (self._search or now < rested_at or fill.left_s <= 0)
        if now >= planning.waits_until or is_put_off:
            fill.stop_waiting()
        elif fill.awaits_plan:
            self._wake.set_within(planning.waits_until - now)
        if self._search or not 0 < fill.left_s < math.inf or not self._state.is_accepting:
            return
        if now < due:
            self._wake.set_within(due - now)
        elif not (fill.awaits_plan and self._queues.is_fetching(job)):
            self._plan(job, fill, planning, queues)

    def _plan(self, job: int, fill: FilledJob, planning: _Planning, queues: list[RunQueue]) -> None:
        found = plans.candidates(queues)
        if not self._gather(planning, found):
            return
        now, cores = self._clock.now, self._slots.capacity[CORES]
        self._charge(TASK_S * len(found))
        planning.not_before = now + PAUSE_S
        planning.expires_at = now + max(1.0, LIFETIME * fill.left_s)
        planning.planned_in = self._situation(queues)
        left_s, tasks, fitting, usual = fill.left_s, {}, {}, []
        for queue, task in found:
            estimate = planning.estimates[at := position(task)]
            if (
                estimate
                and estimate.seconds
                and not self._walltime.is_tried_anyway(queue, estimate)
            ):
                sizes = fill.sizes(queue.spec, estimate, self._least_cores(queue))
                tasks[at] = sizes.plan_task(str(at), math.inf)
                if (in_time := tasks[at].within(left_s)).widths:
                    fitting[at] = in_time
                    usual.append((in_time, estimate.cpus))
        in_use = cores - self._slots.free[CORES]
        busy = busy_cores(self._attempts, self._peers.me, in_use, self._peers.unix_time, left_s)
        if plans.has_room_to_spare(usual, cores, busy, left_s):
            self._drop_plan(job, fill, tasks, fitting if found else fill.tasks)
        else:
            queued = {position(task) for _, task in found if task.lane == NoLane.ANY_SLOT}
            earlier = [(str(at), width) for at, width in fill.planned.items() if at in queued]
            problem = Problem(cores, left_s, list(fitting.values()), busy)
            self._order_search(job, fill, tasks, problem, earlier)

    def _order_search(
        self, job: int, fill: FilledJob, tasks: dict[int, PlanTask], problem: Problem, earlier: Plan
    ) -> None:
        now, planning = self._clock.now, self._jobs[job]
        seconds = min(max(SEARCH_SHARE * problem.window_s, SHORTEST_SEARCH_S), LONGEST_SEARCH_S)
        self._search = _PendingSearch(next(self._ids), job, tasks, now)
        self._order = PlanOrder(self._search.id, problem, earlier, seconds, seconds + START_S)
        if not fill.has_plan:
            fill.await_plan()
            planning.waits_until = now + 4 * self._order.answer_s
            self._wake.set_within(planning.waits_until - now)

    def _gather(self, planning: _Planning, found: list[plans.QueuedTask]) -> bool:
        """Returns whether all the estimates are here. Those that are not have been asked for."""
        estimates = {}
        for queue, task in found:
            if (at := position(task)) in planning.estimates:
                estimates[at] = planning.estimates[at]
            elif inputs := self._queues.inputs(queue, task.chunk):
                estimates[at] = inputs.chunk.estimate(task.start)
        planning.estimates = estimates
        return len(estimates) == len(found)

    def _follow(self, job: int, fill: FilledJob, tasks: dict[int, PlanTask], plan: Plan) -> None:
        planned = {int(name): cores for name, cores in plan}
        start_orders = plans.start_orders_of(planned)
        queues = self._plannable(job)
        for queue in queues:
            chosen, others = plans.rearrange(queue, tasks, start_orders)
            if others:
                known = (tasks[position(task)] for task in others)
                self._queues.defer(queue, others, min(t.longest_s(t.widths[-1]) for t in known))
            self._queues.requeue(queue, chosen)  # Last, or the queue would seem to be empty.
            if newly := [task for task in others if task.lane != NoLane.DEFERRED]:
                self._events.add(LeftOut(self._events.now, job, spans_of(newly)))
        fill.set_plan(tasks, planned)
        if (planning := self._jobs.get(job)) and planning.planned_in:
            planning.planned_in = planning.planned_in._replace(
                deferred=self._situation(queues).deferred
            )

    def _drop_plan(
        self, job: int, fill: FilledJob, tasks: dict[int, PlanTask], freed: Container[int]
    ) -> None:
        """The tasks in `freed` are no longer left out."""
        for queue in self._plannable(job):
            if left_out := [task for task in plans.deferred(queue) if position(task) in freed]:
                self._queues.requeue(queue, plans.take(queue, left_out))
        fill.set_plan(tasks, None)

    def _plannable(self, job: int) -> list[RunQueue]:
        return list(filter(plans.is_plannable, self._queues.of_job(job)))

    def _situation(self, queues: list[RunQueue]) -> _Situation:
        return _Situation(
            sum(len(queue.tasks) + queue.attempts for queue in queues),
            sum(queue.tasks.count(NoLane.DEFERRED) for queue in queues),
            self._attempts.finished,
        )

    def _least_cores(self, queue: RunQueue) -> int:
        cores = sum(capacity[CORES] for capacity in self._peers.capacities.values())
        return cores // queue.spec.max_running if queue.spec.max_running else 1

    def _charge(self, seconds: float) -> None:
        self._rested_at = max(self._rested_at, self._clock.now) + seconds / CPU_SHARE
