"""Begins an epoch: creates its directory, and gives it stores with what the last epoch left."""

import shutil
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from matrix.cluster import space
from matrix.cluster.bootstrap.daemons import DidNotStart
from matrix.cluster.directory import Directory
from matrix.cluster.liveness import Heartbeats, living
from matrix.cluster.recovery.carryover import Carryover, Inheritance, durable_among
from matrix.cluster.recovery.snapshot import Snapshot
from matrix.cluster.recovery.takeover import take_over
from matrix.daemon.epoch import FORMAT, STARTER, Epoch
from matrix.daemon.heartbeat import Heartbeat
from matrix.model.errors import ClusterError
from matrix.model.requests import SERVICE
from matrix.model.resources import Demand
from matrix.model.settings import ClusterSettings
from novht import Store, StoreError
from novht.errors import lack_of_space
from zht.effects import Timing
from zht.membership.placement import PARTITIONS, first_view
from zht.replication.snapshot import seed
from zht.view import Member, View


class Contended(Exception):
    """Another process is starting the cluster, or the last one is alive after all."""


class NewEpoch:
    """Call `inherit`, start a daemon on each store, and send them all the view from `complete`."""

    def __init__(
        self,
        directory: Directory,
        epoch: Epoch,
        names: list[str],
        settings: ClusterSettings,
        *,
        accept_loss: bool,
    ) -> None:
        self._directory = directory
        self.epoch = epoch
        self.names = names
        self._settings = replace(settings, epoch=epoch.number, format=FORMAT)
        self.lease_s = settings.lease_s
        self._accept_loss = accept_loss
        self.unfinished: list[int] = []
        self._last: tuple[Epoch, View] | None = None
        """The epoch whose stores are the table, and its last view."""
        self._has_inherited = False
        self._may_be_published = False

    def prepare(self) -> None:
        """Find the table, delete what failed starts and executors have left, and reserve names."""
        epochs = self._directory.epochs()
        self._last = next(
            ((one, view) for one in epochs if one != self.epoch and (view := one.view())), None
        )
        self._directory.sweep(self.epoch, keep=self._last[0] if self._last else None)
        if (unused := self._directory.jobs_with_values()) and self._last:
            unused -= durable_among(self._last[0], unused)
        self._directory.sweep_values(self.epoch, unused)
        if self._settings.allocation:  # Another allocation must not stop this start.
            self.epoch.save_settings(self._settings)
        for name in self.names:
            self.epoch.log(name).touch()

    def inherit(
        self,
        hosts: Mapping[str, str],
        process: Demand = Demand(),  # noqa: B008 - it is immutable
        *,
        is_shared: bool = True,
    ) -> None:
        """Make the stores and save the settings. `hosts` has each node's own name for its host."""
        settings = replace(self._settings, process=process, is_shared=is_shared)
        if self._last is not None:
            last, view = self._last
            view = last.view(after=view.number) or view
            # Placement depends on names and hosts alone, so this view places as the real one will.
            placed = self._first_view([Member(name, 1, "", hosts[name]) for name in self.names])
            taken = None if self._accept_loss else take_over(last, view, self.epoch, placed)
            last_job, self.unfinished = taken or self._seed(last, placed)
            if settings.is_temporary:
                settings = replace(settings, paused_below=last_job + 1)
        # Not earlier, so that after a refused start the previous release can read the directory.
        self._directory.upgrade()
        self.epoch.save_settings(settings)
        self._has_inherited = True

    def _seed(self, last: Epoch, view: View) -> Inheritance:
        with Snapshot(last) as snapshot, ExitStack() as opened:
            carryover = Carryover(snapshot)
            if not self._accept_loss:
                carryover.refuse_loss()
            fill = {
                name: opened.enter_context(Store.filling(self.epoch.store(name)))
                for name in sorted({name for copies in view.copies for name in copies})
            }
            for partition in range(view.partitions):
                items = sorted(carryover.items(partition).items())
                seed(view, partition, SERVICE, items, lambda name, stored: fill[name](stored))
        return Inheritance(carryover.last_job, carryover.unfinished)

    def _first_view(self, members: Sequence[Member]) -> View:
        return first_view(
            members, partitions=self._last[1].partitions if self._last else PARTITIONS
        )

    def complete(self, members: Sequence[Member]) -> View:
        """Publish the first view, which makes the new stores the table, and delete the old."""
        assert self._has_inherited
        view = self._first_view(members)
        # Another starter that took us for dead has deleted our stores, or is reading the old ones.
        self.check_not_superseded()
        self._may_be_published = True
        self.epoch.publish(view)
        self.check_not_superseded()
        self._directory.sweep(self.epoch)
        self._directory.sweep_events(self.epoch)
        space.keep_reserve(self._directory, self.epoch, self.names)
        return view

    def abandon(self) -> None:
        """Give back the space of stores that will never be the table."""
        if not (self._may_be_published and self.epoch.view()):
            for name in self.names:
                shutil.rmtree(self.epoch.store(name), ignore_errors=True)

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
    with _naming_lack_of_space(directory):
        directory.create()
        if (after and living(after) != silent) or (epoch := directory.create_epoch(after)) is None:
            raise Contended
        names = [f"n{number}" for number in range(nodes)]
        new_epoch = NewEpoch(directory, epoch, names, settings, accept_loss=accept_loss)
        # Readers of the heartbeat assume the default lease until the settings are saved.
        ping_s = min(Timing().ping_s, Timing(settings.lease_s).ping_s)
        with starter_heartbeat(epoch, STARTER, ping_s):
            if after and silent:
                _wait_out(after, silent)
            try:
                new_epoch.prepare()
                yield new_epoch
            except (StoreError, ClusterError, OSError) as error:
                new_epoch.check_not_superseded()
                cause = None
                if isinstance(error, DidNotStart):
                    # It may have had no room to say why, so we look before we free any. What it
                    # says of space may be about its own disk, if its store is there.
                    cause = space.probe(epoch.path) or (
                        None if settings.stores else space.named_in(str(error))
                    )
                new_epoch.abandon()
                if cause:
                    raise space.DiskFull(directory, cause) from error
                raise


@contextmanager
def _naming_lack_of_space(directory: Directory) -> Iterator[None]:
    try:
        yield
    except (StoreError, OSError) as error:
        if cause := lack_of_space(error):
            raise space.DiskFull(directory, cause) from error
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
    # A voter that cannot write its heartbeat still looks for a new epoch at every ping. Any other
    # member looks only once the voters have gone.
    has_others = (view := last.view()) is not None and bool(view.council)
    time.sleep(timing.silence_s if has_others else 2 * timing.ping_s)
    if living(last) != silent:
        # A daemon woke just then, and may have got one more lease.
        time.sleep(timing.silence_s)


@contextmanager
def starter_heartbeat(epoch: Epoch, name: str, ping_s: float) -> Iterator[None]:
    heartbeat = Heartbeat.of_this_process()
    done = threading.Event()

    def rewrite_heartbeat() -> None:
        count = 0
        while not done.wait(ping_s):
            with suppress(OSError):
                epoch.save_heartbeat(name, replace(heartbeat, count=(count := count + 1)))

    thread = threading.Thread(target=rewrite_heartbeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        try:
            epoch.save_heartbeat(name, replace(heartbeat, has_stopped=True))
        except OSError:
            # This takes no space. Otherwise the start would seem to last as long as this process.
            with suppress(OSError):
                epoch.heartbeat_file(name).unlink()
