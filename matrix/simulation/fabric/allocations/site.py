"""A computing centre: a batch system, a cluster directory, and the commands that a user types."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from matrix.model.policies import Policy
from matrix.model.settings import ClusterSettings
from matrix.simulation.fabric.allocations.agent import Agent, Trap
from matrix.simulation.fabric.allocations.batch_calls import BatchCalls
from matrix.simulation.fabric.allocations.batch_system import (
    Allocation,
    BatchRequest,
    BatchSystem,
    Pool,
)
from matrix.simulation.fabric.allocations.command import BRIEF, Command
from matrix.simulation.fabric.allocations.epochs import Epochs
from matrix.simulation.fabric.allocations.scripts import AllocationScript, work
from matrix.simulation.fabric.client import Script

Typed = Callable[[Command], Script[object]]


@dataclass
class Supplier:
    """A policy, and the truth about its allocations."""

    policy: Policy
    pool: Pool
    does_setup_fail: Callable[[], bool] = lambda: False
    requests: list[BatchRequest] = field(default_factory=list)

    @property
    def runs(self) -> list[Allocation]:
        return [run for request in self.requests for run in request.runs]

    @property
    def has_committed_budget(self) -> bool:
        """Had each run taken all of its time, another could exceed the budget."""
        return (len(self.runs) + 1) * self.policy.cost_s > (self.policy.budget_s or math.inf)

    def used_s(self, now: float) -> float:
        """In node-seconds."""
        return self.policy.nodes_each * sum(run.used_s(now) for run in self.runs)

    def running_nodes(self) -> int:
        return sum(one.nodes for one in self.requests if one.state in ("running", "ending"))


class Site:
    def __init__(self, epochs: Epochs, wait_s: Callable[[], float], setup_s: float) -> None:
        self.epochs = epochs
        self.world = epochs.world
        self._setup_s = setup_s
        self.batch = BatchSystem(self.world, wait_s)
        self.calls = BatchCalls(self.world, self.batch, self._describe)
        self.suppliers: dict[str, Supplier] = {}
        """By the policy's name."""
        self.scripts: dict[Allocation, AllocationScript] = {}
        self.trap: Trap = lambda command, has_submitted: None
        self._logins = itertools.count(1)

    def type(self, typed: Typed) -> bool:
        """Run a command on the login node, which then settles the policies. False if it fails."""
        command, outcome = Command(self.epochs, f"login {next(self._logins)}"), list[bool]()

        def main() -> Script[None]:
            yield from command.open(BRIEF)
            yield from typed(command)
            if self.suppliers:
                yield from self._agent(command, is_on_node=False).settle()
            outcome.append(True)
            yield from command.leave()

        command.start(main(), lambda: None)
        self.world.run_until("the command ends", lambda: command.is_killed, 3600)
        return bool(outcome)

    def sbatch_work(self, pool: Pool, nodes: int, time_s: float, idle_s: float) -> None:
        launch = partial(self._launch, ClusterSettings(idle_s=idle_s), self._work, lambda: False)
        self.batch.submit(BatchRequest("work", pool, nodes, time_s, launch))

    def sbatch_run(self, pool: Pool, nodes: int, time_s: float, typed: Typed) -> None:
        def run(command: Command) -> Script[None]:
            yield from typed(command)
            yield from command.leave()

        launch = partial(self._launch, ClusterSettings(is_temporary=True), run, lambda: False)
        self.batch.submit(BatchRequest("run", pool, nodes, time_s, launch, may_requeue=False))

    def _describe(self, policy: Policy, name: str) -> BatchRequest:
        supplier = self.suppliers[policy.name]
        settings = ClusterSettings(idle_s=policy.idle_s, batch_job=name)
        launch = partial(self._launch, settings, self._work, lambda: supplier.does_setup_fail())
        may_requeue = policy.budget_s is None
        supplier.requests.append(
            BatchRequest(name, supplier.pool, policy.nodes_each, policy.time_s, launch, may_requeue)
        )
        return supplier.requests[-1]

    def _launch(
        self,
        settings: ClusterSettings,
        then: Callable[[Command], Script[None]],
        does_setup_fail: Callable[[], bool],
        allocation: Allocation,
    ) -> AllocationScript:
        script = self.scripts[allocation] = AllocationScript(
            self.epochs,
            self.batch,
            allocation,
            settings,
            then,
            setup_s=self.world.about(self._setup_s),
            does_setup_fail=does_setup_fail(),
        )
        return script

    def _work(self, command: Command) -> Script[None]:
        return work(command, self._agent(command, is_on_node=True))

    def _agent(self, command: Command, *, is_on_node: bool) -> Agent:
        return Agent(command, self.calls, lambda *how: self.trap(*how), is_on_node=is_on_node)
