"""Where and when tasks may start, while allocations come and go."""

import math
from collections import Counter
from dataclasses import dataclass

from matrix.model.states import StateCode
from matrix.node.queues.walltime import longest_s
from matrix.simulation.fabric.allocations.faults import SiteFaults
from matrix.simulation.fabric.allocations.jobs import PlannedJob
from matrix.simulation.fabric.allocations.scripts import AllocationScript
from matrix.simulation.fabric.allocations.site import Site
from matrix.simulation.fabric.checker import ProcessChecker, TaskId
from matrix.simulation.fabric.launcher import Behaviour, Process
from matrix.simulation.fabric.world import Violation, World

SLACK_S = 1.0
"""A start may follow its decision by this much, and a report the end of its task."""


@dataclass
class _Attempt:
    process: Process
    script: AllocationScript
    pieces: int
    """Those that have yet to succeed."""
    ended: float = math.inf
    """When the last did, or the first was killed."""


class TaskChecks:
    """The observer of a site's launchers."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.jobs: dict[int, PlannedJob] = {}
        self.checker = ProcessChecker(world, self._behave)
        self._latest: dict[TaskId, _Attempt] = {}
        self.ended_at: dict[int, float] = {}
        """By job: when its latest process ended."""
        self.first_success: dict[AllocationScript, float] = {}
        self.lingers_s = (0.0, 0.0, 5.0)
        """A task takes one of these to die of SIGTERM."""
        self.worked_s = 0.0
        """The core-seconds of the processes that succeeded."""

    def watch(self, site: Site, faults: SiteFaults) -> None:
        self._site = site
        self._faults = faults
        self._cluster = site.epochs.cluster

    def on_start(self, process: Process) -> Behaviour:
        task, script = (process.job, process.attempt.index), self._script_of(process.node)
        rank_map = process.attempt.rank_map
        if rank_map and any(self._script_of(one.node) is not script for one in rank_map.pieces):
            raise Violation(f"task {task} spans allocations")
        if not (task in self._latest and _is_piece_of(process, self._latest[task], script)):
            self._check_restart(task)
            self._latest[task] = _Attempt(process, script, len(rank_map.pieces) if rank_map else 1)
        self._check_pilot(self.jobs[process.job], process.node)
        self._check_time(process, script)
        return self.checker.on_start(process)

    def on_end(self, process: Process, *, succeeded: bool) -> None:
        self.checker.on_end(process, succeeded=succeeded)
        now = self.ended_at[process.job] = self._world.now
        attempt = self._latest[process.job, process.attempt.index]
        attempt.pieces -= succeeded
        if not (succeeded and attempt.pieces):
            attempt.ended = min(attempt.ended, now)
        if not attempt.pieces:
            self.first_success.setdefault(attempt.script, now)
        self.worked_s += succeeded * len(process.slot.cpu_ids) * (now - process.started)

    def read_results(self) -> None:
        """A success that every copy has must never be undone, nor run again."""
        for job in self.jobs.values():
            for index, codes in enumerate(self._codes(job), 1):
                if codes == {StateCode.SUCCEEDED}:
                    if (job.id, index) not in self.checker.succeeded:
                        raise Violation(f"task {job.id, index} has a success that it never had")
                    self.checker.on_recorded((job.id, index))

    def audit(self, job: PlannedJob) -> None:
        """Of a job that has finished."""
        found = Counter(code for codes in self._codes(job) for code in codes)
        expected = {
            None: StateCode.SUCCEEDED,
            "too large": StateCode.UNPLACEABLE,
            "endless": StateCode.FAILED,
        }[job.flaw]
        excused = {
            StateCode.NODE_LOST: self._faults.was_rough(0),
            StateCode.UNPLACEABLE: job.is_early,
            StateCode.SKIPPED: not all(map(self._has_succeeded, job.spec.after)),
        }
        if any(code != expected and not excused.get(StateCode(code)) for code in found):
            raise Violation(f"job {job.id} should have only {expected.name}, and has {found}")

    def _codes(self, job: PlannedJob) -> list[set[int]]:
        records = self._site.epochs.records
        return [one for chunk in range(len(job.chunks)) for one in records.codes(job.id, chunk)]

    def _has_succeeded(self, job: int) -> bool:
        return all((job, n + 1) in self.checker.succeeded for n in range(self.jobs[job].tasks))

    def _behave(self, process: Process) -> Behaviour:
        job = self.jobs[process.job]
        if not all(map(self._has_succeeded, job.spec.after)):
            raise Violation(f"job {job.id} has started before {job.spec.after} has succeeded")
        if job.estimates:
            estimate = job.estimates[process.attempt.index - 1]
            return Behaviour(estimate.on(process.slot.cores).mean_s or 0)
        random = self._world.random
        lingers_s = random.choice(self.lingers_s)
        return Behaviour(job.seconds * random.uniform(0.5, 1), lingers_s=lingers_s)

    def _script_of(self, node: str) -> AllocationScript:
        host = self._cluster.hosts[node]
        return next(
            one for one in reversed(self._site.scripts.values()) if host in one.command.hosts
        )

    def _check_restart(self, task: TaskId) -> None:
        """Only the end of its own allocation costs a task its attempt, and none its result."""
        if (last := self._latest.get(task)) is None or self._faults.was_rough(last.process.started):
            return
        run = last.script.allocation
        end = min(last.script.stops_at, math.inf if run.cause == "exit" else run.ending_at)
        if end > min(self._world.now, last.ended) + SLACK_S:
            raise Violation(f"task {task} restarts, and {last.script.name} had not cut it off")

    def _check_pilot(self, job: PlannedJob, node: str) -> None:
        pilot, owner = self._cluster.hosts[node].node.peers.pilot, job.eligibility.owner
        if pilot.name == owner:
            return
        if pilot.is_temporary:
            raise Violation(f"job {job.id} runs on {pilot.name}, which is there for another")
        for script in self._site.scripts.values():
            is_owner = (own := script.command.pilot) is not None and own.name == owner
            is_there = self._world.now + SLACK_S < min(script.stops_at, script.allocation.ending_at)
            if is_owner and is_there and not self._faults.was_rough(script.allocation.began):
                raise Violation(f"job {job.id} runs on {pilot.name}, and {owner} is still there")

    def _check_time(self, process: Process, script: AllocationScript) -> None:
        if process.spec.timeout_s is None or self._faults.was_rough(self._world.now):
            return
        needed_s = longest_s(process.spec, self.jobs[process.job].estimate)
        if self._world.now + needed_s > script.stops_at + SLACK_S:
            raise Violation(f"a task of job {process.job} starts too late in {script.name}")


def _is_piece_of(process: Process, attempt: _Attempt, script: AllocationScript) -> bool:
    ours, theirs = process.attempt, attempt.process.attempt
    if ours.rank_map is None or theirs.rank_map is None or script is not attempt.script:
        return False
    return (ours.rank_map.port, ours.number) == (theirs.rank_map.port, theirs.number)
