"""One seeded run: a random cluster under a random workload, through a series of faults."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import get_args

from matrix.model.resources import CORES, Amount
from matrix.model.settings import ClusterSettings, NodeSettings
from matrix.node.state import Phase
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.host import DiskFault, SimulatedHost
from matrix.simulation.fabric.network import NetworkFaults
from matrix.simulation.fabric.workload import Workload
from matrix.simulation.fabric.world import Costs, Violation, World
from zht.messages import Accept, Accepted, DecidedStep, PositionReply, Replicate, Replicated

DRIFT = 0.03
"""Two clocks may differ in rate by twice this, and the lease's margin is a tenth."""
RECOVERY_S = 120.0
FINISH_S = 400.0
HUNG_S = 30.0
"""A node whose disk hangs is out of the view within this."""
_HANGS: tuple[DiskFault, ...] = ("writes hang", "reads and writes hang")


def node_of(cores: int) -> NodeSettings:
    return NodeSettings(capacity=Amount({CORES: cores}), cpu_ids=tuple(range(cores)))


def run_seed(seed: int, trace: Callable[[str], None] = lambda line: None) -> None:
    """Raises Violation if a promise is broken. One seed in ten has no faults.

    Another has only a stall of the file system, which must cost no more than time.
    """
    world = World(seed, Costs())
    world.trace = trace
    chaos = Chaos(world)
    is_faultless = seed % 5 == 0
    world.run(world.random.uniform(0, 2))
    if seed % 10 == 0:
        world.run(10)
    elif is_faultless:
        chaos.stall_everywhere()
    else:
        for _ in range(world.random.randint(1, 2)):
            chaos.episode()
    chaos.heal()
    chaos.workload.finish(FINISH_S, was_faultless=is_faultless)
    chaos.check_nothing_leaked()


class Chaos:
    def __init__(self, world: World) -> None:
        self._world = world
        random = self._random = world.random
        self._cores = random.randint(1, 3)
        self.workload = Workload(world)
        self._cluster = SimulatedCluster(
            world,
            self.workload.checker,
            self._random_nodes(),
            ClusterSettings(
                neighbours=random.choice(("free", "random")),
                allocation=random.choice((None, "a simulated allocation")),
            ),
            partitions=random.choice((2, 5)),
            copies=random.choice((2, 2, 3)),
            voters=random.choice((3, 7)),
            drift=DRIFT,
            check_invariants=True,
        )
        self._network = self._cluster.network
        self._crashed: list[SimulatedHost] = []
        self.workload.start(self._cluster, self._cores)

    def _random_node(self) -> NodeSettings:
        return node_of(self._cores + (self._random.random() < 0.2))

    def _random_nodes(self) -> list[NodeSettings]:
        return [self._random_node() for _ in range(self._random.choice((2, 3, 3, 3, 4, 5)))]

    def episode(self) -> None:
        random = self._random
        self._network.faults = NetworkFaults(
            loss=random.choice((0.0, 0.02, 0.15)),
            duplication=random.choice((0.0, 0.1)),
            delay=random.choice((0.0, 0.1, 0.3)),
            max_delay_s=random.choice((0.05, 1.0, 8.0)),
        )
        self._world.note(repr(self._network.faults))
        random.choice(
            (*[self._several_faults] * 7, self._lose_a_disk, self._lose_a_disk, self._hang_one_disk)
        )()
        if random.random() < 0.2:
            random.choice((self._end_walltime, self._signal_all, lambda: None))()
            self._world.note("everything is killed and restarted")
            self._crashed.clear()
            self._cluster.restart(self._random_nodes())

    def heal(self) -> None:
        self._world.note("faults end")
        self._network.faults = NetworkFaults()
        self._network.blocked.clear()
        self._network.trigger = None
        for host in self._cluster.hosts.values():
            host.sync_s = self._world.costs.sync_s
            host.mend_disk()
            host.shell.resume()
        for host in list(self._crashed):
            self._revive(host)

    def stall_everywhere(self) -> None:
        """For longer than a lease, and perhaps as a node joins. Hosts differ by a few seconds."""
        world, random, cluster = self._world, self._random, self._cluster
        world.run_until("the cluster is calm", lambda: cluster.is_calm, RECOVERY_S)
        hosts, is_full = cluster.up, random.random() < 0.3
        hangs = _HANGS
        if random.random() < 0.3:
            self._join(hosts[0])
            hangs = ("writes hang",)  # A node that waits for a read misses a view, and its lease.
        seconds, spread_s = random.choice((8.0, 25.0)), random.choice((0.003, 3.0, 8.0))
        world.note(f"every disk {'is full' if is_full else 'stalls'} for {seconds} s")
        # A disk that is full may still take the small writes of some nodes.
        for host in random.sample(hosts, random.randint(1, len(hosts))) if is_full else hosts:
            fault = "it is full" if is_full else random.choice(hangs)
            world.after(random.uniform(0, spread_s), partial(host.break_disk, fault))
            world.after(seconds + random.uniform(0, spread_s), host.mend_disk)
        world.run(seconds + spread_s + 10)
        if evicted := [gone.member.name for gone in cluster.view.departed]:
            raise Violation(f"{evicted} were evicted for a stall that was not theirs alone")

    def check_nothing_leaked(self) -> None:
        def is_idle(host: SimulatedHost) -> bool:
            node = host.node
            return node.slots.free == node.slots.capacity and not any(node.queues.held())

        for host in self._cluster.hosts.values():
            if not host.is_up and host.node.state.phase is Phase.UP:
                raise Violation(f"{host.name} is gone, and was neither drained nor stopped")
        if running := self.workload.checker.running:
            raise Violation(f"processes outlive their jobs: {running}")
        self._world.run_until(
            "every core is free", lambda: all(map(is_idle, self._cluster.up)), RECOVERY_S
        )

    def _end_walltime(self) -> None:
        left_s = self._random.uniform(1, 4)
        self._world.note(f"the walltime ends in {left_s:.1f} s")
        for host in self._cluster.up:
            host.shell.event(partial(host.node.lifecycle.set_walltime, left_s, 60.0))
        self._world.run(left_s + self._random.uniform(0, 1))

    def _signal_all(self) -> None:
        lag_s = self._random.choice((0.002, 0.02, 0.3))
        self._world.note(f"every task gets SIGTERM, and {lag_s} s later every daemon")
        for host in self._cluster.up:
            host.signal(lag_s)
        self._world.run(self._random.uniform(1, 3))

    def _lose_a_disk(self) -> None:
        """Promise 1: once every partition has its copies, any node may die with its disk."""
        cluster, faults = self._cluster, self._network.faults
        self.heal()
        self._world.run_until("the cluster is calm", lambda: cluster.is_calm, RECOVERY_S)
        if len(cluster.up) < 3:
            return
        # Long delays could evict a second node, which is more than the promise covers.
        self._network.faults = NetworkFaults(faults.loss / 2, faults.duplication, faults.delay, 0.5)
        self._world.run(self._random.uniform(1, 3))
        host = self._random.choice(cluster.up)
        self._world.note(f"{host.name} dies with its disk")
        host.crash()
        del cluster.hosts[host.name]
        self._world.run_until("the death is absorbed", lambda: cluster.is_calm, RECOVERY_S)

    def _hang_one_disk(self) -> None:
        cluster = self._cluster
        self.heal()
        self._world.run(11)  # The end of an earlier fault would end this one too.
        self._world.run_until("the cluster is calm", lambda: cluster.is_calm, RECOVERY_S)
        if len(cluster.up) < 3:
            return
        host, fault = self._random.choice(cluster.up), self._random.choice(_HANGS)
        self._world.note(f"on {host.name} alone, {fault}")
        host.break_disk(fault)
        effects = host.replica.effects
        host.shell.event(host.replica.membership.stalls.test_disk)
        self._world.run_until(
            f"{host.name} is evicted",
            lambda: not cluster.view.has(host.name, effects.me.incarnation),
            HUNG_S,
        )
        host.mend_disk()

    def _several_faults(self) -> None:
        """Any number of faults at once, but no disk is lost."""
        faults = (
            self._partition, self._partition, self._cut_one_way, self._pause, self._pause_all,
            self._crash, self._crash, self._slow_disk, self._kill_launcher, self._join, self._drain,
            self._strike_mid_protocol, self._strike_mid_protocol, self._break_disk,
            self._freeze_launcher,
        )  # fmt: skip
        for _ in range(self._random.randint(1, 4)):
            if self._cluster.up:
                self._random.choice(faults)(self._random.choice(self._cluster.up))
            self._world.run(
                self._random.choice((0.002, 0.3, 2.0, 6.5)) * self._random.uniform(0.5, 1.5)
            )

    def _later(self, what: str, undo: Callable[[], object]) -> None:
        seconds = self._random.choice((1.0, 4.0, 7.0, 9.0)) * self._random.uniform(0.8, 1.2)
        self._world.note(f"{what} for {seconds:.1f} s")
        self._world.after(seconds, undo)

    def _block(self, what: str, pairs: set[tuple[str, str]]) -> None:
        self._network.blocked |= pairs
        self._later(what, partial(self._network.blocked.difference_update, pairs))

    def _partition(self, host: SimulatedHost) -> None:
        side = {h.address for h in self._cluster.up if h is host or self._random.random() < 0.2}
        rest = {h.address for h in self._cluster.hosts.values()} - side
        self._block(
            f"{sorted(side)} is cut off",
            {*itertools.product(side, rest), *itertools.product(rest, side)},
        )

    def _strike_mid_protocol(self, _: SimulatedHost) -> None:
        """Chance alone seldom strikes in the middle of a protocol."""
        random = self._random
        message_type = random.choice(
            (Accept, Accepted, DecidedStep, DecidedStep, PositionReply, Replicate, Replicated)
        )
        fault = random.choice((self._partition, self._partition, self._crash))

        def strike(name: str) -> None:
            if (host := self._cluster.hosts.get(name)) and host.is_up:
                self._world.note(f"{name} is about to send {message_type.__name__}")
                fault(host)

        self._network.trigger = (message_type, strike)
        if message_type not in (Replicate, Replicated):
            self._join(_)
            self._world.run(random.uniform(1, 8))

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
        self._later(f"{host.name} pauses", host.shell.resume)

    def _pause_all(self, _: SimulatedHost) -> None:
        shells = [host.shell for host in self._cluster.up]
        for shell in shells:
            shell.pause()
        self._later("all pause", lambda: [shell.resume() for shell in shells])  # type: ignore[func-returns-value]

    def _crash(self, host: SimulatedHost) -> None:
        host.crash()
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

    def _join(self, _: SimulatedHost) -> None:
        self._world.note(f"{self._cluster.join(self._random_node()).name} joins")

    def _drain(self, host: SimulatedHost) -> None:
        staying = [
            h
            for h in self._cluster.hosts.values()
            if h.node.state.phase is Phase.UP and h is not host
        ]
        if len(staying) >= 2 and host.replica.membership.is_member:
            self._world.note(f"{host.name} drains")
            host.shell.event(host.node.lifecycle.drain)
