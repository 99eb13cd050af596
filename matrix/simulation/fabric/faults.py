"""Single faults. Each takes the host to strike, and most end by themselves after some seconds."""

import itertools
from collections.abc import Callable, Collection
from functools import partial
from typing import get_args

from matrix.model.settings import NodeSettings
from matrix.node.state import Phase
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.host import DiskFault, SimulatedHost
from matrix.simulation.fabric.network import NetworkFaults
from zht.messages import Accept, Accepted, DecidedStep, PositionReply, Replicate, Replicated

_WATCH_S = 5.0


def between(some: Collection[str], others: Collection[str]) -> set[tuple[str, str]]:
    """The routes from either group of addresses to the other."""
    routes = set(itertools.product(some, others))
    return routes | set(itertools.product(others, some))


class Faults:
    """`new_node` draws the settings of a node that joins, or of one in a new epoch."""

    def __init__(self, cluster: SimulatedCluster, new_node: Callable[[], NodeSettings]) -> None:
        self._cluster = cluster
        self._world = cluster.world
        self._random = cluster.world.random
        self._network = cluster.network
        self._new_node = new_node
        self._crashed: list[SimulatedHost] = []
        self._is_one_machine = self._random.random() < 0.3
        """Then a node knows at once that another has died."""
        self._is_watching = False
        self._heals = 0
        """Once a fault has been healed, its own end must not end a later one."""

    def any(self) -> None:
        faults = [
            self.partition, self.partition, self._cut_one_way, self._pause, self._pause_all,
            self._crash, self._crash, self._slow_disk, self._kill_launcher, self.join, self._drain,
            self._strike_mid_protocol, self._strike_mid_protocol, self._break_disk,
            self._freeze_launcher,
        ]  # fmt: skip
        if self._cluster.settings.is_shared:
            faults += [self.kill_some, self.isolate, self.strike_mid_recovery]
        if self._cluster.up:
            self._random.choice(faults)(self._random.choice(self._cluster.up))

    def heal(self) -> None:
        self._world.note("faults end")
        self._heals += 1
        self._network.faults = NetworkFaults()
        self._network.blocked.clear()
        directory = self._cluster.directory
        self._network.trigger = directory.trigger = self._cluster.values.trigger = None
        directory.cache_s = directory.failure_rate = 0.0
        for host in self._cluster.hosts.values():
            host.sync_s = self._world.costs.sync_s
            host.mend_disk()
            host.shell.resume()
        for host in list(self._crashed):
            self._revive(host)

    def restart(self, nodes: int) -> None:
        self._world.note("everything is killed and restarted")
        self._crashed.clear()
        self._cluster.restart([self._new_node() for _ in range(nodes)])

    def kill_some(self, host: SimulatedHost) -> None:
        """Any others die for good. Their stores stay in the directory."""
        others = [other for other in self._cluster.up if other is not host]
        for other in self._random.sample(others, self._random.randint(bool(others), len(others))):
            self._kill(other)

    def _kill(self, host: SimulatedHost) -> None:
        self._world.note(f"{host.name} dies")
        self._cluster.kill(host)
        self._on_death(host)
        if not self._is_watching:
            self._is_watching = True
            self._watch_for_the_end()

    def _on_death(self, host: SimulatedHost) -> None:
        if self._is_one_machine:
            self._cluster.directory.surely_dead.add(host.name)

    def _watch_for_the_end(self) -> None:
        """Nothing is promised if the survivors have left, or are evicted and cannot be sure."""
        living = {host.name for host in (*self._cluster.up, *self._crashed)}
        if not (living if self._is_one_machine else living & self._cluster.view.by_name.keys()):
            self._world.note("no member is alive")
            self.restart(2)
        self._world.after(_WATCH_S, self._watch_for_the_end)

    def _later(self, what: str, undo: Callable[[], object], times: float = 1.0) -> None:
        seconds = times * self._random.choice((1.0, 4.0, 7.0, 9.0)) * self._random.uniform(0.8, 1.2)
        self._world.note(f"{what} for {seconds:.1f} s")
        heals = self._heals
        self._world.after(seconds, lambda: heals == self._heals and undo())

    def _block(self, what: str, routes: set[tuple[str, str]]) -> None:
        self._network.blocked |= routes
        self._later(what, partial(self._network.blocked.difference_update, routes))

    def split(
        self, host: SimulatedHost, chance: float
    ) -> tuple[list[SimulatedHost], set[tuple[str, str]]]:
        """A side with this host, others by chance and perhaps the clients; and its routes out."""
        side = [h for h in self._cluster.up if h is host or self._random.random() < chance]
        rest = [h.address for h in self._cluster.hosts.values() if h not in side]
        clients = self._cluster.clients if self._random.random() < 0.4 else []
        return side, between([*clients, *(h.address for h in side)], rest)

    def partition(self, host: SimulatedHost) -> None:
        side, routes = self.split(host, 0.2)
        self._block(f"{[one.name for one in side]} is cut off", routes)

    def isolate(self, host: SimulatedHost) -> None:
        """As when a rack loses its uplink. To the others, its nodes seem dead."""
        side, routes = self.split(host, 0.6)
        self._network.blocked |= routes
        fault: DiskFault = "writes hang" if self._random.random() < 0.3 else "the directory hangs"
        # Voters keep their mandates the longest if they can ask the directory until the failover.
        if lag_s := self._random.choice((0.0, self._random.uniform(1, 3))):
            self._cluster.directory.cache_s = 60.0
        heals = self._heals

        def hang() -> None:
            for one in side if heals == self._heals else ():
                one.break_disk(fault)

        self._world.after(lag_s, hang)

        def undo() -> None:
            self._network.blocked -= routes
            for one in side:
                one.mend_disk()

        self._later(f"{[one.name for one in side]} is cut off, and {fault}", undo, times=4.0)

    def _strike_mid_protocol(self, _: SimulatedHost) -> None:
        """Chance alone seldom strikes in the middle of a protocol."""
        random = self._random
        message_type = random.choice(
            (Accept, Accepted, DecidedStep, DecidedStep, PositionReply, Replicate, Replicated)
        )
        faults = [self.partition, self.partition, self._crash]
        if self._cluster.settings.is_shared:
            faults += [self.isolate, self.kill_some]
        fault = random.choice(faults)

        def strike(name: str) -> None:
            if (host := self._cluster.hosts.get(name)) and host.is_up:
                self._world.note(f"{name} is about to send {message_type.__name__}")
                fault(host)

        self._network.trigger = (message_type, strike)
        if message_type not in (Replicate, Replicated):
            self.join(_)
            self._world.run(random.uniform(1, 8))

    def strike_mid_pipeline(self) -> None:
        """Something happens to the next node that starts a call whose parent is not recorded."""
        random, heals = self._random, self._heals
        faults = [
            self._crash, self._crash, self.partition, self._pause, self._kill_launcher, self.join,
            self._drain, self._drain, self._break_disk,
        ]  # fmt: skip
        fault = random.choice(faults)

        def strike(name: str) -> None:
            if (host := self._cluster.hosts.get(name)) and host.is_up and heals == self._heals:
                self._world.note(f"{name} has started a call before its parent is recorded")
                fault(host)

        def soon(name: str) -> None:
            self._world.after(random.choice((0.0, 0.002, 0.03, 0.5)), partial(strike, name))

        self._cluster.values.trigger = soon

    def strike_mid_recovery(self, spared: SimulatedHost) -> None:
        """Some die, and then something happens to the node that fails over, or that rescues."""
        random = self._random
        call = random.choice(("fail_over", "open_stores"))
        fault = random.choice((self._kill, self._kill, self._crash, self.isolate, self._pause))

        def strike(name: str) -> None:
            if (host := self._cluster.hosts.get(name)) and host.is_up and len(self._cluster.up) > 1:
                self._world.note(f"{name} has called {call}")
                fault(host)

        def soon(name: str) -> None:
            self._world.after(random.choice((0.0, 0.001, 0.01, 3.0, 11.0)), partial(strike, name))

        self._cluster.directory.trigger = (call, soon)
        others = [host for host in self._cluster.up if host is not spared]
        for host in random.sample(others, max(0, len(others) - random.choice((1, 1, 2)))):
            self._kill(host)
        self._world.run(random.uniform(2, 18))

    def _cut_one_way(self, host: SimulatedHost) -> None:
        others = [h.address for h in self._cluster.up if self._random.random() < 0.8]
        if self._random.random() < 0.5:
            self._block(
                f"{host.name} is unheard by {others}", {(host.address, to) for to in others}
            )
        else:
            self._block(f"{host.name} is deaf to {others}", {(by, host.address) for by in others})

    def _pause(self, host: SimulatedHost) -> None:
        host.shell.pause()
        self._later(f"{host.name} pauses", host.shell.resume, self._random.choice((1.0, 1.0, 3.0)))

    def _pause_all(self, _: SimulatedHost) -> None:
        shells = [host.shell for host in self._cluster.up]
        for shell in shells:
            shell.pause()
        self._later("all pause", lambda: [shell.resume() for shell in shells])  # type: ignore[func-returns-value]

    def _crash(self, host: SimulatedHost) -> None:
        host.crash()
        self._on_death(host)
        self._crashed.append(host)
        self._later(f"{host.name} crashes", partial(self._revive, host))

    def _revive(self, host: SimulatedHost) -> None:
        if host in self._crashed:
            self._crashed.remove(host)
            host.start(self._cluster.view)

    def _slow_disk(self, host: SimulatedHost) -> None:
        host.sync_s = self._random.choice((0.05, 0.5))
        self._world.note(f"{host.name} syncs in {host.sync_s} s")

    def _break_disk(self, host: SimulatedHost) -> None:
        host.break_disk(fault := self._random.choice(get_args(DiskFault)))
        self._later(f"on the disk of {host.name}, {fault}", host.mend_disk)

    def _freeze_launcher(self, host: SimulatedHost) -> None:
        self._world.note(f"a launcher of {host.name} stops answering, if it is idle")
        host.freeze_launcher()

    def _kill_launcher(self, host: SimulatedHost) -> None:
        self._world.note(f"a launcher of {host.name} is killed")
        host.kill_launcher()

    def join(self, _: SimulatedHost) -> None:
        self._world.note(f"{self._cluster.join(self._new_node()).name} joins")

    def _drain(self, host: SimulatedHost) -> None:
        staying = [
            h
            for h in self._cluster.hosts.values()
            if h.node.state.phase is Phase.UP and h is not host
        ]
        needed = 1 if self._cluster.settings.is_shared else 2
        if len(staying) >= needed and host.replica.membership.is_member:
            self._world.note(f"{host.name} drains")
            host.shell.event(host.node.lifecycle.drain)
