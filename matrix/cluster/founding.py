"""Begins an epoch: claims the directory, and seeds new stores with what the last epoch left."""

import shutil
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from matrix.cluster.directory import STARTER, Directory, living
from matrix.cluster.remains import Remains
from matrix.cluster.succession import Succession
from matrix.daemon.epoch import Beat, Epoch
from matrix.model.errors import ClusterError
from matrix.model.requests import SERVICE
from matrix.model.settings import ClusterSettings
from novht import Store, StoreError
from zht.effects import Timing
from zht.placement import PARTITIONS, first_view
from zht.remains import seed
from zht.view import Member, View


class Contended(Exception):
    """Another process is starting the cluster."""


class Founding:
    """Its user starts a daemon on each store, and hands them all the view from `complete`."""

    def __init__(self, directory: Directory, epoch: Epoch, names: list[str]) -> None:
        self._directory = directory
        self.epoch = epoch
        self.names = names
        self.unfinished: list[int] = []
        self._partitions = PARTITIONS

    def inherit(self, settings: ClusterSettings, *, accept_loss: bool) -> None:
        settings = replace(settings, epoch=self.epoch.number)
        if last := self._directory.founded():
            with Remains(last) as remains:
                succession = Succession(remains)
                if not accept_loss:
                    succession.refuse_loss()
                self._partitions = remains.partitions
                self._seed(succession)
            self.unfinished = succession.unfinished
            if settings.is_temporary:
                settings = replace(settings, paused_below=succession.last_job + 1)
        self.epoch.save_settings(settings)

    def _seed(self, succession: Succession) -> None:
        # Placement depends on names and hosts alone, so this view places as the real one will.
        members = [Member(name, 1, "", socket.gethostname()) for name in self.names]
        view = first_view(members, partitions=self._partitions)
        with ExitStack() as opened:
            stores = {
                name: opened.enter_context(Store(self.epoch.store(name))) for name in self.names
            }

            def write(name: str, items: list[tuple[bytes, bytes]]) -> None:
                with stores[name].batch() as batch:
                    for key, value in items:
                        batch.put(key, value)

            for partition in range(view.partitions):
                seed(view, partition, SERVICE, succession.items(partition).items(), write)

    def complete(self, members: Sequence[Member]) -> View:
        """From here on the new stores are the table, and the old ones are deleted."""
        view = first_view(members, partitions=self._partitions)
        self.epoch.publish(view)
        for epoch in self._directory.epochs():
            if epoch.number < self.epoch.number:
                shutil.rmtree(epoch.path, ignore_errors=True)
        return view


@contextmanager
def found(
    directory: Directory,
    after: Epoch | None,
    nodes: int,
    settings: ClusterSettings,
    *,
    accept_loss: bool = False,
) -> Iterator[Founding]:
    """`after` is the newest epoch, which the caller has found to be dead."""
    directory.create()
    silent = living(after) if after else {}
    if (epoch := directory.claim(after)) is None:
        raise Contended
    with _beating(epoch):
        if after and living(after) != silent:
            # It woke just then, and may not have seen our claim. It will at its next beat.
            time.sleep(Timing(after.settings().lease_s).silence_s)
        founding = Founding(directory, epoch, [f"n{number}" for number in range(nodes)])
        try:
            founding.inherit(settings, accept_loss=accept_loss)
        except StoreError as error:
            raise ClusterError(str(error)) from error
        yield founding


@contextmanager
def _beating(epoch: Epoch) -> Iterator[None]:
    beat = Beat.of_this_process()
    done = threading.Event()

    def keep_beating() -> None:
        count = 0
        while not done.wait(Timing().ping_s):
            with suppress(OSError):
                epoch.save_beat(STARTER, replace(beat, count=(count := count + 1)))

    thread = threading.Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):
            epoch.save_beat(STARTER, replace(beat, has_stopped=True))
