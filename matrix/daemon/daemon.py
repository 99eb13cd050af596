"""Runs one node: feeds it events from sockets, launchers and signals, and performs its output."""

import asyncio
import logging
import math
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import msgpack
from msgspec.structs import replace

from matrix.daemon import stores
from matrix.daemon.beating import HeartbeatWriter
from matrix.daemon.clock import ClusterClock
from matrix.daemon.departed import SWEEP_S, DepartedSweeper
from matrix.daemon.epoch import Epoch
from matrix.daemon.event_files import EventWriter
from matrix.daemon.launchers import LauncherPool
from matrix.daemon.requirements import check_host
from matrix.daemon.searches import start_search
from matrix.daemon.shared import SharedEpoch
from matrix.daemon.values.orders import ValueOrders
from matrix.launcher.process import tree
from matrix.model.errors import ClusterError
from matrix.model.events import StopReason
from matrix.model.launcher_messages import Report
from matrix.model.settings import NodeSettings
from matrix.node.node import Node
from matrix.node.output import Exit, Output, Rejoin
from matrix.peers import host_name
from matrix.planning.moldable.replan import Plan
from novht.errors import StoreFull
from zht.effects import Timing
from zht.engine import Engine
from zht.keys import Key
from zht.net.shell import now
from zht.view import View

EXIT_S = 15.0
"""How long a daemon that is to stop waits for its file system, before it exits as if killed."""

log = logging.getLogger("matrix")


class Daemon:
    """`owns_process` is false when several daemons share one, and so cannot adopt orphans.

    `has_signal` says whether a signal to stop has come since it was last called. `exit_in` ends
    the process after some seconds, whatever it is waiting for.
    """

    def __init__(
        self,
        epoch: Epoch,
        name: str,
        settings: NodeSettings,
        *,
        owns_process: bool,
        has_signal: Callable[[], bool] = lambda: False,
        exit_in: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        check_host()
        self._epoch = epoch
        self._name = name
        given = settings.boot_time
        self._clock = ClusterClock.of_wall_clock() if given is None else ClusterClock(given)
        self._settings = replace(settings, pid=os.getpid(), boot_time=self._clock.boot_time)
        self._cluster = epoch.settings()
        self._timing = Timing(self._cluster.lease_s)
        self._owns_process = owns_process
        self._has_signal = has_signal
        # A store that is on the node's own disk has yet to be put back.
        self._exit_in: Callable[[float], None] = (
            (lambda _: None) if self._cluster.stores else exit_in
        )
        self._loop = asyncio.get_running_loop()
        self._missed_stop_at = math.inf
        if self._cluster.stores:
            known_as = settings.reached_as or settings.slurm_node
            stores.take_out(epoch, name, Path(self._cluster.stores), known_as)
        key = Key.load(epoch.cluster_dir / "key")
        self._values = ValueOrders(epoch, self._cluster, name, key, settings.listen)
        self._settings = replace(
            self._settings, values_address=self._values.address, has_private_part=epoch.is_part
        )
        try:
            self.engine = Engine(
                epoch.store(name),
                key,
                host=settings.listen,
                name=name,
                cluster=epoch.number,
                info=msgpack.encode(replace(self._settings, numa_nodes=(), reached_as=None)),
                zone=settings.pilot.name if settings.pilot else "",
                timing=self._timing,
                publish=epoch.publish,
                before_event=self._before_event,
                # If a node's own disk is full, the cluster does better with the other copies.
                waits_for_space=not (self._cluster.stores or epoch.is_part),
                directory=SharedEpoch(epoch) if self._cluster.is_shared else None,
            )
        except BaseException:
            self._values.close()
            raise
        host = host_name(self.engine.member)
        self._events = EventWriter(epoch.cluster_dir, epoch.number, name, host)
        self._heartbeats = HeartbeatWriter(
            epoch, name, self._timing.ping_s, self._clock, owns_process=owns_process
        )
        self.node: Node | None = None
        self._end: Exit | Rejoin = Exit()
        """How the last incarnation ended."""
        self._stop_reasons: set[StopReason] = set()
        self._compact = asyncio.Event()
        try:
            self._heartbeats.begin()
        except BaseException:
            self.close()
            raise

    @property
    def has_lease(self) -> bool:
        return self.node is not None and self.node.has_lease

    def stop(self, reason: StopReason = "request") -> None:
        self._stop_reasons.add(reason)
        if isinstance(self._end, Rejoin):
            self._exit_in(EXIT_S)
        elif self.node is not None:
            self.engine.shell.event(partial(self.node.stop, reason))

    def check_signals(self) -> None:
        if self._has_signal():
            self.stop("signal")

    async def run(self, view: View) -> None:
        """Returns once the node has stopped or left, and is closed. An evicted node joins again.

        To its peers, a node whose run is cancelled has crashed.
        """
        beating = self._heartbeats.keep_beating(lambda: self.node, self.stop)
        chores = [beating, self._compact_on_demand(), self._events.keep_writing()]
        if self._cluster.is_shared:
            chores.append(self._sweep_departed())
        if keeper := self._cluster.keeper:
            chores.append(self._watch_keeper(tree.ProcessIdentity(*keeper)))
        tasks = [asyncio.create_task(chore) for chore in chores]
        for task in tasks:
            task.add_done_callback(self._on_chore_done)
        try:
            self._refuse_unreachable(view)
            if not self._stop_reasons:
                await self._run_incarnation(view, None)
            while isinstance(self._end, Rejoin) and not self._stop_reasons:
                await self.engine.reincarnate()
                if not self._stop_reasons:
                    await self._run_incarnation(self._end.view, self._end)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self.close()

    def close(self) -> None:
        self.engine.close(linger_ms=100)
        self._values.close()
        self._events.close()
        if self._cluster.stores:
            # With no heartbeats meanwhile, `matrix down` would return and the allocation end.
            self._heartbeats.beat_during(partial(stores.put_back, self._epoch.store(self._name)))
        is_cut_off = self.node is not None and self.node.lifecycle.is_cut_off
        self._heartbeats.end(is_cut_off=is_cut_off or "signal" in self._stop_reasons)

    async def _run_incarnation(self, view: View, rejoin: Rejoin | None) -> None:
        shell, replica = self.engine.shell, self.engine.replica(view)
        unix_time = self._clock.boot_time + replica.effects.clock.now
        node = Node(replica, self._cluster, self._settings, unix_time, self._free_port)
        self.node, self._end = node, Exit()
        self._values.serve(node, shell)
        pool = LauncherPool(
            node.launchers.count,
            self._name,
            self._epoch.cluster_dir,
            self._clock.boot_time,
            adopts_orphans=self._owns_process,
            on_report=partial(self._on_report, node),
            on_replaced=lambda number: shell.event(partial(node.on_launcher_replaced, number)),
            on_failure=shell.fail,
        )
        try:
            await self.engine.run(node, partial(node.start, rejoin), partial(self._perform, pool))
        finally:
            await pool.close()

    def _perform(self, pool: LauncherPool, output: Output) -> None:
        # Orders go first, before the messages and writes wake other threads.
        for launcher, orders in output.orders.items():
            pool.send(launcher, orders)
        self.engine.perform(output.table)
        self._values.perform(output.table.view, output.value_orders)
        for launcher in output.silent_launchers:
            pool.kill(launcher)
        if output.is_blocked:
            self._stop_while_blocked(output)
        if output.events:
            self._events.add(output.events)
        if output.search and self.node is not None:
            start_search(output.search, partial(self._on_planned, self.node, output.search.id))
        if output.compact:
            self._compact.set()
        if output.end is not None:
            self._end = output.end
            self.engine.halt()
            if isinstance(output.end, Exit):
                self._exit_in(EXIT_S)

    def _stop_while_blocked(self, output: Output) -> None:
        """On the standby's thread. The loop stops the node in good order, if it is free in time."""
        has_signal = self._has_signal()
        if has_signal or output.has_missed_stop:
            self._loop.call_soon_threadsafe(self.stop, "signal" if has_signal else "request")
            self._missed_stop_at = min(self._missed_stop_at, now())
        if now() > self._missed_stop_at + EXIT_S:
            self._exit_in(0)

    def _on_report(self, node: Node, launcher: int, report: Report) -> None:
        self.check_signals()  # A signal that we have yet to hear of may have ended these tasks.
        self.engine.shell.event(partial(node.on_report, launcher, report))

    def _on_planned(self, node: Node, order: int, plan: Plan | None) -> None:
        if node is self.node:
            self.engine.shell.event(partial(node.on_planned, order, plan))

    def _before_event(self, slept_s: float) -> None:
        # This turn may release the end of a task that was signalled together with us.
        if self.node is not None and self.node.has_delayed_reports:
            self.check_signals()
        # During a long pause, a new cluster may have taken the directory over.
        if slept_s > self._cluster.lease_s / 2:
            with self.engine.blocking:
                self._epoch.check_not_superseded()

    def _refuse_unreachable(self, view: View) -> None:
        """It would be admitted, because it can send, and then evicted, because it cannot hear."""
        me = self.engine.member
        far = [member.host for member in view.members if member.host != me.host]
        if far and me.address.startswith("tcp://127."):
            raise ClusterError(
                f"the nodes on {far[0]} cannot reach this one at {self._settings.listen}. "
                "Give this host's address with --listen."
            )

    async def _compact_on_demand(self) -> None:
        while await self._compact.wait():
            self._compact.clear()
            try:
                await self.engine.compact()
            except StoreFull as error:
                message = "%s has not freed the space of forgotten jobs: %s"
                await asyncio.to_thread(log.warning, message, self._name, error)

    async def _sweep_departed(self) -> None:
        """Any node could do it. The first voter does."""
        sweeper = DepartedSweeper(self._epoch, self._cluster)
        while True:
            await asyncio.sleep(SWEEP_S)
            view = self.node.peers.view if self.node is not None and self.has_lease else None
            if view is not None and view.departed and next(iter(view.voters)) == self._name:
                with suppress(OSError, ClusterError):  # The next sweep tries again.
                    await asyncio.to_thread(sweeper.sweep, self._clock.now)

    async def _watch_keeper(self, keeper: tree.ProcessIdentity) -> None:
        """Each incarnation must be told, so this goes on after the keeper's exit."""
        while True:
            await asyncio.sleep(self._timing.ping_s)
            if self.node is not None and not tree.is_alive(keeper):
                self.engine.shell.event(self.node.on_keeper_exit)

    def _on_chore_done(self, chore: asyncio.Task[None]) -> None:
        if not chore.cancelled() and (error := chore.exception()):
            self.engine.shell.fail(error)

    def _free_port(self) -> int:
        with socket.socket() as probe:
            probe.bind((self._settings.listen, 0))
            port: int = probe.getsockname()[1]
            return port
