"""A client's way to the table. It is kept open for a burst of calls, and no longer.

An open session keeps a temporary cluster up, and allocations wait for a brief one to stop.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TypeVar

from matrix.client.history.samples import History
from matrix.client.log import log
from matrix.client.query.reader import JobReader, Table
from matrix.client.queue.agent import writing
from matrix.client.queue.submitting import mention_queued, submitting
from matrix.client.session import Session
from matrix.client.tables import open_table, read_until_whole
from matrix.cluster.directory import Directory
from matrix.daemon.epoch import Epoch
from matrix.model.errors import ClusterError, InputError
from matrix.model.resources import Demand

T = TypeVar("T")

SESSION_S, SNAPSHOT_S = 3.0, 60.0
"""How long a table is kept. A snapshot costs more to open, and is in nobody's way."""
TRUSTED_S = 0.05
"""The directory is asked for a newer cluster at most this often. None starts as quickly."""

_inherited: list[ExitStack] = []
"""If these were collected, they would close what the parent process still uses."""


def say(message: str) -> None:
    log.warning("matrix: %s", message)


@contextmanager
def as_client_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ValueError(str(error)) from None
    except ClusterError as error:
        raise ConnectionError(str(error)) from None


class _Burst:
    """The jobs that are submitted through one session."""

    def __init__(self, session: Session, *, queue: bool) -> None:
        self.queue = queue
        self._session = session
        self._history = History(session)
        self._heard: list[tuple[Demand, float | None]] = []
        self._unheard: int | None = None

    def submit(self, submit: Callable[[Session, History], JobReader]) -> int:
        """The policies hear at once of a job that may need another sort of allocation.

        Those that they ask for would find the other jobs, even if this process were killed now.
        """
        job = submit(self._session, self._history).job
        self._unheard = job.id
        needs = job.spec.demand, job.spec.needed_s
        if self._session.eligibility.is_queued and needs not in self._heard:
            self.tell_policies()
            if not job.spec.earlier_jobs:  # One that waits for another asks for nothing yet.
                self._heard.append(needs)
        return job.id

    def tell_policies(self) -> None:
        if self._unheard is not None:
            mention_queued(self._session, self._unheard, say, quiet=True)
            self._unheard = None


class KeptTable:
    """Threads take turns at it."""

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pid, self._lock, self._is_in_use = os.getpid(), threading.RLock(), False
        self._opened = ExitStack()
        self._table: Table | None = None
        self._burst: _Burst | None = None
        self._epoch: object = None
        """The `_identity` of the epoch that the table is of."""
        self._checked_at = 0.0

    def read(self, read: Callable[[Table], T]) -> T:
        def read_once() -> T:
            with self._turn() as kept:
                return read(kept._table or kept._open_to_read())

        return read_until_whole(read_once)

    def submit(self, submit: Callable[[Session, History], JobReader], *, queue: bool) -> int:
        with self._turn() as kept:
            burst = kept._burst
            if burst is None or burst.queue != queue:
                burst = kept._open_to_submit(queue=queue)
            return burst.submit(submit)

    def writing(self) -> AbstractContextManager[Session]:
        """A session of the caller's own, for a change that may take long."""
        self.close()
        return writing(self.directory)

    def close(self) -> None:
        self._forget_if_forked()
        with self._lock:
            if not self._is_in_use:
                self._drop()

    @contextmanager
    def _turn(self) -> Iterator["KeptTable"]:
        """A call from within a call, as from a signal handler, gets a table of its own."""
        self._forget_if_forked()
        with self._lock:
            if self._is_in_use:
                with closing(KeptTable(self.directory)) as other, other._turn():
                    yield other
                return
            try:
                self._is_in_use = True
                if self._is_outdated():
                    self._drop()
                yield self
            except ClusterError:
                self._drop()
                raise
            finally:
                self._is_in_use = False

    def _open_to_read(self) -> Table:
        epoch = _identity(self.directory.newest())  # First, so that no later one goes unnoticed.
        self._keep(table := self._opened.enter_context(open_table(self.directory)), epoch)
        return table

    def _open_to_submit(self, *, queue: bool) -> _Burst:
        self._drop()
        session = self._opened.enter_context(submitting(self.directory, queue, "queue=True"))
        self._keep(session, _identity(session.epoch))
        self._burst = burst = _Burst(session, queue=queue)
        self._opened.callback(burst.tell_policies)
        return burst

    def _keep(self, table: Table, epoch: object) -> None:
        self._table, self._epoch, self._checked_at = table, epoch, time.monotonic()
        expire = partial(self._expire, table)
        timer = threading.Timer(SESSION_S if isinstance(table, Session) else SNAPSHOT_S, expire)
        timer.name, timer.daemon = "matrix-client", True
        self._opened.callback(timer.cancel)
        self._opened.callback(atexit.unregister, atexit.register(expire))
        timer.start()

    def _drop(self) -> None:
        self._table = self._burst = None
        self._opened.close()

    def _is_outdated(self) -> bool:
        table = self._table
        if table is None or time.monotonic() - self._checked_at < TRUSTED_S:
            return False
        is_stopping = isinstance(table, Session) and table.epoch.is_ordered_to_stop()
        is_outdated = is_stopping or _identity(self.directory.newest()) != self._epoch
        self._checked_at = time.monotonic()
        return is_outdated

    def _expire(self, table: Table) -> None:
        self._forget_if_forked()
        with self._lock:
            try:
                if self._table is table:
                    self.close()
            except (ClusterError, OSError) as error:
                say(str(error))

    def _forget_if_forked(self) -> None:
        """The session is the parent's to close, and its thread has not been copied."""
        if self._pid != os.getpid():
            _inherited.append(self._opened)
            self._start_afresh()


def _identity(epoch: Epoch | None) -> object:
    """Its number is not enough, as a directory that is made afresh counts from 1 again."""
    with suppress(FileNotFoundError):
        return epoch and (epoch.number, epoch.settings_file.stat().st_mtime_ns)
    return None
