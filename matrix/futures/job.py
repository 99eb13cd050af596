"""An executor's job, from its commit to its close."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from matrix.client import access
from matrix.client.query.output import JobOutput
from matrix.cluster.directory import Directory
from matrix.futures import current, waiting
from matrix.futures.control import TaskControl
from matrix.futures.future import TaskFuture
from matrix.futures.link import SessionLink
from matrix.futures.results.callback_thread import CallbackThread
from matrix.futures.results.collector import Collector
from matrix.futures.results.delivery import Delivery, Futures
from matrix.futures.results.downloads import Downloads
from matrix.futures.results.printing import Printer
from matrix.futures.storage import Storage
from matrix.futures.submit.estimates import Estimates
from matrix.futures.submit.outbox import Outbox
from matrix.futures.submit.script import Initializer, Script
from matrix.futures.submit.serialize import Packer
from matrix.futures.submit.specs import FIRST_VALUE, Specs
from matrix.futures.submit.uploads import Uploads
from matrix.futures.watchdog import Watchdog
from matrix.launcher.process.state import own_state
from matrix.model import requests as r
from matrix.model.command import Command
from matrix.model.errors import ClusterError, InputError
from matrix.model.job import JobSpec, Python
from matrix.model.records import Job, Layout
from zht.client.connection import ConnectionClosed

MAX_LONG_POLLS = 64


class OpenJob:
    """Joins the parts of an executor, which run on three sorts of thread.

    Users' threads add tasks to the outbox. The connection's thread sends them, and collects their
    results. The callback thread gives the results to the futures.
    """

    def __init__(
        self,
        directory: Directory,
        max_workers: int | None,
        initializer: Initializer | None,
        max_calls: int | None,
    ) -> None:
        self._pid = os.getpid()
        self.callbacks = CallbackThread(self._end)
        # First, as connecting to a large cluster raises the limit on open files.
        process = own_state()
        with contextlib.ExitStack() as stack:
            if access.goes_to_queue(directory):
                from matrix.client.queue.agent import anchored

                session = stack.enter_context(anchored(directory))
            else:
                session = stack.enter_context(access.require(directory, access.Startup()))
            self._session = session
            self.id = session.call(r.CATALOGUE, r.NewJob(None, is_open=True))
            self._home = session.home_of(self.id)
            self._is_finished = False
            watchdog = Watchdog(directory, self.id)
            stack.callback(lambda: watchdog.release(is_job_finished=self._is_finished))
            storage = self._storage = Storage(session, self.id)
            stack.callback(storage.sweeper.stop)
            self.packer = Packer(Uploads(storage), has_files=storage.has_files)
            blank = JobSpec(
                command=Command((FIRST_VALUE,)),
                directory=b"",
                process=process,
                max_running=max_workers,
                python=Python(os.fsencode(sys.executable), b"", session.has_our_format, max_calls),
                depth=current.spec.depth + 1 if current.spec else 0,
            )
            self.script = Script(self.packer, blank, initializer, storage.folder_for_workers)
            self.specs = Specs(session, self.id, self.script.spec())
            self._commit()
            self._resources = stack.pop_all()
        self._control = TaskControl(session, self.id)
        output = self._resources.enter_context(JobOutput(directory.output(self.id)))
        self._downloads = Downloads(storage)
        self.printer = Printer(session, self.id, output, self.callbacks)
        self._resources.callback(self.printer.close)
        self._resources.callback(waiting.watch(self.callbacks.unfinished.__len__))
        delivery = Delivery(self.callbacks, self._downloads, output, self.printer)
        link = SessionLink(session, self.id, self._on_broken, on_tick=lambda: collector.follow())
        collector: Collector[Futures] = Collector(
            link, delivery.on_results, delivery.on_peek, MAX_LONG_POLLS
        )
        self.estimates = Estimates(session, self.id, self.specs.base)
        self.outbox = Outbox(
            link,
            collector,
            self.callbacks.unfinished.__contains__,
            self.estimates,
            may_mix=session.has_our_format,
        )
        link.post(link.start)
        self.callbacks.thread.start()
        atexit.register(self._at_exit)

    def _commit(self) -> None:
        session = self._session
        job = Job(
            id=self.id,
            spec=self.specs.base,
            chunks=0,
            submitted=time.time(),
            has_parents=True,
            open_in_epoch=session.epoch.number,
            eligibility=session.eligibility,
        )
        session.call(self._home, r.Commit(job, Layout([], [])))
        session.announce_presence(owns=self.id)

    def admit(self, future: Future[Any], *, is_follow_up: bool = False) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("an executor does not survive a fork: make one in each process")
        self.callbacks.admit(future, is_follow_up=is_follow_up)

    def cancel(self, future: TaskFuture[Any]) -> bool:
        if not self._cancel_if_in_client(future) and future.location is not None:
            # The connection is closed only after every future is done.
            with contextlib.suppress(ClusterError, ConnectionClosed):
                if self._control.withdraw(
                    future.location,
                    lambda: future.done() or self.callbacks.broken_reason is not None,
                ):
                    self.callbacks.cancel(future)
                    Future.cancel(future)  # The callback thread may be only halfway there.
        return future.cancelled()

    def is_running(self, future: TaskFuture[Any]) -> bool:
        with contextlib.suppress(ConnectionClosed):
            return future.location is not None and self._control.is_running(future.location)
        return False

    def kill(self, futures: Iterable[Future[Any]]) -> None:
        """Have these tasks cancelled, whether or not they are running. It does not wait."""
        unfinished = [one for one in futures if not (one.done() or self._cancel_if_in_client(one))]
        self.outbox.cancel(
            [one.location for one in unfinished if isinstance(one, TaskFuture) and one.location]
        )

    def cancel_all(self, *, only_queued: bool) -> None:
        def cancel_those_in_client() -> None:
            for future in list(self.callbacks.unfinished):
                self._cancel_if_in_client(future)

        self.callbacks.post(cancel_those_in_client)
        with contextlib.suppress(ClusterError, InputError, ConnectionClosed):
            if self.callbacks.broken_reason is None and self.callbacks.unfinished:
                self._session.call(self._home, r.Cancel(self.id, only_queued=only_queued))

    def _cancel_if_in_client(self, future: Future[Any]) -> bool:
        """Cancel a future whose task is in no chunk yet. Returns whether this call cancelled it."""
        with self.outbox.lock:
            is_in_chunk = isinstance(future, TaskFuture) and future.location is not None
            is_ours = not is_in_chunk and self.callbacks.take(future)
        if is_ours:
            if isinstance(future, TaskFuture):
                future.release_inputs()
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
                with waiting.waiting():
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
        was_reachable, self._storage.is_reachable = self._storage.is_reachable, False
        self.callbacks.break_down(reason)
        self.outbox.abandon()
        if was_reachable:  # The next cluster in this directory deletes our values.
            self.callbacks.post(self._downloads.keep)

    def _end(self) -> None:
        """Every future has its result, so a cluster that is lost now costs the user nothing."""
        try:
            with self._resources, contextlib.suppress(ClusterError, InputError):
                self._downloads.keep()
                self._storage.sweeper.stop()
                try:
                    if self.callbacks.broken_reason is None:
                        self._close()
                finally:
                    self._storage.remove_files()
        finally:
            atexit.unregister(self._at_exit)

    def _close(self) -> None:
        self.outbox.drain()
        self._session.call(self._home, r.Close(self.id, self.outbox.total))
        self._storage.remove_blobs()
        # A temporary cluster stops when we leave only if it knows that the job has ended.
        summary = self._session.call(self._home, r.PollSummary(self.id))
        while summary and not summary.is_finished and self.callbacks.broken_reason is None:
            summary = self._session.call(self._home, r.PollSummary(self.id, summary.version))
        self._is_finished = self.callbacks.broken_reason is None
