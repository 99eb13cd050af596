"""One job from its start to its end: its phases, and the points at which it may change size."""

from collections.abc import Sequence
from typing import Protocol

from matrix.formats.elastisim.application import ModelPhase
from matrix.formats.elastisim.formulas import Formula
from matrix.formats.elastisim.scenario import ScenarioJob
from matrix.formats.elastisim.topology import PlatformHost
from matrix.simulation.platform.clock import Event, Process, Scope
from matrix.simulation.platform.machine import SimulatedMachine
from matrix.simulation.platform.ranks import JobRanks
from matrix.simulation.platform.steps import JobSize, TaskStep


class Resize(Protocol):
    def __call__(self, request: int | None) -> list[PlatformHost]:
        """Return the job's nodes, new ones last. A scheduling point makes no `request`."""


class RunningJob:
    """Takes a job through its phases.

    The ranks need no coordination between two barriers or resizes, so the iterations in between are
    gathered and then run together.
    """

    def __init__(
        self,
        machine: SimulatedMachine,
        job: ScenarioJob,
        gpus: int,
        resize: Resize,
        *,
        clips_requests: bool,
    ) -> None:
        self._machine = machine
        self._job = job
        self._gpus = gpus
        self._resize = resize
        self._clips_requests = clips_requests
        self.scope = Scope(machine.clock)
        self._iterations: list[Sequence[TaskStep]] = []
        self._expanding: list[Event] = []

    def run(self, hosts: list[PlatformHost]) -> Process:
        application = self._job.application
        self._set_hosts(hosts)
        yield from self._ranks.start([self._size.steps([application.on_init])])
        is_first = True
        for phase in application.phases:
            steps = self._size.steps(phase.tasks)
            for iteration in range(self._size.repeats(phase.iterations, steps)):
                size = self._size
                if not is_first:
                    yield from self._consider_resizing(phase, iteration)
                if self._size is not size:
                    steps = self._size.steps(phase.tasks)
                if phase.has_barrier:
                    yield from self._run_gathered()
                self._iterations.append(steps)
                is_first = False
        yield from self._run_gathered()

    def _set_hosts(self, hosts: list[PlatformHost]) -> None:
        self._ranks = JobRanks(self._machine, self.scope, hosts)
        self._size = JobSize(len(hosts), self._gpus, self._job.arguments)

    def _run_gathered(self) -> Process:
        """Run the gathered iterations, until every rank has finished them."""
        iterations, late = self._iterations, self._expanding
        self._iterations, self._expanding = [], []
        yield from self._ranks.start(iterations, late) if iterations else late

    def _consider_resizing(self, phase: ModelPhase, iteration: int) -> Process:
        job, before, request = self._job, self._size.ranks, None
        if job.type in ("evolving", "adaptive") and phase.evolving_request:
            if (request := self._request(phase.evolving_request, iteration)) == before:
                return
        elif job.type not in ("malleable", "adaptive") or not phase.has_scheduling_point:
            return
        yield from self._run_gathered()
        if len(hosts := self._resize(request)) == before:
            return
        self._set_hosts(hosts)
        yield from self._ranks.start([self._size.steps([job.application.on_reconfiguration])])
        if added := hosts[before:]:
            size = JobSize(len(added), self._gpus, job.arguments)
            new_ranks = JobRanks(self._machine, self.scope, added)
            ends = new_ranks.start([size.steps([job.application.on_expansion])])
            self._expanding = ends if ends[1:] else ends * len(added)

    def _request(self, formula: Formula, iteration: int) -> int:
        least, most = self._job.nodes
        variables = {
            "num_nodes_min": float(least),
            "num_nodes_max": float(most),
            "phase_iteration": float(iteration),
            **self._size.variables,
        }
        request = int(formula.value(variables))
        if not self._clips_requests and not least <= request <= most:
            wanted = f"from {least} to {most}, as clip_evolving_requests is false"
            raise formula.refusal(request, wanted, variables)
        return min(max(request, least), most)
