"""One seeded run: a random cluster under a random workload, through a series of faults."""

from collections.abc import Callable
from functools import partial
from random import Random

from matrix.model.resources import CORES, Amount
from matrix.model.settings import ClusterSettings, NodeSettings
from matrix.node.state import Phase
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.faults import Faults, between
from matrix.simulation.fabric.gpus import RandomGpus
from matrix.simulation.fabric.host import DiskFault, SimulatedHost
from matrix.simulation.fabric.memory import RandomMemory
from matrix.simulation.fabric.network import NetworkFaults
from matrix.simulation.fabric.workload import OtherUsers, Workload
from matrix.simulation.fabric.world import Costs, Violation, World
from zht.view import MEMBERS_PER_RELAY

DRIFT = 0.03
"""Two clocks may differ in rate by twice this, and the lease's margin is a tenth."""
RECOVERY_S = 120.0
FINISH_S = 400.0
HUNG_S = 30.0
"""A node whose disk hangs is out of the view within this."""
FAILOVER_S = 20.0
"""The survivors of any deaths have the whole table within this."""
BREAK_S = 25.0
REPAIR_S = 10.0
_SIZES = (2, 3, 3, 3, 4, 5)
_SIZES_WITH_RELAYS = (5, 6, 7)
_CACHES_S = (0.0, 0.0, 3.0, 60.0)
_FILE_SYNCS_S = (0.01, 0.01, 0.3, 2.0)
_HANGS: tuple[DiskFault, ...] = ("writes hang", "reads and writes hang")


def node_of(cores: int) -> NodeSettings:
    return NodeSettings(capacity=Amount({CORES: cores}), cpu_ids=tuple(range(cores)))


def has_relays(seed: int) -> bool:
    return seed % 7 == 4


def run_seed(
    seed: int, trace: Callable[[str], None] = lambda line: None, *, may_have_calls: bool = True
) -> None:
    """Raises Violation if a promise is broken. One seed in ten has no faults.

    Another has only a stall of the file system, which must cost no more than time. In one seed
    of four, users also hold and update their jobs. In one of three, executors pass large values.
    In one of six, tasks submit tasks and wait for them. In one of twelve, a script is run again and
    again on a durable job. In one of four, nodes have GPUs, and tasks take them whole or in shares.
    In one of six, nodes have memory, and some jobs `--mem auto`. In one of twelve, jobs `--fill`.
    In one of seven, pings go through relays.
    """
    world = World(seed, Costs())
    world.trace = trace
    has_graphs, nests = may_have_calls and seed % 3 == 0, may_have_calls and seed % 6 == 4
    reruns = Random(f"reruns {seed}") if may_have_calls and seed % 12 == 2 else None
    gpus = RandomGpus(
        Random(f"gpus {seed}") if may_have_calls and seed % 12 in (1, 7, 10) else None
    )
    memory = RandomMemory(Random(f"memory {seed}") if may_have_calls and seed % 6 == 5 else None)
    fills = Random(f"fills {seed}") if may_have_calls and seed % 12 == 8 else None
    users = OtherUsers(seed % 4 == 3, has_graphs, nests, reruns, fills)
    chaos = Chaos(world, gpus, memory, users, has_relays=has_relays(seed))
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
    def __init__(
        self,
        world: World,
        gpus: RandomGpus,
        memory: RandomMemory,
        users: OtherUsers,
        *,
        has_relays: bool,
    ) -> None:
        self._gpus = gpus
        self._memory = memory
        self._has_graphs = users.has_graphs
        self._world = world
        random = self._random = world.random
        self._sizes = _SIZES_WITH_RELAYS if has_relays else _SIZES
        self._cores = random.randint(1, 3)
        self.workload = Workload(world, gpus, memory, users)
        self._cluster = SimulatedCluster(
            world,
            self.workload.checker,
            [self._random_node() for _ in range(random.choice(self._sizes))],
            ClusterSettings(
                neighbours=random.choice(("free", "random")),
                allocation=random.choice((None, "a simulated allocation")),
                is_shared=random.random() < (0.6 if users.has_graphs else 0.85),
            ),
            partitions=random.choice((2, 5)),
            copies=random.choice((2, 2, 3)),
            voters=3 if has_relays else random.choice((3, 7)),
            members_per_relay=random.choice((3, 4)) if has_relays else MEMBERS_PER_RELAY,
            drift=DRIFT,
            check_invariants=True,
        )
        self._network = self._cluster.network
        self._faults = Faults(self._cluster, self._random_node)
        self.workload.start(self._cluster, self._cores)

    def _random_node(self) -> NodeSettings:
        node = node_of(self._cores + (self._random.random() < 0.2))
        return self._memory.for_node(self._gpus.for_node(node))

    def episode(self) -> None:
        random, directory = self._random, self._cluster.directory
        self._network.faults = NetworkFaults(
            loss=random.choice((0.0, 0.02, 0.15)),
            duplication=random.choice((0.0, 0.1)),
            delay=random.choice((0.0, 0.1, 0.3)),
            max_delay_s=random.choice((0.05, 1.0, 8.0)),
        )
        directory.cache_s = random.choice(_CACHES_S)
        directory.failure_rate = random.choice((0.0, 0.0, 0.2))
        self._world.note(f"{self._network.faults!r}; caches of {directory.cache_s} s")
        episodes = [self._several_faults] * 12 + [self._lose_a_disk] * 2
        episodes += [self._hang_one_disk, self._break_for_good]
        if self._cluster.settings.is_shared:
            episodes += [self._kill_at_once, self._part_for_good, self._contend, self._contend]
        if self._has_graphs:
            self._cluster.values.sync_s = random.choice(_FILE_SYNCS_S)
            episodes += [self._strike_mid_pipeline] * 10 + [self._lose_two_disks] * 4
        if self._cluster.view.relays.names:
            episodes += [self._lose_a_relay] * 6
        random.choice(episodes)()
        if random.random() < 0.2:
            random.choice((self._end_walltime, self._signal_all, lambda: None))()
            self._faults.restart(random.choice(self._sizes))

    def heal(self) -> None:
        self._faults.heal()

    def stall_everywhere(self) -> None:
        """For longer than a lease, and perhaps as a node joins. Hosts differ by a few seconds."""
        world, random, cluster = self._world, self._random, self._cluster
        world.run_until("the cluster is calm", lambda: cluster.is_calm, RECOVERY_S)
        hosts, is_full = cluster.up, random.random() < 0.3
        hangs = _HANGS
        if random.random() < 0.3:
            self._faults.join(hosts[0])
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
        """Promise 1: once all records and values have their copies, any node may lose its disk."""
        cluster, faults = self._cluster, self._network.faults
        self._await_calm()
        if len(cluster.up) < 3:
            return
        self._await_copies()
        # Long delays could evict a second node, which is more than the promise covers.
        self._network.faults = NetworkFaults(faults.loss / 2, faults.duplication, faults.delay, 0.5)
        self._world.run(self._random.uniform(1, 3))
        host = self._random.choice(cluster.up)
        self._world.note(f"{host.name} dies with its disk")
        cluster.kill(host, loses_disk=True)
        self._world.run_until("the death is absorbed", lambda: cluster.is_calm, RECOVERY_S)

    def _lose_two_disks(self) -> None:
        self._lose_a_disk()
        self._lose_a_disk()

    def _lose_a_relay(self) -> None:
        """It dies, or only the voters lose it. That must cost no other node its lease."""
        world, cluster = self._world, self._cluster
        self._await_calm()
        view = cluster.view
        if not view.relays.names:
            return
        relay = cluster.hosts[self._random.choice(view.relays.names)]
        others = [host for host in cluster.up if host is not relay]
        if self._random.random() < 0.5:
            world.note(f"the relay {relay.name} dies")
            cluster.kill(relay)
        else:
            world.note(f"the relay {relay.name} is cut off from the voters")
            voters = [voter.address for voter in view.voters.values()]
            self._network.blocked |= between([relay.address], voters)

        def is_evicted() -> bool:
            if lapsed := [host.name for host in others if not host.has_lease]:
                raise Violation(f"{lapsed} lost their leases with a relay")
            return relay.name not in cluster.view.by_name

        world.run_until("the relay is evicted", is_evicted, FAILOVER_S)
        self.heal()

    def _hang_one_disk(self) -> None:
        cluster = self._cluster
        self._await_calm()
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
        for _ in range(self._random.randint(1, 4)):
            self._faults.any()
            self._world.run(
                self._random.choice((0.002, 0.3, 2.0, 6.5)) * self._random.uniform(0.5, 1.5)
            )

    def _strike_mid_pipeline(self) -> None:
        for _ in range(self._random.randint(1, 3)):
            self._faults.strike_mid_pipeline()
            self._world.run(self._random.uniform(1, 7))

    def _kill_at_once(self) -> None:
        """Promise 1: the survivors keep their leases, and so their tasks."""
        world, cluster = self._world, self._cluster
        self._await_calm()
        self._faults.kill_some(self._random.choice(cluster.up))
        survivors = cluster.up

        def has_recovered() -> bool:
            if lapsed := [host.name for host in survivors if not host.has_lease]:
                raise Violation(f"{lapsed} survived, and lost their leases")
            return cluster.is_calm

        world.run_until("the survivors have every partition", has_recovered, FAILOVER_S)

    def _contend(self) -> None:
        """Chance alone seldom makes two sides contend, or strikes during a recovery."""
        faults, random = self._faults, self._random
        fault = random.choice((faults.isolate, faults.isolate, faults.strike_mid_recovery))
        if fault != faults.isolate and (hosts := self._cluster.up):
            for _ in range(random.choice((4, 5)) - len(hosts)):
                faults.join(hosts[0])
            self._world.run(random.uniform(0, 3))
        if hosts := self._cluster.up:
            fault(random.choice(hosts))
            self._world.run(random.uniform(3, 18))
            faults.any()

    def _part_for_good(self) -> None:
        """Both sides see the directory, and one of them must end up with the whole table."""
        cluster = self._cluster
        self._await_calm()
        side, routes = self._faults.split(self._random.choice(cluster.up), 0.4)
        names = {host.name for host in side}
        self._world.note(f"{sorted(names)} is cut off for good")
        self._network.blocked |= routes
        cluster.directory.cache_s = self._random.choice(_CACHES_S)

        def has_a_winner() -> bool:
            view = cluster.view
            return not view.stranded and len({name in names for name in view.by_name}) == 1

        self._world.run_until("one side has won", has_a_winner, RECOVERY_S)
        self._world.run(self._random.choice((0.0, 5.0)))

    def _break_for_good(self) -> None:
        """Two nodes that cannot reach each other must not stall the work, nor flap."""
        world, cluster = self._world, self._cluster
        self._await_calm()
        if len(cluster.up) < 3:
            return
        # They have a partition in common, so they need each other as soon as it is used.
        partition = self._random.randrange(cluster.view.partitions)
        ends = cluster.view.copies[partition][:2]
        routes = sorted(between(*([cluster.hosts[end].address] for end in ends)))
        self._network.blocked |= set(self._random.sample(routes, self._random.randint(1, 2)))
        world.note(f"for good, {self._network.blocked} is blocked")
        self.workload.read_from(partition)

        def are_both_members() -> bool:
            return cluster.view.by_name.keys() >= set(ends)

        world.run_until("one is evicted", lambda: not are_both_members(), BREAK_S)
        world.run(3)
        if are_both_members():
            raise Violation(f"{ends} are both members again, and cannot reach each other")

    def _await_copies(self) -> None:
        """A value whose copy was refused stays at risk, until its executor deletes it."""
        world, at_risk = self._world, self._cluster.values.disks.at_risk
        world.run_until(
            "every value has two copies", lambda: all(f.was_refused for f in at_risk()), REPAIR_S
        )
        world.run_until("no value is at risk", lambda: not at_risk(), RECOVERY_S)

    def _await_calm(self) -> None:
        self.heal()
        # Leases and echoes are then as fresh as ever, and no late frame speaks for a dead node.
        self._world.run(max(3, self._network.delayed_until - self._world.now))
        self._world.run_until("the cluster is calm", lambda: self._cluster.is_calm, RECOVERY_S)
