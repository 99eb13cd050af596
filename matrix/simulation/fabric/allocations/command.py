"""A command's process: it finds, starts or joins the cluster as matrix.client.access does."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from matrix.model import requests as r
from matrix.model.errors import ClusterError
from matrix.model.requests import PRESENCE_S
from matrix.model.resources import CORES, Amount
from matrix.model.settings import NO_EARLIER_JOB, ClusterSettings, NodeSettings, Pilot, pilot_name
from matrix.peers import decode_answer
from matrix.simulation.fabric.allocations.epochs import Epochs
from matrix.simulation.fabric.client import A, Call, Script, SimulatedClient
from matrix.simulation.fabric.host import SimulatedHost
from zht.effects import Timing
from zht.errors import Unreachable

START_S = 2.0
"""About how long daemons take to start."""
PATIENCE_LEASES = 6
POLL_S = 0.25


class Startup(NamedTuple):
    nodes: Sequence[NodeSettings]
    settings: ClusterSettings


BRIEF = Startup(
    [NodeSettings(capacity=Amount({CORES: 0}))], ClusterSettings(is_temporary=True, is_brief=True)
)


class Stopped(ClusterError):
    """The cluster that the command was using is gone."""


class Command(SimulatedClient):
    """Its requests have no deadline: they end with an answer, or raise ClusterError."""

    def __init__(self, epochs: Epochs, name: str) -> None:
        super().__init__(epochs.cluster, name, follows_restarts=False)
        self.epochs = epochs
        self.world = epochs.world
        self.period_s = max(PRESENCE_S, Timing(epochs.lease_s).ping_s)
        self.pilot: Pilot | None = None
        self.hosts: list[SimulatedHost] = []
        """Those of the daemons that it has started."""
        self._epoch = 0
        self._presence: r.ClientPresent | None = None
        self._stuck_since = math.inf
        self.world.after(0, self._tick)

    def start(self, script: Script[object], on_exit: Callable[[], None]) -> None:
        def main() -> Script[None]:
            try:
                yield from script
            except ClusterError as error:
                self.world.note(f"{self._name} fails: {error}")
            self.kill()
            on_exit()

        self.run(main())

    def kill(self) -> None:
        super().kill()
        if self.epochs.starter is self:
            self.epochs.starter = None

    @property
    def has_daemons(self) -> bool:
        return any(host.is_up for host in self.hosts)

    @property
    def is_connected(self) -> bool:
        return self._epoch == self._cluster.epoch and self.epochs.is_up

    def ask(self, partition: int, request: r.Request[A]) -> Script[A]:
        body = msgpack.encode(request)
        try:
            answer = yield Call(partition, r.SERVICE, body, request.once, math.inf)
        except Unreachable as error:
            raise (ClusterError if self.is_connected else Stopped)(str(error)) from error
        return decode_answer(request, answer)

    def open(self, startup: Startup) -> Script[None]:
        """A command that brings cores always starts its nodes."""
        epochs, is_brief = self.epochs, startup.settings.is_brief
        while True:
            is_shut = epochs.is_up and self._cluster.settings.is_brief and not is_brief
            if epochs.starter is None and not is_shut:
                try:
                    if epochs.is_up:
                        yield from self._enter(None if is_brief else startup)
                    else:
                        yield from self._found(startup)
                    return
                except Stopped:
                    self._presence = None
            yield POLL_S

    def only_watch(self) -> None:
        """A watcher's presence changes no decision, so it is sent once and not every second."""
        assert self._presence is not None
        self._presence = replace(self._presence, only_watches=True)

    def leave(self) -> Script[None]:
        """Returns when the daemons that go with the command have gone."""
        own = self.pilot.name if self.pilot and self.pilot.is_temporary else None
        self._presence = None
        if (yield from self.ask(r.CATALOGUE, r.ClientLeaves(own))):
            yield from self.await_daemons()

    def await_daemons(self) -> Script[None]:
        while self.has_daemons:
            yield POLL_S

    def _found(self, startup: Startup) -> Script[None]:
        epochs = self.epochs
        epochs.starter = self
        yield self.world.about(START_S) + epochs.was_killed * Timing(epochs.lease_s).silence_s
        self.hosts, epochs.starter = epochs.begin(*startup), None
        self._open_connection()
        self.pilot = None if startup.settings.is_brief else self._cluster.settings.first_pilot
        yield from self._announce()
        yield from self._await_leases()

    def _enter(self, startup: Startup | None) -> Script[None]:
        self._open_connection()
        self.pilot = None
        yield from self._announce()
        if startup is None:
            return
        settings, cluster = startup.settings, self._cluster
        self.pilot = replace(
            settings.first_pilot,
            name=pilot_name(cluster.epoch, self._name),
            paused_below=NO_EARLIER_JOB if settings.is_temporary else 0,
        )
        yield from self._announce()
        yield self.world.about(START_S)
        if self._epoch != cluster.epoch or self.epochs.starter is not None:
            raise Stopped("the epoch is superseded")
        self.hosts = [cluster.join(replace(node, pilot=self.pilot)) for node in startup.nodes]
        yield from self._await_leases()

    def _await_leases(self) -> Script[None]:
        while any(host.is_up and not host.has_lease for host in self.hosts):
            if self._is_stuck:
                raise ClusterError("no member is alive, and its nodes cannot go on alone")
            yield POLL_S

    def _open_connection(self) -> None:
        self._epoch, self._stuck_since = self._cluster.epoch, math.inf
        self.reconnect()

    def _announce(self) -> Script[None]:
        presence = r.ClientPresent(pilot=self.pilot.name if self.pilot else None)
        if not (yield from self.ask(r.CATALOGUE, presence)):
            raise Stopped("the cluster is stopping")
        self._presence = presence

    @property
    def _is_stuck(self) -> bool:
        return self.world.now - self._stuck_since > PATIENCE_LEASES * self.epochs.lease_s

    def _tick(self) -> None:
        """Repeats the presence, and looks at the directory."""
        if self.is_killed:
            return
        caller, presence = self._machine.caller, self._presence
        is_idle = presence is None and self.has_daemons
        self.world.after(self.period_s if is_idle else PRESENCE_S, self._tick)
        is_alive = self.epochs.has_member_alive
        self._stuck_since = math.inf if is_alive else min(self._stuck_since, self.world.now)
        if not self.is_connected or self._is_stuck:
            caller.abandon("the cluster has stopped, or no member is alive")
        elif caller.view is not None and caller.view.number < self._cluster.view.number:
            self._shell.event(lambda: caller.on_view(self._cluster.view))
        if presence is not None and self.is_connected:
            self._presence = None if presence.only_watches else presence
            body = msgpack.encode(presence)
            self._shell.event(
                lambda: caller.call(r.CATALOGUE, r.SERVICE, body, _ignore, timeout_s=PRESENCE_S)
            )


def _ignore(_: object) -> None:
    pass
