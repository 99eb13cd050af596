"""A whole simulated cluster, from one epoch to the next."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from matrix.model.requests import SERVICE
from matrix.model.settings import ClusterSettings, NodeSettings
from matrix.node.state import Phase
from matrix.simulation.fabric.directory import SimulatedDirectory
from matrix.simulation.fabric.host import EpochSetup, SimulatedHost
from matrix.simulation.fabric.invariants import Invariants
from matrix.simulation.fabric.launcher import Observer
from matrix.simulation.fabric.network import Network
from matrix.simulation.fabric.start import StartCosts, start_times
from matrix.simulation.fabric.values.service import ValueServices
from matrix.simulation.fabric.views import ViewChecker
from matrix.simulation.fabric.world import Violation, World
from zht.disk import service_prefix
from zht.membership.placement import first_view
from zht.replication.snapshot import best_copies, seed
from zht.table import TABLE
from zht.view import MEMBERS_PER_RELAY, VOTERS, View


class SimulatedCluster:
    view: View
    """The latest in the directory."""

    def __init__(
        self,
        world: World,
        observer: Observer,
        nodes: Sequence[NodeSettings],
        cluster: ClusterSettings,
        *,
        partitions: int = 16,
        copies: int = 2,
        voters: int = VOTERS,
        members_per_relay: int = MEMBERS_PER_RELAY,
        start: StartCosts | None = None,
        drift: float = 0.0,
        check_invariants: bool = False,
    ) -> None:
        """With no `start`, all daemons are running from the first instant."""
        self.world = world
        self._start_costs = start
        self.network = Network(world)
        self._setup = EpochSetup(
            world,
            self.network,
            observer,
            cluster,
            drift,
            itertools.count(1),
            SimulatedDirectory(world, self._on_published),
            ValueServices(world, self.network),
            self._on_installed,
            self._check if check_invariants else lambda host: None,
        )
        self._layout = {"partitions": partitions, "copies": copies, "voters": voters}
        self._members_per_relay = members_per_relay
        self.clients: list[str] = []
        """Their addresses."""
        self.on_restart: list[Callable[[], None]] = []
        self._bootstrap(nodes)
        self._start()

    @property
    def epoch(self) -> int:
        return self._setup.cluster.epoch

    @property
    def settings(self) -> ClusterSettings:
        return self._setup.cluster

    @property
    def directory(self) -> SimulatedDirectory:
        return self._setup.directory

    @property
    def values(self) -> ValueServices:
        return self._setup.values

    @property
    def up(self) -> list[SimulatedHost]:
        return [host for host in self.hosts.values() if host.is_up]

    @property
    def is_calm(self) -> bool:
        """The running nodes are the members, and each has its lease and its copies."""
        view = self.view
        return (
            len(self.up) == len(view.members)
            and all(h.replica.view.number == view.number and h.node.has_lease for h in self.up)
            and all(host.replica.membership.is_member for host in self.up)
            and not (view.stranded or view.is_failover)
            and not any(view.learners)
            and not any(host.node.state.phase is Phase.DRAINING for host in self.up)
        )

    def join(self, settings: NodeSettings) -> SimulatedHost:
        host = self._add(settings)
        host.start(self.view)
        return host

    def kill(self, host: SimulatedHost, *, loses_disk: bool = False) -> None:
        """For good."""
        host.crash()
        del self.hosts[host.name]
        if loses_disk:
            del self.directory.stores[host.name]
            self.values.disks.on_disk_gone(host.name)

    def restart(
        self, nodes: Sequence[NodeSettings], settings: ClusterSettings | None = None
    ) -> None:
        """Kill everything, and seed a new epoch from the stores that can still be reached."""
        for host in self.hosts.values():
            host.crash()
        last, disks = self.view, self.directory.stores
        self.directory.on_view = lambda view: None
        self._setup = dataclasses.replace(
            self._setup,
            cluster=replace(settings or self.settings, epoch=self.epoch + 1),
            directory=SimulatedDirectory(self.world, self._on_published),
            values=ValueServices(self.world, self.network),
        )
        self._bootstrap(nodes)
        for partition, service in itertools.product(range(last.partitions), (TABLE, SERVICE)):
            if not (sources := best_copies(last, partition, disks)):
                raise Violation(f"partition {partition} has no copy left")
            prefix = service_prefix(partition, service)
            items = [(key[len(prefix) :], value) for key, value in disks[sources[0]].scan(prefix)]
            seed(
                self.view,
                partition,
                service,
                items,
                lambda n, stored: self.hosts[n].disk.apply(stored),
            )
        self._start()
        for reconnect in self.on_restart:
            reconnect()

    def _bootstrap(self, nodes: Sequence[NodeSettings]) -> None:
        self.hosts: dict[str, SimulatedHost] = {}
        self._invariants = Invariants()
        self._names = (f"n{number}" for number in itertools.count())
        view = first_view([self._add(node).next_member() for node in nodes], **self._layout)
        self.view = replace(view, members_per_relay=self._members_per_relay)
        self._views = ViewChecker()
        self.directory.places[1] = self.view

    def _start(self) -> None:
        world, view = self.world, self.view
        if self._start_costs is None:
            for host in self.hosts.values():
                host.start(view)
        else:
            for name, at in start_times(view, self._start_costs, world.costs, world.random):
                world.after(at, partial(self.hosts[name].start, view))

    def _add(self, settings: NodeSettings) -> SimulatedHost:
        host = SimulatedHost(self._setup, next(self._names), settings)
        self.hosts[host.name] = host
        return host

    def _check(self, host: SimulatedHost) -> None:
        self._invariants.check(host.node)
        self._views.check_lease(host)

    def _on_installed(self, stored: bytes) -> View:
        view = self._views.on_installed(stored)
        if not self.settings.is_shared:
            self._views.on_in_force(view, self.up)
        return view

    def _on_published(self, view: View) -> None:
        if view.number > self.view.number:
            self.view = view
            members = " ".join(f"{m.name}/{m.incarnation}{'*' * m.draining}" for m in view.members)
            self.world.note(
                f"view {view.number}: {members}; {sum(map(len, view.learners))} learners"
                + f", {len(view.stranded)} stranded" * bool(view.stranded)
                + (f"; a failover by {view.council[0]}" if view.is_failover else "")
            )
            self._views.on_in_force(view, self.up)
