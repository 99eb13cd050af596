"""An executor's side of an open job: the parts that submit its tasks and collect their results."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from matrix.client.query.output import JobOutput
from matrix.client.session import Session
from matrix.futures import waiting
from matrix.futures.control import TaskControl
from matrix.futures.future import Location, TaskFuture
from matrix.futures.link import SessionLink
from matrix.futures.results.callback_thread import CallbackThread
from matrix.futures.results.collector import Collector
from matrix.futures.results.delivery import Delivery, Futures
from matrix.futures.results.downloads import Downloads
from matrix.futures.results.printing import Printer
from matrix.futures.storage import Storage
from matrix.futures.submit.estimates import Estimates
from matrix.futures.submit.numbering import Numbering
from matrix.futures.submit.outbox import Outbox
from matrix.futures.submit.serialize import Packer
from matrix.futures.submit.specs import Specs
from matrix.futures.submit.uploads import Uploads
from matrix.model import requests as r
from matrix.model.errors import ClusterError, InputError
from matrix.model.job import JobSpec
from matrix.model.node_requests import Running
from matrix.model.records import ChunkState, Result
from zht.client.connection import ConnectionClosed

if TYPE_CHECKING:
    from matrix.futures.durable.calls import IdentifiedCalls

MAX_LONG_POLLS = 64


class SpecSource(Protocol):
    def spec(self) -> JobSpec: ...

    def freeze(self) -> None: ...

    def restart(self) -> None: ...


class OpenJob(ABC):
    """Joins the parts of an executor, which run on three sorts of thread.

    Users' threads add tasks to the outbox. The connection's thread sends them, and collects their
    results. The callback thread gives the results to the futures.

    A subclass says where the job comes from, and how it ends. It sets `script` and `specs`.
    """

    script: SpecSource
    specs: Specs
    future_type: type[TaskFuture[Any]] = TaskFuture
    is_durable = False
    may_idle = False
    """Its cluster need not be watched while it waits for no answer."""

    def __init__(
        self, session: Session, job: int, stack: contextlib.ExitStack, *, keeps_values: bool
    ) -> None:
        self._pid = os.getpid()
        self.session, self.id = session, job
        self._home = session.home_of(job)
        self.callbacks = CallbackThread(self._end)
        self.calls: IdentifiedCalls | None = None
        """Set if a rerun is to find the calls."""
        storage = self._storage = Storage(session, job, keeps_values=keeps_values)
        stack.callback(storage.sweeper.stop)
        self.packer = Packer(Uploads(storage), has_files=storage.has_files)

    def _start(self, stack: contextlib.ExitStack, numbering: Numbering, run: int | None) -> None:
        session, callbacks = self.session, self.callbacks
        self._control = TaskControl(session, self.id)
        folder = session.directory.output(self.id)
        output, found_output = (stack.enter_context(JobOutput(folder)) for _ in range(2))
        self._downloads = Downloads(self._storage)
        self.printer = Printer(session, self.id, output)
        stack.callback(self.printer.close)
        stack.callback(waiting.watch(callbacks.unfinished.__len__))
        self.delivery = Delivery(callbacks, self._downloads, output, self.printer)
        self._found = Delivery(callbacks, self._downloads, found_output, self.printer)
        """For other threads than the callback thread, one at a time."""
        link = SessionLink(session, self.id, self._on_broken, self._on_tick, may_idle=self.may_idle)
        self._link = link
        self._collector: Collector[Futures] = Collector(
            link, self.delivery.on_results, self.delivery.on_peek, MAX_LONG_POLLS
        )
        self.estimates = Estimates(session, self.id)
        self.outbox = Outbox(
            link,
            self._collector,
            callbacks.unfinished.__contains__,
            self.estimates,
            numbering,
            run,
            may_mix=session.has_our_format,
        )
        link.post(link.start)
        callbacks.thread.start()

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
                self.session.call(self._home, r.Cancel(self.id, only_queued=only_queued))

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

    def running(self) -> dict[Location, Running]:
        return self._control.running()

    def before_new_calls(self) -> None:  # noqa: B027 - only a durable job has anything to do
        """A rerun is about to submit its first call that is not an earlier run's."""

    def give_found(self, future: TaskFuture[Any], result: Result) -> bool:
        """As `Delivery.on_found`."""
        is_usable = self._found.on_found(future, result)
        if not self.callbacks.unfinished and self.callbacks.is_closing:
            self.callbacks.close()  # It would wait for this future.
        return is_usable

    def follow(
        self, chunk: int, known: ChunkState, on_results: Callable[[r.NewResults], None]
    ) -> None:
        """Have the callback thread told of what happens in a chunk that we have not appended."""

        def post(new: r.NewResults) -> None:
            self.callbacks.post(partial(on_results, new))

        self._link.post(partial(self._collector.adopt, chunk, known.version, known.batches, post))

    @abstractmethod
    def shutdown(self, *, wait: bool, cancel_futures: bool = False) -> None: ...

    @abstractmethod
    def on_error(self, error: BaseException) -> None:
        """It is about to end the executor's `with` block, or the program."""

    @abstractmethod
    def _end(self) -> None:
        """The callback thread's last act."""

    def _on_tick(self) -> None:
        self._collector.follow()

    def _on_broken(self, reason: str) -> None:
        was_reachable, self._storage.is_reachable = self._storage.is_reachable, False
        self.callbacks.break_down(reason)
        self.outbox.abandon()
        if was_reachable and not self.is_durable:  # The next cluster here deletes our values.
            self.callbacks.post(self._downloads.keep)
