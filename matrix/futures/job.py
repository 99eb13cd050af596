"""An executor's job, from its commit to its close."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from matrix.client import access
from matrix.cluster.directory import Directory
from matrix.futures.blobs import BlobHandle, Blobs, Uploads
from matrix.futures.control import Control
from matrix.futures.future import TaskFuture
from matrix.futures.link import Link
from matrix.futures.results.callback_thread import CallbackThread
from matrix.futures.results.collector import Collector
from matrix.futures.results.delivery import Delivery
from matrix.futures.submit.estimates import Estimates
from matrix.futures.submit.outbox import Outbox
from matrix.futures.submit.serialize import Packer
from matrix.futures.submit.specs import Specs, function_spec
from matrix.futures.watcher import Watcher
from matrix.futures.wire import Stored
from matrix.model import requests as r
from matrix.model.errors import ClusterError, InputError
from matrix.model.records import Job, Layout
from zht.client.connection import ConnectionClosed

Initializer = tuple[Callable[..., object], tuple[object, ...]]


class OpenJob:
    """Users' threads add tasks, the connection's thread talks, and the courier settles futures."""

    def __init__(
        self, directory: Directory, max_workers: int | None, initializer: Initializer | None
    ) -> None:
        self._pid = os.getpid()
        self.callbacks = CallbackThread(self._end)
        with contextlib.ExitStack() as stack:
            session = stack.enter_context(access.require(directory, access.Startup()))
            self._session = session
            self.id = session.call(r.CATALOGUE, r.NewJob(None))
            self._home = session.home_of(self.id)
            self._blobs = Blobs(session, self.id)
            uploads = Uploads(self._blobs, self._on_unclaimed)
            self.packer = Packer(uploads)
            self._claims: list[BlobHandle] = []
            value = initializer and self.packer.value(initializer, self._claims)
            self.kinds = Specs(session, self.id, function_spec(max_workers, value))
            self._is_finished = False
            watcher = Watcher(directory, self.id)
            stack.callback(lambda: watcher.release(is_job_finished=self._is_finished))
            self._commit()
            self._resources = stack.pop_all()
        self._control = Control(session, self.id)
        delivery = Delivery(self.callbacks, uploads, directory.output(self.id))
        link = Link(session, self.id, self._on_broken)
        collector = Collector(link, delivery.on_results, delivery.on_peek)
        self.estimates = Estimates(session, self.id, self.kinds.base)
        self.outbox = Outbox(
            link, collector, self.callbacks.unfinished.__contains__, self.estimates
        )
        link.post(partial(link.start, collector.follow))
        self.callbacks.thread.start()
        atexit.register(self._at_exit)

    def _commit(self) -> None:
        session = self._session
        job = Job(
            id=self.id,
            spec=self.kinds.base,
            chunks=0,
            submitted=time.time(),
            has_parents=True,
            open_in_epoch=session.epoch.number,
        )
        session.call(self._home, r.Commit(job, Layout([], [])))
        session.attend(owns=self.id)

    def admit(self, future: Future[Any], *, is_sequel: bool = False) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("an executor does not survive a fork: make one in each process")
        self.callbacks.admit(future, is_sequel=is_sequel)

    def cancel(self, future: TaskFuture[Any]) -> bool:
        if not self._cancel_if_unplaced(future) and future.place is not None:
            # The connection is closed only after every future is done.
            with contextlib.suppress(ClusterError, ConnectionClosed):
                if self._control.withdraw(
                    future.place, lambda: future.done() or self.callbacks.breakage is not None
                ):
                    self.callbacks.cancel(future)
                    Future.cancel(future)  # The courier may have begun to, and not finished.
        return future.cancelled()

    def is_running(self, future: TaskFuture[Any]) -> bool:
        with contextlib.suppress(ConnectionClosed):
            return future.place is not None and self._control.is_running(future.place)
        return False

    def cancel_all(self, *, only_queued: bool) -> None:
        def cancel_unplaced() -> None:
            for future in list(self.callbacks.unfinished):
                self._cancel_if_unplaced(future)

        self.callbacks.post(cancel_unplaced)
        with contextlib.suppress(ClusterError, InputError, ConnectionClosed):
            if self.callbacks.breakage is None and self.callbacks.unfinished:
                self._session.call(self._home, r.Cancel(self.id, only_queued=only_queued))

    def _cancel_if_unplaced(self, future: Future[Any]) -> bool:
        with self.outbox.lock:
            is_placed = isinstance(future, TaskFuture) and future.place is not None
            is_ours = not is_placed and self.callbacks.unfinished.pop(future, False)
        if is_ours:
            self.callbacks.announce_cancelled(future)
        return is_ours

    def shutdown(self, *, wait: bool, cancel_futures: bool = False) -> None:
        if os.getpid() != self._pid:
            return
        self.callbacks.close()
        if cancel_futures:
            self.cancel_all(only_queued=True)
        if wait and threading.current_thread() is not self.callbacks.thread:
            try:
                self.callbacks.thread.join()
            except KeyboardInterrupt:
                self.cancel_all(only_queued=False)
                raise

    def interrupt(self) -> None:
        """Ctrl-C reaches a local pool's workers by itself, and must be passed on to ours."""
        if os.getpid() == self._pid:
            self.callbacks.close()
            self.cancel_all(only_queued=False)

    def _at_exit(self) -> None:
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self.interrupt()
        self.shutdown(wait=True)

    def _on_broken(self, reason: str) -> None:
        self.callbacks.break_down(reason)
        self.outbox.abandon()

    def _on_unclaimed(self, stored: Stored) -> None:
        self.callbacks.post(partial(self._remove, stored))

    def _remove(self, stored: Stored) -> None:
        if self.callbacks.breakage is None:
            with contextlib.suppress(ClusterError):  # The link will find the same.
                self._blobs.remove(stored)

    def _end(self) -> None:
        """Every future has its result, so a cluster that is lost now costs the user nothing."""
        try:
            with self._resources, contextlib.suppress(ClusterError, InputError):
                if self.callbacks.breakage is None:
                    self._close()
        finally:
            atexit.unregister(self._at_exit)

    def _close(self) -> None:
        self.outbox.drain()
        self._session.call(self._home, r.Close(self.id, self.outbox.total))
        self._blobs.remove_all()
        # A temporary cluster stops at our leaving only if it knows that the job has ended.
        summary = self._session.call(self._home, r.PollSummary(self.id))
        while summary and not summary.is_finished and self.callbacks.breakage is None:
            summary = self._session.call(self._home, r.PollSummary(self.id, summary.version))
        self._is_finished = self.callbacks.breakage is None
