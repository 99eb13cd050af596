"""A simulated machine: a disk that outlives its daemon, and a daemon that can crash."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from random import Random
from typing import Literal

from msgspec import msgpack

from matrix.model.launcher_messages import Report
from matrix.model.settings import ClusterSettings, NodeSettings
from matrix.node.local.exits import FRACTION, LONGEST_S
from matrix.node.node import Node
from matrix.node.output import Output, Rejoin
from matrix.planning.moldable.replan import PlanOrder, replan
from matrix.simulation.fabric.directory import Mount, SimulatedDirectory
from matrix.simulation.fabric.disk import Disk
from matrix.simulation.fabric.launcher import Observer, SimulatedLauncher
from matrix.simulation.fabric.network import Network
from matrix.simulation.fabric.shell import HostClock, SimulatedShell
from matrix.simulation.fabric.values.service import SimulatedValueService, ValueServices
from matrix.simulation.fabric.world import World
from zht.directory import Errand, Overruled
from zht.disk import VIEW, Write
from zht.effects import Timing
from zht.messages import Accept
from zht.replica import Ready, Replica
from zht.view import Member, View

DiskFault = Literal["writes hang", "reads and writes hang", "it is full", "the directory hangs"]
"""The last is for a store on the node's own disk. With the others, it is in the directory."""
SEARCH_STEPS = 30


@lru_cache(maxsize=4)
def _shared(write: Write) -> Write:
    """The first that was equal. Thousands of hosts' own copies of a view would fill the memory."""
    return write


@dataclass(frozen=True)
class EpochSetup:
    """What the hosts of one epoch share."""

    world: World
    network: Network
    observer: Observer
    cluster: ClusterSettings
    drift: float
    ports: Iterator[int]
    directory: SimulatedDirectory
    values: ValueServices
    on_installed: Callable[[bytes], View]
    after_turn: Callable[["SimulatedHost"], None]


class SimulatedHost:
    replica: Replica
    node: Node
    shell: SimulatedShell[Output]

    def __init__(self, setup: EpochSetup, name: str, settings: NodeSettings) -> None:
        self._setup = setup
        self._world = setup.world
        self.name = name
        self.address = f"{name}.{setup.cluster.epoch}"
        self.settings = settings
        self.disk = setup.directory.stores[name] = Disk()
        self._mount = Mount(setup.directory, name)
        self._beat_at = -math.inf
        self.sync_s = setup.world.costs.sync_s
        self.is_up = False
        self._clock = HostClock(setup.world, setup.drift)
        self._incarnation = 0
        self._launchers: list[SimulatedLauncher] = []
        self._unsynced: list[Write] = []
        self._unpublished: list[View] = []
        self._disk_fault: DiskFault | None = None
        self._stalled: list[Callable[[], None]] = []

    def next_member(self) -> Member:
        info = msgpack.encode(self.settings)
        zone = self.settings.pilot.name if self.settings.pilot else ""
        return Member(self.name, self._incarnation + 1, self.address, self.name, info, zone=zone)

    @property
    def lease_until(self) -> float:
        return self._clock.to_world(self.replica.membership.leases.until)

    @property
    def has_lease(self) -> bool:
        return self.is_up and self.lease_until > self._world.now

    def refuses_file(self) -> bool:
        return self._disk_fault == "it is full" or self._mount.happens_to_fail()

    def start(self, view: View, rejoin: Rejoin | None = None) -> None:
        setup, member = self._setup, self.next_member()
        self._incarnation += 1
        self.is_up, self._paid_view = True, view.number
        random = Random(self._world.random.getrandbits(32))
        timing, now = Timing(setup.cluster.lease_s), self._clock.now()
        born_at = now if setup.cluster.is_shared else None
        replica = self.replica = Replica(member, self.disk, view, now, random, timing, born_at)
        setup.directory.surely_dead.discard(self.name)
        self.node = Node(
            replica, setup.cluster, self.settings, self._world.now, setup.ports.__next__
        )
        self.shell = SimulatedShell(
            self._world, setup.network, self._clock, self.node, self._perform
        )
        self._values = SimulatedValueService(setup.values, self)
        self._launchers = [self._new_launcher(n) for n in range(self.node.launchers.count)]
        self.shell.event(partial(self.node.start, rejoin))

    def crash(self) -> None:
        """The write under way may or may not have reached the disk; none after it has."""
        if self.is_up:
            self.is_up = self.shell.is_alive = False
            for launcher in self._launchers:
                launcher.die()
            self._setup.values.disks.on_crash(self.name)
            if self._world.random.random() < 0.5:
                with suppress(Overruled):
                    self._store()
            self._unsynced, self._unpublished = [], []

    def signal(self, lag_s: float) -> None:
        """As a batch system ends a job: tasks get SIGTERM, and `lag_s` later the daemon does."""
        is_in_allocation = self.node.peers.pilot.allocation is not None
        # A task that saves its state and exits with 0 is covered only if it has run long enough.
        is_covered = is_in_allocation and lag_s * 1.1 < LONGEST_S
        for launcher in self._launchers:
            launcher.signal_all(exit_0_after_s=lag_s * 1.1 / FRACTION if is_covered else math.inf)
        self._world.after(lag_s, partial(self.shell.event, partial(self.node.stop, "signal")))

    def break_disk(self, fault: DiskFault) -> None:
        self._disk_fault, self._mount.is_full = fault, fault == "it is full"
        if fault == "reads and writes hang":
            self.shell.block()

    def mend_disk(self) -> None:
        stalled, self._stalled = self._stalled, []
        self._disk_fault, self._mount.is_full = None, False
        self.shell.unblock()
        for call in stalled:
            call()

    def freeze_launcher(self) -> None:
        self._world.random.choice(self._launchers).freeze()

    def kill_launcher(self, number: int | None = None) -> None:
        if number is None:
            number = self._world.random.randrange(len(self._launchers))
        self._launchers[number].die()
        node, launchers = self.node, self._launchers

        def replace() -> None:
            launchers[number] = self._new_launcher(number)
            node.on_launcher_replaced(number)

        self.shell.event(replace)

    def _new_launcher(self, number: int) -> SimulatedLauncher:
        shell, node = self.shell, self.node

        def on_report(report: Report) -> None:
            costs = self._world.costs
            shell.spend(costs.frame_cpu_s + len(report.ended) * costs.task_cpu_s)
            shell.event(partial(node.on_report, number, report))

        def close_s() -> float:
            is_usual = self.sync_s == self._world.costs.sync_s and not self._disk_fault
            return 0.0 if is_usual else 4 * self.sync_s

        return SimulatedLauncher(
            self._world, self.name, self._setup.observer, self._clock.to_world, on_report, close_s
        )

    def _perform(self, output: Output) -> None:
        self._pay_for_views(output.table)
        self.shell.send(output.table.messages)
        if not self.is_up:  # It crashed as it was sending.
            return
        if output.end is not None:
            self._world.note(f"{self.name} exits from view {output.table.view.number}")
            self.crash()
            if isinstance(output.end, Rejoin):
                self.start(output.end.view, output.end)
            elif not self.node.state.is_stopping:
                self._setup.values.disks.on_disk_gone(self.name)
            return
        if not self.shell.is_blocked:  # Otherwise it may be in the middle of a turn.
            self._setup.after_turn(self)
        self._beat()
        for errand in output.table.errands:
            self.after_a_call(partial(self._run_errand, self.shell, errand))
        for number, orders in output.orders.items():
            self._launchers[number].obey(orders)
        self._values.obey(output.table.view, output.value_orders)
        if output.search:
            self._search(self.shell, self.node, output.search)
        for number in output.silent_launchers:
            self._world.note(f"{self.name} kills its silent launcher")
            self.kill_launcher(number)
        if (writes := output.table.writes) is not None:
            self._unsynced = writes = [_shared(one) if one[0] == VIEW else one for one in writes]
            stored = (write[-1] or b"" for write in writes if write[0] == VIEW)
            self._unpublished = list(map(self._setup.on_installed, stored))
            delay_s = self._world.about(self.sync_s) if writes else 0.0
            self._world.after(delay_s, partial(self._on_synced, self.shell, writes))

    def _pay_for_views(self, ready: Ready) -> None:
        costs, members = self._world.costs, len(ready.view.members)
        if ready.view.number != self._paid_view:
            self._paid_view = ready.view.number
            self.shell.spend(members * costs.member_cpu_s)
        if any(type(message) is Accept for _, message in ready.messages):
            self.shell.spend(members * costs.placement_cpu_s)

    def _search(self, shell: SimulatedShell[Output], node: Node, order: PlanOrder) -> None:
        """It takes a fixed number of steps. With a faulty disk, Python cannot be loaded."""
        *_, plan = islice(replan(order), SEARCH_STEPS)
        answer = partial(node.on_planned, order.id, None if self._disk_fault else plan)
        self._world.after(self._world.about(order.answer_s), partial(shell.event, answer))

    def _on_synced(self, shell: SimulatedShell[Output], writes: list[Write]) -> None:
        if not shell.is_alive:
            return
        is_own_disk = self._disk_fault == "the directory hangs" and not self._unpublished
        if writes and self._disk_fault and not is_own_disk:
            self._stalled.append(partial(self._on_synced, shell, writes))
            if self._disk_fault == "it is full":
                shell.event(partial(self.replica.effects.on_full, "no space"))
            return
        try:
            self._store()
        except Overruled as overruled:
            self._world.note(f"{self.name} finds its view overruled")
            shell.event(partial(self.replica.on_overruled, overruled.latest))
        else:
            shell.event(self.replica.effects.on_synced)

    def _store(self) -> None:
        views, writes = self._unpublished, self._unsynced
        self._unsynced, self._unpublished = [], []
        for view in views:
            self._setup.directory.publish(view)
        self.disk.apply(writes)

    def _beat(self) -> None:
        now, ping_s = self._world.now, self.replica.effects.timing.ping_s
        if now - self._beat_at > 0.9 * ping_s and not self._disk_fault and self.has_lease:
            self._beat_at = now
            self._setup.directory.beats[self.name] += 1

    def after_a_call(self, then: Callable[[], None]) -> None:
        """The way to the file server, or back."""

        def arrive() -> None:
            if self._disk_fault in (None, "it is full"):
                then()
            else:
                self._stalled.append(arrive)

        self._world.after(self._world.about(self.sync_s), arrive)

    def _run_errand(self, shell: SimulatedShell[Output], errand: Errand) -> None:
        """A call that was under way may take effect after its caller's death."""
        try:
            answer = partial(errand.then, errand.call(self._mount))
        except OSError as error:
            answer = partial(errand.on_error, error)
        self.after_a_call(partial(shell.event, answer))
