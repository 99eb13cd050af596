"""Runs one node: connects its state machine to zht's shell, its launchers and its files."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from matrix.daemon import stores
from matrix.daemon.epoch import Epoch
from matrix.daemon.heartbeat import Heartbeat
from matrix.daemon.launchers import LauncherPool
from matrix.daemon.requirements import check_host
from matrix.model.errors import ClusterError
from matrix.model.resources import CORES
from matrix.model.settings import NodeSettings
from matrix.node.local.launchers import launcher_count
from matrix.node.node import Node
from matrix.node.output import Output
from zht.effects import Timing
from zht.engine import Engine
from zht.keys import Key
from zht.view import View

ABANDONED_LEASES = 12
"""Without a majority for this many leases' time, a node of a temporary cluster gives up."""
_DRIFT_S = 5.0
"""A walltime is timed by the boot clock, which the time of day may have drifted from."""

log = logging.getLogger("matrix")
News = TypeVar("News")


class Daemon:
    """`owns_process` is false when several daemons share one, and so cannot adopt orphans."""

    def __init__(
        self, epoch: Epoch, name: str, settings: NodeSettings, *, owns_process: bool
    ) -> None:
        check_host()
        self._epoch = epoch
        self._name = name
        self._settings = replace(settings, pid=os.getpid())
        self._cluster = epoch.settings()
        self._timing = Timing(self._cluster.lease_s)
        self._owns_process = owns_process
        stores.declare_format(epoch.cluster_dir)
        if self._cluster.stores:
            stores.take_out(epoch.store(name), Path(self._cluster.stores))
        self.engine = Engine(
            epoch.store(name),
            Key.load(epoch.cluster_dir / "key"),
            host=settings.listen,
            name=name,
            cluster=epoch.number,
            info=msgpack.encode(replace(self._settings, numa_nodes=())),
            timing=self._timing,
            publish=epoch.publish,
            before_event=self._on_wake,
        )
        self._heartbeat = Heartbeat.of_this_process(owns_process=owns_process)
        self._beater = ThreadPoolExecutor(1, "matrix-beater")
        self.heed_signals: Callable[[], None] = lambda: None
        """Called before a launcher's news is heard, as a signal may be the cause of it."""
        self.node: Node | None = None
        self._must_stop = self._is_cut_off = False
        self._compact = asyncio.Event()
        try:
            epoch.save_heartbeat(name, self._heartbeat)
            self._check_epoch()
        except BaseException:
            self.close()
            raise

    @property
    def has_lease(self) -> bool:
        return self.node is not None and self.node.has_lease

    def cut_off(self) -> None:
        self._is_cut_off = True
        self.stop()

    def stop(self) -> None:
        self._must_stop = True
        if self.node is not None:
            self.engine.shell.event(self.node.lifecycle.stop)

    async def run(self, view: View) -> None:
        """Returns once the node has stopped or left, and is closed. An evicted node joins again.

        To its peers, a node whose run is cancelled has crashed.
        """
        chores = [
            asyncio.create_task(chore)
            for chore in (self._keep_beating(), self._compact_on_demand())
        ]
        for chore in chores:
            chore.add_done_callback(self._on_chore_done)
        try:
            self._refuse_unreachable(view)
            while not self._must_stop and (next_view := await self._live(view)):
                log.warning(
                    "%s was evicted, and its tasks rerun elsewhere; joining again", self._name
                )
                self.engine.reincarnate()
                view = next_view
        finally:
            for chore in chores:
                chore.cancel()
            await asyncio.wait(chores)
            self.close()

    def close(self) -> None:
        self.engine.close(linger_ms=100)
        # A heartbeat that is still on its way must not overwrite the last one.
        self._beater.shutdown()
        if self._cluster.stores:
            self._put_store_back()
        walltime = self._cluster.walltime
        is_cut_off = self._is_cut_off or bool(
            walltime and time.time() > walltime.stops_at - _DRIFT_S
        )
        with contextlib.suppress(OSError):
            last = replace(self._heartbeat, has_stopped=True, is_cut_off=is_cut_off)
            self._epoch.save_heartbeat(self._name, last)

    def _put_store_back(self) -> None:
        """If we fell silent meanwhile, `matrix down` would return, and the allocation end."""
        with ThreadPoolExecutor(1) as meanwhile:
            copy = meanwhile.submit(stores.put_back, self._epoch.store(self._name))
            while not wait([copy], self._timing.ping_s).done:
                self._save_heartbeat()
        copy.result()

    def _refuse_unreachable(self, view: View) -> None:
        """It would be admitted, because it can send, and then evicted, because it cannot hear."""
        me = self.engine.member
        far = [member.host for member in view.members if member.host != me.host]
        if far and me.address.startswith("tcp://127."):
            raise ClusterError(
                f"the nodes on {far[0]} cannot reach this one at {self._settings.listen}. "
                "Give this host's address with --listen."
            )

    async def _live(self, view: View) -> View | None:
        """One incarnation. Returns the view that evicted it, if it is to join again."""
        shell = self.engine.shell
        replica = self.engine.replica(view)
        was_draining = self.node is not None and self.node.lifecycle.is_draining
        node = self.node = Node(replica, self._cluster, self._settings, self._free_port)
        if was_draining:
            node.lifecycle.drain()
        if walltime := self._cluster.walltime:
            node.lifecycle.set_walltime(walltime.stops_at - time.time(), walltime.usable_s)
        pool = LauncherPool(
            launcher_count(self._settings.capacity[CORES]),
            self._name,
            self._epoch.cluster_dir,
            adopts_orphans=self._owns_process,
            in_allocation=self._cluster.allocation is not None,
            on_report=partial(self._hear, node.on_report),
            on_replaced=partial(self._hear, node.launchers.on_replaced),
            on_failure=shell.fail,
        )
        try:
            await self.engine.run(node, node.start, partial(self._perform, pool))
        finally:
            await pool.close()
        is_evicted = replica.departure is not None and replica.departure.lost
        return replica.view if is_evicted and node.lifecycle.must_return(replica.view) else None

    def _hear(self, listener: Callable[[News], None], news: News) -> None:
        self.heed_signals()
        self.engine.shell.event(partial(listener, news))

    def _perform(self, pool: LauncherPool, output: Output) -> None:
        for launcher, orders in output.orders:
            pool.send(launcher, orders)
        self.engine.perform(output.table)
        if output.compact:
            self._compact.set()
        if output.has_stopped:
            self.engine.halt()

    def _on_wake(self, slept_s: float) -> None:
        """During a long pause, a new cluster may have taken the directory over."""
        if slept_s > self._cluster.lease_s / 2:
            self._check_epoch()

    def _check_epoch(self) -> None:
        if self._epoch.is_superseded():
            raise ClusterError(f"{self._epoch.cluster_dir} was deleted, or has a newer cluster")

    async def _keep_beating(self) -> None:
        """On a thread, because leases must not wait for the file system."""
        loop = asyncio.get_running_loop()
        silent_pings = 0
        while True:
            await asyncio.sleep(self._timing.ping_s)
            is_told_to_stop = await loop.run_in_executor(self._beater, self._heartbeat_once)
            was_silent = silent_pings > 1
            silent_pings = 0 if self.has_lease else silent_pings + 1
            if silent_pings == 2:
                log.warning(
                    "%s cannot reach a majority of the cluster, so it runs no tasks. If the other "
                    "nodes are gone for good, run `matrix down` and then `matrix up`.",
                    self._name,
                )
            elif was_silent and not silent_pings:
                log.warning("%s has reached a majority again", self._name)
            silent_s = silent_pings * self._timing.ping_s
            is_abandoned = silent_s > ABANDONED_LEASES * self._cluster.lease_s
            if is_told_to_stop or (is_abandoned and self._cluster.is_temporary):
                self.stop()

    def _save_heartbeat(self) -> None:
        self._heartbeat = replace(self._heartbeat, count=self._heartbeat.count + 1)
        with contextlib.suppress(OSError):
            self._epoch.save_heartbeat(self._name, self._heartbeat)

    def _heartbeat_once(self) -> bool:
        # Heartbeat, then look: a starter claims, then looks at the heartbeats, so one of us sees
        # the other.
        self._save_heartbeat()
        self._check_epoch()
        return self._epoch.is_ordered_to_stop()

    async def _compact_on_demand(self) -> None:
        while await self._compact.wait():
            self._compact.clear()
            await self.engine.compact()

    def _on_chore_done(self, chore: asyncio.Task[None]) -> None:
        if not chore.cancelled() and (error := chore.exception()):
            self.engine.shell.fail(error)

    def _free_port(self) -> int:
        with socket.socket() as probe:
            probe.bind((self._settings.listen, 0))
            port: int = probe.getsockname()[1]
            return port
