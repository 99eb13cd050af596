"""The batch script of an allocation: a setup, and then one command on all of its nodes."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from matrix.model.errors import ClusterError
from matrix.model.policies import default_margin_s
from matrix.model.settings import ClusterSettings, Walltime
from matrix.simulation.fabric.allocations.agent import Agent
from matrix.simulation.fabric.allocations.batch_system import Allocation, BatchSystem
from matrix.simulation.fabric.allocations.command import PATIENCE_LEASES, POLL_S, Command, Startup
from matrix.simulation.fabric.allocations.epochs import Epochs
from matrix.simulation.fabric.client import Script

SETUP_FAILED = "matrix: --setup failed with status 1."


class AllocationScript:
    """`then` is what the command does once its nodes are up. The job ends when it returns."""

    def __init__(
        self,
        epochs: Epochs,
        batch: BatchSystem,
        allocation: Allocation,
        settings: ClusterSettings,
        then: Callable[[Command], Script[None]],
        *,
        setup_s: float,
        does_setup_fail: bool = False,
    ) -> None:
        self._world = epochs.world
        request = allocation.request
        self.allocation = allocation
        self.name = f"job {request.id}" + f".{len(request.runs)}" * (len(request.runs) > 1)
        usable_s = request.time_s - default_margin_s(request.time_s)
        self.stops_at = allocation.began + usable_s
        self.command = Command(epochs, self.name)
        self.joined_at: float | None = None
        self._exit = partial(batch.end, allocation)
        settings = replace(
            settings,
            allocation=f"job {request.id}",
            walltime=Walltime(self.stops_at, usable_s),
            began_at=allocation.began,
        )

        def main() -> Script[None]:
            yield setup_s
            if does_setup_fail:
                allocation.log = SETUP_FAILED
                return
            yield from self.command.open(Startup([request.pool.node] * request.nodes, settings))
            self.joined_at = self._world.now
            yield from then(self.command)

        self.command.start(main(), self._exit)

    def terminate(self) -> None:
        self.command.kill()
        if self.joined_at is not None:
            for host in self.command.hosts:
                if host.is_up:
                    host.signal(self._world.random.choice((0.002, 0.02)))
        self._world.after(POLL_S, self._await_daemons)

    def kill(self) -> None:
        self.command.kill()
        for host in self.command.hosts:
            host.crash()

    def _await_daemons(self) -> None:
        if self.joined_at is not None and self.command.has_daemons:
            self._world.after(POLL_S, self._await_daemons)
        else:
            self._exit()


def work(command: Command, agent: Agent) -> Script[None]:
    """As `Shift.serve`."""
    epochs, world = command.epochs, command.world
    command.only_watch()
    member_at = world.now
    while command.has_daemons:
        view = epochs.cluster.view
        members = [view.by_name[one.name] for one in command.hosts if one.name in view.by_name]
        if members:
            member_at = world.now
        elif world.now - member_at > PATIENCE_LEASES * epochs.lease_s:
            raise ClusterError("its nodes are lost")
        if not all(member.draining for member in members):
            yield from agent.serve()
        yield command.period_s
