"""A cluster directory in which commands start one epoch after another."""

from collections.abc import Sequence

from msgspec.structs import replace

from matrix.model.resources import Amount
from matrix.model.settings import ClusterSettings, NodeSettings
from matrix.simulation.fabric.allocations.records import Records
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.host import SimulatedHost
from matrix.simulation.fabric.launcher import Observer
from matrix.simulation.fabric.world import World

DRIFT = 1e-5


class Epochs:
    """It begins with an empty table, and no cluster up."""

    def __init__(
        self,
        world: World,
        observer: Observer,
        lease_s: float,
        partitions: int,
        *,
        check_invariants: bool,
    ) -> None:
        self.world = world
        self.lease_s = lease_s
        self.cluster = SimulatedCluster(
            world,
            observer,
            [NodeSettings(capacity=Amount())],
            ClusterSettings(lease_s=lease_s, is_shared=True),
            partitions=partitions,
            drift=DRIFT,
            check_invariants=check_invariants,
        )
        self.cluster.hosts["n0"].crash()
        self.records = Records(self.cluster)
        self.starter: object | None = None
        """The command that is starting the next epoch."""

    @property
    def is_up(self) -> bool:
        return any(host.is_up for host in self.cluster.hosts.values())

    @property
    def has_member_alive(self) -> bool:
        return any(self.cluster.hosts[name].is_up for name in self.cluster.view.by_name)

    @property
    def was_killed(self) -> bool:
        """Then a starter must wait until the heartbeats have stood still."""
        hosts = (self.cluster.hosts[name] for name in self.cluster.view.by_name)
        return not all(host.node.state.is_stopping for host in hosts)

    def begin(
        self, nodes: Sequence[NodeSettings], settings: ClusterSettings
    ) -> list[SimulatedHost]:
        assert not self.is_up
        paused_below = self.records.last_job() + 1 if settings.is_temporary else 0
        settings = replace(
            settings, lease_s=self.lease_s, is_shared=True, paused_below=paused_below
        )
        self.cluster.restart(nodes, settings)
        self.world.note(f"epoch {self.cluster.epoch} begins in {settings.allocation}")
        return list(self.cluster.hosts.values())
