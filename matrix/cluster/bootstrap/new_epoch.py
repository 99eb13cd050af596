"""Begins an epoch: creates its directory, and seeds new stores with what the last epoch left."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from matrix.cluster.directory import Directory
from matrix.cluster.liveness import Heartbeats, living
from matrix.cluster.recovery.carryover import Carryover
from matrix.cluster.recovery.snapshot import Snapshot
from matrix.daemon.epoch import FORMAT, STARTER, Epoch
from matrix.daemon.heartbeat import Heartbeat
from matrix.model.errors import ClusterError
from matrix.model.requests import SERVICE
from matrix.model.resources import Demand
from matrix.model.settings import ClusterSettings
from novht import Store, StoreError
from zht.effects import Timing
from zht.membership.placement import PARTITIONS, first_view
from zht.replication.snapshot import seed
from zht.view import Member, View


class Contended(Exception):
    """Another process is starting the cluster, or the last one is alive after all."""


class NewEpoch:
    """Call `inherit`, start a daemon on each store, and send them all the view from `complete`."""

    def __init__(
        self, directory: Directory, epoch: Epoch, names: list[str], *, accept_loss: bool
    ) -> None:
        self._directory = directory
        self.epoch = epoch
        self.names = names
        self._accept_loss = accept_loss
        self.unfinished: list[int] = []
        self._partitions = PARTITIONS
        self._has_inherited = False

    def inherit(self, hosts: Mapping[str, str], process: Demand = Demand()) -> None:  # noqa: B008 - it is immutable
        """Seed the stores and save the settings. `hosts` has each node's own name for its host."""
        settings = replace(self.epoch.settings(), process=process)
        if (last := self._directory.bootstrapped()) is not None:
            with Snapshot(last) as snapshot:
                carryover = Carryover(snapshot)
                if not self._accept_loss:
                    carryover.refuse_loss()
                self._partitions = snapshot.partitions
                self._seed(carryover, hosts)
            self.unfinished = carryover.unfinished
            if settings.is_temporary:
                settings = replace(settings, paused_below=carryover.last_job + 1)
        # Not earlier, so that after a refused start the previous release can read the directory.
        self._directory.upgrade()
        self.epoch.save_settings(settings)
        self._has_inherited = True

    def _seed(self, carryover: Carryover, hosts: Mapping[str, str]) -> None:
        # Placement depends on names and hosts alone, so this view places as the real one will.
        members = [Member(name, 1, "", hosts[name]) for name in self.names]
        view = first_view(members, partitions=self._partitions)
        with ExitStack() as opened:
            fill = {
                name: opened.enter_context(Store.filling(self.epoch.store(name)))
                for name in self.names
            }
            for partition in range(view.partitions):
                items = sorted(carryover.items(partition).items())
                seed(view, partition, SERVICE, items, lambda name, stored: fill[name](stored))

    def complete(self, members: Sequence[Member]) -> View:
        """Publish the first view, which makes the new stores the table, and delete the old."""
        assert self._has_inherited
        view = first_view(members, partitions=self._partitions)
        # Another starter that took us for dead has deleted our stores, or is reading the old ones.
        self.check_not_superseded()
        self.epoch.publish(view)
        self.check_not_superseded()
        self._directory.sweep(self.epoch)
        return view

    def check_not_superseded(self) -> None:
        if self.epoch.is_superseded():
            raise Contended


@contextmanager
def begin_epoch(
    directory: Directory,
    after: Epoch | None,
    silent: Heartbeats,
    nodes: int,
    settings: ClusterSettings,
    *,
    accept_loss: bool = False,
) -> Iterator[NewEpoch]:
    """`after` is the newest epoch, and `silent` its heartbeats, which stood still."""
    if after:
        refuse_part(after)
    directory.create()
    if (after and living(after) != silent) or (epoch := directory.create_epoch(after)) is None:
        raise Contended
    # Readers of the heartbeat assume the default lease until the settings are saved.
    with _starter_heartbeat(epoch, min(Timing().ping_s, Timing(settings.lease_s).ping_s)):
        if after and silent:
            _wait_out(after, silent)
        names = [f"n{number}" for number in range(nodes)]
        new_epoch = NewEpoch(directory, epoch, names, accept_loss=accept_loss)
        try:
            directory.sweep(epoch, keep=directory.bootstrapped())
            epoch.save_settings(replace(settings, epoch=epoch.number, format=FORMAT))
            for name in names:
                epoch.log(name).touch()
            yield new_epoch
        except (StoreError, ClusterError, OSError) as error:
            new_epoch.check_not_superseded()
            if isinstance(error, StoreError):
                raise ClusterError(str(error)) from error
            raise


def refuse_part(epoch: Epoch) -> None:
    if epoch.is_part:
        raise ClusterError(
            f"{epoch.cluster_dir} is one node's part of a cluster directory. Start and add nodes "
            f"from the host that ran `matrix up`, with --dir {epoch.cluster_dir.parent}."
        )


def _wait_out(last: Epoch, silent: Heartbeats) -> None:
    """Let any daemon that only seemed dead notice the new epoch, before we read its store."""
    timing = Timing(last.settings().lease_s)
    # One that runs but cannot write its heartbeat still looks for a new epoch at every ping.
    time.sleep(2 * timing.ping_s)
    if living(last) != silent:
        # A daemon woke just then, and may have got one more lease.
        time.sleep(timing.silence_s)


@contextmanager
def _starter_heartbeat(epoch: Epoch, ping_s: float) -> Iterator[None]:
    heartbeat = Heartbeat.of_this_process()
    done = threading.Event()

    def rewrite_heartbeat() -> None:
        count = 0
        while not done.wait(ping_s):
            with suppress(OSError):
                epoch.save_heartbeat(STARTER, replace(heartbeat, count=(count := count + 1)))

    thread = threading.Thread(target=rewrite_heartbeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):
            epoch.save_heartbeat(STARTER, replace(heartbeat, has_stopped=True))
