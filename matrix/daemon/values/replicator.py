"""Keeps a node's value files on a second node, where no directory is shared.

This is the shell around `Copies`. The daemon's loop only puts events in its queue.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from matrix.daemon.epoch import Epoch, jobs_with_values, values_of
from matrix.daemon.files import sync
from matrix.daemon.values import messages as m
from matrix.daemon.values.copies import Action, Copies, Copy, Delete, Persisted, Repaired
from matrix.daemon.values.disk import ValueDisk
from matrix.daemon.values.folder import durable_files_in
from matrix.daemon.values.incarnation import Incarnation
from matrix.daemon.values.server import ValueServer
from matrix.daemon.values.threads import DaemonThreads
from matrix.daemon.values.transfers import Ending, GivenUp, Transfers, Watch
from matrix.formats.wording import plural
from matrix.model.values import Persist, Repair
from zht.keys import Key
from zht.view import View

COPIES_AT_ONCE, REPAIRS_AT_ONCE = 4, 2
"""Results have threads of their own, so that they do not wait behind a repair."""

log = logging.getLogger("matrix")


class Replicator:
    """A peer that is silent for `patience_s`, but is not evicted, counts as having refused."""

    def __init__(
        self,
        epoch: Epoch,
        node: str,
        key: Key,
        host: str,
        patience_s: float,
        disk: ValueDisk,
        on_bug: Callable[[Exception], None],
    ) -> None:
        self._cluster_dir = epoch.cluster_dir
        self._is_part = epoch.is_part
        self._node = node
        self._patience_s = patience_s
        self._disk = disk
        self._lock = threading.Lock()
        self._copies = Copies(node)
        for job in jobs_with_values(self._cluster_dir) if self._is_part else ():
            self._copies.inherit(job, durable_files_in(values_of(self._cluster_dir, job)))
        self._incarnation: Incarnation | None = None
        self._view: View | None = None
        self._is_closed = False
        self._events = DaemonThreads(1, "matrix-copies", on_bug)
        self._senders = DaemonThreads(COPIES_AT_ONCE, "matrix-copy", on_bug)
        self._repairers = DaemonThreads(REPAIRS_AT_ONCE, "matrix-repair", on_bug)
        self._server = ValueServer(self._cluster_dir, node, key, host, self._deciding, on_bug)
        self._transfers = Transfers(key)
        self.address = self._server.address

    def serve(self, incarnation: Incarnation) -> None:
        """The orders from now on are this incarnation's."""

        def change(copies: Copies) -> None:
            copies.forget_orders()
            self._incarnation = incarnation

        self._post(change)

    def follow(self, view: View) -> None:
        if view is not self._view:
            self._view = view
            self._post(lambda copies: copies.on_view(view))

    def persist(self, order: Persist) -> None:
        self._post(lambda copies: copies.persist(order))

    def repair(self, order: Repair) -> None:
        self._post(lambda copies: copies.repair(order.view))

    def close(self) -> None:
        self._is_closed = True
        self._server.close()
        self._transfers.close()
        for threads in self._events, self._senders, self._repairers:
            threads.close()

    def _post(self, event: Callable[[Copies], None]) -> None:
        def deliver() -> None:
            with self._deciding() as copies:
                event(copies)

        self._events.submit(deliver)

    @contextmanager
    def _deciding(self) -> Iterator[Copies]:
        """Nothing inside may wait."""
        with self._lock:
            yield self._copies
            for action in self._copies.take_actions():
                self._perform(action)

    def _perform(self, action: Action) -> None:
        match action:
            case Copy(is_urgent=is_urgent):
                threads = self._senders if is_urgent else self._repairers
                threads.submit(partial(self._copy, action))
            case Delete(job, files):
                self._disk.delete(job, files)
            case Persisted(order, errors) if self._incarnation:
                self._incarnation.on_persisted(order, errors)
            case Repaired(view, errors) if self._incarnation:
                if errors:
                    self._repairers.submit(partial(self._warn, errors))
                self._incarnation.on_repaired(view)

    def _warn(self, errors: list[str]) -> None:
        some = plural(len(errors), "large value")
        log.warning("%s has made no second copy of %s: %s", self._node, some, errors[0])

    def _copy(self, copy: Copy) -> None:
        try:
            ending = self._send(copy)
        except GivenUp:
            return
        except FileNotFoundError as error:
            with self._deciding() as copies:
                copies.on_missing(copy, f"{error.filename} has gone")
            return
        except OSError as error:
            ending = m.DiskFailed(str(error))
        with self._deciding() as copies:
            match ending:
                case None:
                    copies.on_copied(copy)
                case m.DiskFailed(reason):
                    copies.on_refused(copy, reason)
                case m.Removed(is_job_closed):
                    copies.remove(copy.job, None if is_job_closed else [copy.file])

    def _send(self, copy: Copy) -> Ending | None:
        path = values_of(self._cluster_dir, copy.job) / copy.file.name
        watch = self._watch(copy)
        watch(0)
        if not self._is_part and copy.to.disk is None:  # That node reads this very file.
            sync(path)
        offer = m.WriteBlock(copy.job, copy.file, 0, self._node, self._copies.view)
        return self._transfers.send(copy.to.address, offer, path, watch)

    def _watch(self, copy: Copy) -> Watch:
        leased_since = time.monotonic()

        def watch(silent_s: float) -> None:
            nonlocal leased_since
            with self._deciding() as copies:
                if self._is_closed or not copies.is_wanted(copy):
                    raise GivenUp
            # Without a lease this node may be the one that is cut off, and nobody can be evicted.
            if not (self._incarnation and self._incarnation.has_lease):
                leased_since = time.monotonic()
            elif min(silent_s, time.monotonic() - leased_since) > self._patience_s:
                address = copy.to.address
                raise TimeoutError(f"it has not answered at {address} for {self._patience_s:g} s")

        return watch
