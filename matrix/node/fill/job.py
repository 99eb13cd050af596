"""What this node knows of one `--fill` job: how long its tasks need, and its present plan."""

import math

from msgspec.structs import replace

from matrix.formats.plans import PlanTask
from matrix.model.estimate import Estimate
from matrix.model.job import CHUNK_TASKS, JobSpec
from matrix.model.records import TaskRange
from matrix.model.resources import CORES, Amount
from matrix.model.settings import Pilot
from matrix.node.fill.correction import SLACK_S, Correction
from matrix.peers import Peers
from matrix.planning.moldable.sizes import TaskSizes

MAX_PLANNED = 1000
"""The most tasks in one plan. While more fit, none is worth widening or choosing among."""
LEEWAY = 1.25
"""A task that starts later than planned gets up to this many times its planned cores."""


class FilledJob:
    def __init__(self, peers: Peers, until: float, capacity: Amount, cpu_model: str) -> None:
        self._peers = peers
        self.until = until
        """As in `JobSpec.fill_until`."""
        self._capacity = capacity
        self._cpu_model = cpu_model
        self.correction = Correction()
        self.tasks: dict[int, PlanTask] = {}
        """By position: those that were last considered for a plan."""
        self.has_plan = False
        self.planned: dict[int, int] = {}
        """By position, in order: the cores of the chosen tasks."""
        self.awaits_plan = self.left_s < math.inf
        """No task starts, as the first plan is on its way."""

    @property
    def left_s(self) -> float:
        return self.left_for(self._peers.pilot)

    def left_for(self, pilot: Pilot) -> float:
        return min(self.until, pilot.stops_at) - self._peers.unix_time

    def set_plan(self, tasks: dict[int, PlanTask], planned: dict[int, int] | None) -> None:
        self.tasks, self.planned = tasks, planned or {}
        self.has_plan, self.awaits_plan = planned is not None, False

    def add_to_plan(self, position: int) -> None:
        self.planned[position] = int(self.cores_in_time(position, self.left_s))

    def await_plan(self) -> None:
        self.awaits_plan = True

    def stop_waiting(self) -> None:
        self.awaits_plan = False

    def on_success(
        self, spec: JobSpec, estimate: Estimate | None, cores: int, seconds: float
    ) -> None:
        there = estimate and estimate.on(_width(spec, cores), self._cpu_model)
        self.correction.add(there, seconds)

    def sizes(self, spec: JobSpec, estimate: Estimate, least_cores: int = 1) -> TaskSizes:
        def correct(there: Estimate) -> Estimate:
            found = self.correction.of(there)
            return found if spec.timeout_s is None else _until(found, spec.timeout_s)

        return TaskSizes(
            spec.demand,
            estimate,
            self._capacity,
            self._cpu_model,
            least_cores=least_cores,
            correct=correct,
        )

    def expected_s(self, spec: JobSpec, estimate: Estimate | None, cores: int) -> float | None:
        there = estimate and self.correction.of(estimate.on(_width(spec, cores), self._cpu_model))
        return (there and there.seconds) or self.correction.typical_s

    def needed_s(self, spec: JobSpec, estimate: Estimate | None, cpus: int) -> float:
        """The time that must be left for a task to start on so many cores.

        With no history, a task starts unless it is more likely to be cut off than to finish.
        """
        if spec.restartable:
            return SLACK_S
        there = estimate and self.correction.of(estimate.on(cpus, self._cpu_model))
        needed_s = (there and there.upper_s) or (self.correction.typical_s or 0.0) + SLACK_S
        return min(needed_s, spec.timeout_s or math.inf)

    def widest(self, spec: JobSpec, tasks: TaskRange | None = None) -> int:
        """A task that was shed gets no more cores than its memory allows."""
        most = tasks.shortage.most_cpus if tasks and tasks.shortage else self._capacity[CORES]
        return max(spec.demand.cpus, min(spec.demand.max_cpus or 0, most, self._capacity[CORES]))

    def widest_now(self, spec: JobSpec, tasks: TaskRange, offset: int) -> int:
        """A task that is late for its plan must not keep ever more cores idle while it waits."""
        widest = self.widest(spec, tasks)
        planned = self.planned.get(tasks.chunk * CHUNK_TASKS + offset, widest)
        return min(math.ceil(LEEWAY * planned), widest)

    def width_in_time(
        self, spec: JobSpec, tasks: TaskRange, estimate: Estimate | None, least: int
    ) -> int:
        """The fewest cores, from `least` on, with which the task ends in time; or else all."""
        widths, left_s = range(least, widest := self.widest(spec, tasks)), self.left_s
        return next((n for n in widths if self.needed_s(spec, estimate, n) <= left_s), widest)

    def cores_in_time(self, position: int, left_s: float) -> float:
        """The same for a task that the plan knows, in some node's time. Infinity if none do."""
        task = self.tasks.get(position)
        widths = task.widths_within(left_s) if task else ()
        return widths[0] if widths else math.inf


def _until(estimate: Estimate, timeout_s: float) -> Estimate:
    seconds, upper_s = estimate.seconds or timeout_s, estimate.upper_s or timeout_s
    return replace(estimate, seconds=min(seconds, timeout_s), upper_s=min(upper_s, timeout_s))


def _width(spec: JobSpec, cores: int) -> int:
    """An estimate counts the cores of one rank."""
    return cores if spec.demand.max_cpus else spec.demand.cpus
