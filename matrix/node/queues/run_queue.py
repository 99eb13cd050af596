"""A run queue: the tasks of one group that this node holds and has yet to start."""

import itertools
import math
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from matrix.model.job import MAX_SPECS, JobSpec
from matrix.model.overrides import NO_LIMITS, Overrides
from matrix.model.peer_messages import JobPrecedence
from matrix.model.records import Cancels, Eligibility, TaskRange
from matrix.model.resources import Amount
from matrix.model.states import NoLane
from matrix.model.values import ValueFile
from matrix.node.fill.job import FilledJob
from matrix.node.queues.inputs import InputCache
from matrix.node.queues.placement import Placement
from matrix.node.queues.ranges import RangeQueue

SMALL_STREAK = 64
"""After this many results with no value file, a queue's values count as small again."""
_SAMPLE, _NEAR, _ANY_SLOT = NoLane.SAMPLE, NoLane.NEAR, NoLane.ANY_SLOT


class QueueState(Enum):
    """From FETCHING, and then between any of the others. `RunQueues` makes the transitions."""

    FETCHING = auto()
    """Its spec has been requested from the job's home."""
    READY = auto()
    PAUSED = auto()
    """It waits for a pilot that may run it, and can; or its job is held."""
    EMPTY = auto()
    """It has no task, attempt or slot. It is kept for a while, as more tasks often follow."""


class Standing(Enum):
    """What health checks have found out about this node, for one group.

    A node that is not HEALTHY for a group starts only samples of it, and steals none of it.
    """

    HEALTHY = auto()
    CHECKING = auto()
    EXCLUDED = auto()
    """Until the next view, when the nodes that could run the group may be gone."""


class Effort(NamedTuple):
    """What the node did to get a group's tasks running, since the group's previous result."""

    steals: int = 0
    backoffs: int = 0


NO_EFFORT = Effort()


class RunQueue:
    spec: JobSpec
    """With the job's overrides. Not set while it is FETCHING. Nor are the next four."""
    definition: int
    """Names the spec to launchers. Attempts that differ in their limits must not share slots."""
    precedence: JobPrecedence
    placement: Placement
    need: Amount | None
    """What a task takes of this node, or None if this node alone cannot run one, or may not."""

    def __init__(self, job: int, spec_id: int, standings: Mapping[int, Standing]) -> None:
        self.job = job
        self.spec_id = spec_id
        self.group = job * MAX_SPECS + spec_id
        self.state = QueueState.FETCHING
        self.tasks = RangeQueue()
        self.inputs = InputCache()
        self.cancels = Cancels()
        self._cancelled_at_first: dict[int, int] = {}
        self.eligibility = Eligibility()
        self.overrides = Overrides()
        self.limits = NO_LIMITS
        """Those that override the spec's, and each task's own."""
        self.is_multi_node = False
        """This node's pilot can run a task, but no single node of it can."""
        self.arrived_at = 0.0
        """When tasks last came."""
        self.advanced_at = 0.0
        """Since when its first task has been waiting."""
        self.near_since = 0.0
        """Since when it has had tasks near their inputs, plus what moving some of those took."""
        self.deferred_s = math.inf
        """The time that the shortest of its deferred tasks needs."""
        self.fill: FilledJob | None = None
        """Set if its job has `--fill`, until the window has closed."""
        self.unplaceable_since: float | None = None
        """When the whole cluster became too small for a task, if it is."""
        self.attempts = 0
        """How many tasks have left the queue to run."""
        self.slots = 0
        """How many of those may be running at once: slots on this node, or gangs."""
        self.lent = 0
        """Its further slots, whose tasks wait for other tasks."""
        self.mean_s: float | None = None
        """The recent run time of its tasks, if that is known."""
        self.near_s: float | None = None
        """The same, while its values are large, of the tasks that had all their inputs here."""
        self.value_bytes: int | None = None
        """The size of its latest value file, or 0 if its values are small. None until a result."""
        self._small_streak = 0
        self._standings = standings
        self._busy_lanes: set[int] = set()
        self._effort = NO_EFFORT

    @property
    def standing(self) -> Standing:
        return self._standings.get(self.group, Standing.HEALTHY)

    @property
    def startable(self) -> int:
        """How many of its tasks could start now, given free slots."""
        if self.group in self._standings:
            return self.tasks.count(_SAMPLE)
        return self.tasks.startable(self._busy_lanes)

    @property
    def stealable(self) -> int:
        """A sample that a peer gave us may be stolen, so that it need not wait for a busy node."""
        samples = self.tasks.count(_SAMPLE)
        are_ours = samples and self.standing is Standing.CHECKING
        return self.tasks.count(_NEAR) + self.tasks.count(_ANY_SLOT) + (0 if are_ours else samples)

    @property
    def has_large_values(self) -> bool:
        return bool(self.value_bytes)

    @property
    def is_deferred(self) -> bool:
        """All of its tasks wait for a node with more time."""
        return len(self.tasks) == self.tasks.count(NoLane.DEFERRED)

    def could_finish_deferred(self, unix_time: float) -> bool:
        """Whether some node has the time for the shortest of its deferred tasks."""
        is_in_window = self.fill is None or unix_time + self.deferred_s <= self.fill.until
        return is_in_window and self.placement.has_time_for(self.deferred_s, unix_time)

    def upcoming(self) -> Iterator[TaskRange]:
        """The ranges that could start now, in order."""
        ranges = self.tasks.upcoming(self._busy_lanes)
        if self.group in self._standings:
            return itertools.takewhile(lambda tasks: tasks.lane == _SAMPLE, ranges)
        return ranges

    # Changes by RunQueues.

    def set_spec(self, stored: JobSpec) -> None:
        self._stored = stored
        self.spec = self.overrides.applied_to(stored, self.spec_id)
        self.precedence = JobPrecedence(-self.spec.priority, self.job)
        self.limits = limits = self.overrides.variant(self.spec_id).limits
        self.definition = self.group
        if limits != NO_LIMITS:
            own = self.group, limits.memory_bytes or 0, limits.timeout_s or 0
            self.definition = -abs(hash(own))

    def override(self, overrides: Overrides) -> bool:
        """Returns whether they are new."""
        if is_new := overrides.version > self.overrides.version:
            self.overrides = overrides
            if self.state is not QueueState.FETCHING:
                self.set_spec(self._stored)
        return is_new

    def set_fill(self, fill: FilledJob | None) -> None:
        self.fill = fill

    def enter(self, state: QueueState) -> None:
        self.state = state

    def place(self, placement: Placement, now: float) -> None:
        self.placement = placement
        self.need, self.is_multi_node = placement.need, placement.is_multi_node
        if placement.takers or placement.may_wait:
            self.unplaceable_since = None
        elif self.unplaceable_since is None:
            self.unplaceable_since = now

    def widen(self, eligibility: Eligibility) -> None:
        self.eligibility |= eligibility

    def on_arrival(self, now: float) -> None:
        self.arrived_at = now
        if not self.tasks:
            self.advanced_at = now
        if not self.tasks.count(_NEAR):
            self.near_since = now

    def charge_move(self, seconds: float) -> None:
        self.near_since += seconds

    def add_cancels(self, cancels: Cancels) -> None:
        self.cancels |= cancels

    def on_fetched_cancels(self, cancels: Cancels) -> None:
        """They came with the spec, and so may be newer than the next broadcast."""
        self._cancelled_at_first = cancels.tasks

    def drop_broadcast_cancels(self) -> None:
        """For a new broadcast, which repeats each cancel of a task that has not ended."""
        self.cancels = replace(self.cancels, tasks=self._cancelled_at_first)

    def add_slots(self, count: int) -> None:
        self.slots += count

    def add_lent(self, count: int) -> None:
        self.lent += count

    # Changes as its tasks run.

    def defer(self, ranges: list[TaskRange], shortest_s: float) -> None:
        if self.tasks.count(NoLane.DEFERRED):
            shortest_s = min(shortest_s, self.deferred_s)
        self.deferred_s = shortest_s
        self.tasks.add(replace(tasks, lane=NoLane.DEFERRED) for tasks in ranges)

    def begin(self, tasks: TaskRange, count: int, now: float) -> TaskRange:
        """Take the first `count` tasks of an upcoming range. Each comes back through `end`."""
        self.advanced_at = now
        tasks = self.tasks.take_from(tasks, count)
        if tasks.has_lane:
            self._busy_lanes.add(tasks.lane)
        self.attempts += len(tasks)
        return tasks

    def end(self, tasks: TaskRange, count: int = 1) -> None:
        """So many of these tasks are no longer running."""
        self.attempts -= count
        if self._busy_lanes:
            self._busy_lanes.discard(tasks.lane)

    def add_run(
        self, seconds: float, file: ValueFile | None, moved_bytes: int, count: int = 1
    ) -> None:
        if file is not None:
            self.value_bytes, self._small_streak = file.size, 0
        elif self.value_bytes != 0:
            self._small_streak += count
            if self._small_streak >= SMALL_STREAK or self.value_bytes is None:
                self.value_bytes = 0
        self.mean_s = _averaged(self.mean_s, seconds, count)
        if self.value_bytes and not moved_bytes:
            self.near_s = _averaged(self.near_s, seconds, count)

    def forget_run_time(self) -> None:
        self.mean_s = None

    def add_effort(self, *, steals: int = 0, backoffs: int = 0) -> None:
        self._effort = Effort(self._effort.steals + steals, self._effort.backoffs + backoffs)

    def take_effort(self) -> Effort:
        effort, self._effort = self._effort, NO_EFFORT
        return effort


def _averaged(mean_s: float | None, seconds: float, count: int) -> float:
    return seconds if mean_s is None else seconds + (mean_s - seconds) * 0.9**count
