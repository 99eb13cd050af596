"""The batch system: strictly first come, first served, as in ElastiSim's example project."""

from collections import deque
from collections.abc import Callable
from functools import partial

from matrix.formats.elastisim.scenario import Job, Scenario
from matrix.formats.elastisim.topology import Host
from matrix.model.errors import InputError
from matrix.simulation.platform.calls import Calls
from matrix.simulation.platform.clock import Process
from matrix.simulation.platform.life import Life
from matrix.simulation.platform.machine import Machine
from matrix.simulation.platform.nodes import Nodes
from matrix.simulation.platform.results import Move, Outcome, Results

_ACTIONS_PER_REPORT = 2000


def simulate(scenario: Scenario, progress: Callable[[int], None] | None = None) -> Results:
    """Now and then `progress` is told how many jobs have ended."""
    return _Batch(scenario).run(progress)


class _Batch:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._jobs, self._policy = scenario.jobs, scenario.policy
        self._hosts = scenario.platform.nodes
        self._machine = Machine(scenario.platform, has_shared_nodes=self._policy.oversubscribes)
        self._clock = self._machine.clock
        self._nodes = Nodes(self._hosts)
        self._calls = Calls(self._policy)
        self._awaits_period = False
        self._queue: deque[int] = deque()
        self._held: dict[int, list[int]] = {}
        """The nodes of each running job, by rank."""
        self._outcomes: dict[int, Outcome] = {}
        self._moves: list[Move] = []

    def run(self, progress: Callable[[int], None] | None) -> Results:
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
        return Results([host.name for host in self._hosts], outcomes, self._moves)

    def _check_fit(self, job: Job) -> None:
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

    def _start(self, id: int, job: Job, size: int) -> None:
        self._held[id] = []
        hosts, now = self._set_size(id, size, job.gpus_per_node.least), self._clock.now
        gpus = min(job.gpus_per_node.most, *{host.gpus.number for host in hosts})
        resize = partial(self._resize, id, gpus)
        life = Life(self._machine, job, gpus, resize, clips_requests=self._policy.clips_requests)
        life.scope.start(self._live(id, life.run(hosts)))
        if job.walltime_s:
            # Last in its instant, so a job that needs exactly its walltime completes.
            kill = partial(self._clock.last, partial(self._kill, id, life, now))
            self._clock.at(now + job.walltime_s + self._policy.grace_s, kill)

    def _live(self, id: int, process: Process) -> Process:
        started = self._clock.now
        try:
            yield from process
        except InputError as error:
            raise InputError(f"{error}\nThe job is {self._jobs[id].where}.") from None
        self._end(id, started, is_killed=False)

    def _kill(self, id: int, life: Life, started: float) -> None:
        if id in self._held:
            life.scope.kill()
            self._end(id, started, is_killed=True)

    def _end(self, id: int, started: float, *, is_killed: bool) -> None:
        self._set_size(id, 0, 0)
        del self._held[id]
        job = self._jobs[id]
        self._outcomes[id] = Outcome(job.type, job.submit_s, started, self._clock.now, is_killed)
        self._on_change(is_trigger=self._policy.on_finalize)

    def _resize(self, id: int, gpus: int, request: int | None) -> list[Host]:
        policy, size = self._policy, len(self._held[id])
        if (request or policy.on_scheduling_point) and self._calls.admit(self._clock.now):
            reach = size + self._nodes.free(gpus)
            if (wanted := request or min(reach, self._jobs[id].nodes.most)) <= reach:
                size = wanted
        if size != len(self._held[id]):
            self._on_change(is_trigger=policy.on_reconfiguration and not policy.on_scheduling_point)
        return self._set_size(id, size, gpus)

    def _set_size(self, id: int, size: int, gpus: int) -> list[Host]:
        held = self._held[id]
        taken, released = self._nodes.take(max(0, size - len(held)), gpus), held[size:]
        self._nodes.release(released)
        held[size:] = taken
        if taken or released:
            self._moves.append(Move(self._clock.now, id, taken, released))
        return [self._hosts[node] for node in held]
