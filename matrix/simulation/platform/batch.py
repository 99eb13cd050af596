"""The batch system: strictly first come, first served, as in ElastiSim's example project."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from matrix.formats.elastisim.scenario import Policy, Scenario, ScenarioJob
from matrix.formats.elastisim.topology import PlatformHost
from matrix.model.errors import InputError
from matrix.simulation.platform.clock import Process
from matrix.simulation.platform.machine import SimulatedMachine
from matrix.simulation.platform.results import AllocationChange, JobOutcome, SimulationResults
from matrix.simulation.platform.running_job import RunningJob

_ACTIONS_PER_REPORT = 2000
_SLACK_S = 0.001
"""A call may come this much before min_scheduling_interval is over."""
_ROUNDING = 1e-9


def simulate(
    scenario: Scenario, progress: Callable[[int], None] | None = None
) -> SimulationResults:
    """Now and then `progress` is told how many jobs have ended."""
    return _BatchSystem(scenario).run(progress)


class _BatchSystem:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._jobs, self._policy = scenario.jobs, scenario.policy
        self._hosts = scenario.platform.nodes
        self._machine = SimulatedMachine(
            scenario.platform, has_shared_nodes=self._policy.oversubscribes
        )
        self._clock = self._machine.clock
        self._nodes = NodeAllocator(self._hosts)
        self._calls = SchedulerCalls(self._policy)
        self._awaits_period = False
        self._queue: deque[int] = deque()
        self._allocated: dict[int, list[int]] = {}
        """The nodes of each running job, by rank."""
        self._outcomes: dict[int, JobOutcome] = {}
        self._changes: list[AllocationChange] = []

    def run(self, progress: Callable[[int], None] | None) -> SimulationResults:
        for id, job in enumerate(self._jobs):
            self._check_fit(job)
            self._clock.at(job.submit_s, partial(self._submit, id))
        for actions, _ in enumerate(self._clock.run()):
            if progress and not actions % _ACTIONS_PER_REPORT:
                progress(len(self._outcomes))
        if self._queue:
            raise InputError(
                f"{self._scenario.origin}, min_scheduling_interval: the scheduler's last call is "
                f"dropped, so job {self._queue[0]} never starts. Set a scheduling_interval."
            )
        outcomes = [self._outcomes[id] for id in range(len(self._jobs))]
        return SimulationResults([host.name for host in self._hosts], outcomes, self._changes)

    def _check_fit(self, job: ScenarioJob) -> None:
        nodes, gpus = job.nodes.least, job.gpus_per_node.least
        if nodes > (there := self._nodes.free(gpus)):
            field = "num_nodes" if job.type == "rigid" else "num_nodes_min"
            each = f" with {gpus:,} GPUs each" if gpus else ""
            raise InputError(
                f"{job.where}, {field}: it needs {nodes:,}{each}, and "
                f"{self._scenario.platform.origin} has {there:,}."
            )

    def _submit(self, id: int) -> None:
        self._queue.append(id)
        self._on_change(is_trigger=self._policy.on_submit)

    def _on_change(self, *, is_trigger: bool) -> None:
        """The scheduler comes last in an instant, so that it sees every node freed in it."""
        if is_trigger:
            self._clock.last(self._on_trigger)
        if self._policy.interval_s and self._queue and not self._awaits_period:
            self._awaits_period = True
            due = self._calls.next_periodic(self._clock.now)
            self._clock.at(due, partial(self._clock.last, self._on_period))

    def _on_trigger(self) -> None:
        if self._calls.admit(self._clock.now):
            self._start_jobs()

    def _on_period(self) -> None:
        self._awaits_period = False
        if self._calls.next_periodic(self._clock.now) > self._clock.instant_end:
            self._on_change(is_trigger=False)
        else:
            self._calls.admit(self._clock.now)
            self._start_jobs()

    def _start_jobs(self) -> None:
        while self._queue:
            job = self._jobs[self._queue[0]]
            size = min(self._nodes.free(job.gpus_per_node.least), job.nodes.most)
            if size < job.nodes.least and not self._policy.oversubscribes:
                return
            self._start(self._queue.popleft(), job, max(size, job.nodes.least))

    def _start(self, id: int, job: ScenarioJob, size: int) -> None:
        self._allocated[id] = []
        hosts, now = self._set_size(id, size, job.gpus_per_node.least), self._clock.now
        gpus = min(job.gpus_per_node.most, *{host.gpus.number for host in hosts})
        resize = partial(self._resize, id, gpus)
        running = RunningJob(
            self._machine, job, gpus, resize, clips_requests=self._policy.clips_requests
        )
        running.scope.start(self._run_job(id, running.run(hosts)))
        if job.walltime_s:
            # Last in its instant, so a job that needs exactly its walltime completes.
            kill = partial(self._clock.last, partial(self._kill, id, running, now))
            self._clock.at(now + job.walltime_s + self._policy.grace_s, kill)

    def _run_job(self, id: int, process: Process) -> Process:
        started = self._clock.now
        try:
            yield from process
        except InputError as error:
            raise InputError(f"{error}\nThe job is {self._jobs[id].where}.") from None
        self._end(id, started, is_killed=False)

    def _kill(self, id: int, running: RunningJob, started: float) -> None:
        if id in self._allocated:
            running.scope.kill()
            self._end(id, started, is_killed=True)

    def _end(self, id: int, started: float, *, is_killed: bool) -> None:
        self._set_size(id, 0, 0)
        del self._allocated[id]
        job = self._jobs[id]
        self._outcomes[id] = JobOutcome(job.type, job.submit_s, started, self._clock.now, is_killed)
        self._on_change(is_trigger=self._policy.on_finalize)

    def _resize(self, id: int, gpus: int, request: int | None) -> list[PlatformHost]:
        policy, size = self._policy, len(self._allocated[id])
        if (request or policy.on_scheduling_point) and self._calls.admit(self._clock.now):
            reach = size + self._nodes.free(gpus)
            if (wanted := request or min(reach, self._jobs[id].nodes.most)) <= reach:
                size = wanted
        if size != len(self._allocated[id]):
            self._on_change(is_trigger=policy.on_reconfiguration and not policy.on_scheduling_point)
        return self._set_size(id, size, gpus)

    def _set_size(self, id: int, size: int, gpus: int) -> list[PlatformHost]:
        allocated = self._allocated[id]
        taken, released = self._nodes.take(max(0, size - len(allocated)), gpus), allocated[size:]
        self._nodes.release(released)
        allocated[size:] = taken
        if taken or released:
            self._changes.append(AllocationChange(self._clock.now, id, taken, released))
        return [self._hosts[node] for node in allocated]


class SchedulerCalls:
    """Decides when the scheduler may be called.

    A periodic call that follows no change does nothing but delay the next call. Such calls are
    counted here instead of simulated, so a short interval costs no time.
    """

    def __init__(self, policy: Policy) -> None:
        self._period_s = policy.interval_s
        self._gap_s = max(0.0, policy.min_interval_s - _SLACK_S)
        self._last = 0.0

    def admit(self, now: float) -> bool:
        """Count a call and return True, unless it is dropped for coming too soon after the last."""
        if self._period_s:
            self.next_periodic(now)
        if now - self._last < self._gap_s * (1 - _ROUNDING):
            return False
        self._last = now
        return True

    def next_periodic(self, now: float) -> float:
        """The time of the next periodic call that is not dropped, if no other call comes first."""
        first = self._periods(self._last + self._gap_s)
        stride = self._periods(self._gap_s)
        if (passed := math.ceil((now - first) / stride - _ROUNDING)) <= 0:
            return first
        self._last = first + (passed - 1) * stride
        return first + passed * stride

    def _periods(self, seconds: float) -> float:
        return max(1, math.ceil(seconds / self._period_s - _ROUNDING)) * self._period_s


class NodeAllocator:
    """Which nodes are free, and which a job gets.

    A node is known by its index in the platform's list. Lower indexes are given out first.
    """

    def __init__(self, hosts: Sequence[PlatformHost]) -> None:
        self._gpus = [host.gpus.number for host in hosts]
        self._jobs = [0] * len(hosts)
        self._free: dict[int, list[int]] = {}
        """Heaps of the free nodes, by their number of GPUs."""
        for node, gpus in enumerate(self._gpus):
            self._free.setdefault(gpus, []).append(node)

    def free(self, gpus: int) -> int:
        """How many nodes have no job and at least `gpus` GPUs."""
        return sum(map(len, self._heaps(gpus)))

    def take(self, count: int, gpus: int) -> list[int]:
        """Allocate free nodes, and when those run out, the nodes with the fewest jobs."""
        heaps = self._heaps(gpus)
        taken = [
            heapq.heappop(min(filter(None, heaps))) for _ in range(min(count, self.free(gpus)))
        ]
        if len(taken) < count:
            busy = itertools.compress(itertools.count(), self._jobs)
            fitting = (node for node in busy if self._gpus[node] >= gpus)
            taken += heapq.nsmallest(count - len(taken), fitting, key=self._jobs.__getitem__)
        for node in taken:
            self._jobs[node] += 1
        return taken

    def release(self, nodes: Sequence[int]) -> None:
        for node in nodes:
            self._jobs[node] -= 1
            if not self._jobs[node]:
                heapq.heappush(self._free[self._gpus[node]], node)

    def _heaps(self, gpus: int) -> list[list[int]]:
        return [heap for number, heap in self._free.items() if number >= gpus]
