"""A client's way to the table. It is kept open for a burst of calls, and no longer.

An open session keeps a temporary cluster up, and allocations wait for a brief one to stop.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TypeVar

from matrix.client.history.samples import History
from matrix.client.notices import log
from matrix.client.query.jobs import Table
from matrix.client.queue.submitting import mention_queued, submitting
from matrix.client.session import Session
from matrix.client.tables import open_table
from matrix.cluster.diagnosis import Stopped
from matrix.cluster.directory import Directory
from matrix.daemon.epoch import Epoch
from matrix.model.errors import ClusterError, InputError

T = TypeVar("T")

SESSION_S, SNAPSHOT_S = 3.0, 60.0
"""How long a table is kept. A snapshot costs more to open, and is in nobody's way."""
TRUSTED_S = 0.05
"""Within this time of the last call, no other cluster can have started."""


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


class KeptTable:
    """Threads take turns at it."""

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._opened = ExitStack()
        self._table: Table | None = None
        self._epoch: object = None
        """The `_identity` of the epoch that the table is of."""
        self._used_at = 0.0
        self._queues: bool | None = None
        """What `submit` has opened the session with. None: it is only for reading."""
        self._history: History
        self._has_submitted = False
        self._unheard: int | None = None
        """The latest job, if the policies have yet to hear of it."""

    def read(self, read: Callable[[Table], T]) -> T:
        """Reads again if the cluster stops meanwhile."""
        while True:
            with suppress(Stopped), self._turn():
                if self._table is None:
                    epoch = _identity(
                        self.directory.newest()
                    )  # First, so that no later one goes unnoticed.
                    self._keep(self._opened.enter_context(open_table(self.directory)), epoch)
                assert self._table is not None
                return read(self._table)

    def submit(self, submit: Callable[[Session, History], int], *, queue: bool) -> int:
        """The policies hear at once of a session's first job, and of the others as it closes."""
        with self._turn():
            if self._queues is not queue:
                self.close()
                opening = submitting(self.directory, queue, "queue=True")
                session = self._opened.enter_context(opening)
                self._keep(session, _identity(session.epoch))
                self._queues, self._history = queue, History(session)
            assert isinstance(self._table, Session)
            job = submit(self._table, self._history)
            if self._has_submitted:
                self._unheard = job
            else:
                self._has_submitted = True
                mention_queued(self._table, job, say, quiet=True)
            return job

    def close(self) -> None:
        self._forget_if_forked()
        with self._lock:
            table, unheard, opened = self._table, self._unheard, self._opened
            self._reset()
            with opened:
                if isinstance(table, Session) and unheard is not None:
                    mention_queued(table, unheard, say, quiet=True)

    def _reset(self) -> None:
        self._opened, self._table, self._queues = ExitStack(), None, None
        self._has_submitted, self._unheard = False, None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self._forget_if_forked()
        with self._lock:
            if time.monotonic() - self._used_at > TRUSTED_S and self._is_outdated():
                self.close()
            try:
                yield
            except ClusterError:
                self._unheard = None
                self.close()
                raise
            finally:
                self._used_at = time.monotonic()

    def _is_outdated(self) -> bool:
        table = self._table
        if table is None:
            return False
        is_stopping = isinstance(table, Session) and table.epoch.is_ordered_to_stop()
        return is_stopping or _identity(self.directory.newest()) != self._epoch

    def _keep(self, table: Table, epoch: object) -> None:
        self._table, self._epoch = table, epoch
        expire = partial(self._expire, table)
        timer = threading.Timer(SESSION_S if isinstance(table, Session) else SNAPSHOT_S, expire)
        timer.name, timer.daemon = "matrix-client", True
        self._opened.callback(timer.cancel)
        self._opened.callback(atexit.unregister, atexit.register(expire))
        timer.start()

    def _expire(self, table: Table) -> None:
        self._forget_if_forked()
        with self._lock:
            if self._table is table:
                try:
                    self.close()
                except (ClusterError, OSError) as error:
                    say(str(error))

    def _forget_if_forked(self) -> None:
        """The session is the parent's to close, and its thread has not been copied."""
        if self._pid != os.getpid():
            _inherited.append(self._opened)
            self._pid, self._lock = os.getpid(), threading.RLock()
            self._reset()


def _identity(epoch: Epoch | None) -> object:
    """Its number is not enough, as a directory that is made afresh counts from 1 again."""
    with suppress(FileNotFoundError):
        return epoch and (epoch.number, epoch.settings_file.stat().st_mtime_ns)
    return None


_inherited: list[ExitStack] = []
"""If these were collected, they would close what the parent process still uses."""
