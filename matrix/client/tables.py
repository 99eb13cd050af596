"""Opens a directory's table, whether or not its cluster is up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import TypeVar

from matrix.client import access
from matrix.client.query.jobs import find_job
from matrix.client.query.reader import Forgotten, JobReader, Table
from matrix.client.session import Session
from matrix.cluster.diagnosis import Stopped
from matrix.cluster.directory import Directory
from matrix.model.errors import ClusterError
from matrix.model.records import Summary
from matrix.model.requests import Request

T = TypeVar("T")


@contextmanager
def open_table(directory: Directory) -> Iterator[Table]:
    while True:
        with access.open_session(directory) as session:
            if session is not None:
                yield session
                return
        if (epoch := directory.bootstrapped()) is None:
            raise ClusterError(
                f"no cluster has run in {directory.path}. --dir names another directory."
            )
        from matrix.cluster.recovery.snapshot import Snapshot

        with ExitStack() as opened:
            # A cluster that starts just now deletes these stores, and its own are not at rest.
            try:
                snapshot = opened.enter_context(Snapshot(epoch))
            except (ClusterError, OSError):
                if directory.bootstrapped() == epoch:
                    raise
                continue
            if not snapshot.problems or directory.bootstrapped() == epoch:
                yield snapshot
                return


def read_table(directory: Directory, read: Callable[[Table], T]) -> T:
    def open_and_read() -> T:
        with open_table(directory) as table:
            return read(table)

    return read_until_whole(open_and_read)


def read_until_whole(read: Callable[[], T]) -> T:
    """Reads again if the cluster stops meanwhile, as it does whenever its last allocation ends.

    It also does if a job is forgotten meanwhile, which must not fail a listing of the others.
    """
    forgotten: set[int] = set()
    while True:
        try:
            with suppress(Stopped):
                return read()
        except Forgotten as error:
            if error.job in forgotten:
                raise
            forgotten.add(error.job)


def current_summary(table: Table, reader: JobReader) -> Summary:
    return reader.summary() if isinstance(table, Session) else reader.recount()


@contextmanager
def reopening_table(table: Table) -> Iterator[Table]:
    """One that is opened again, from the stores if need be, when the cluster stops."""
    with ExitStack() as opened:
        yield (
            ReopeningTable(table.directory, table, opened) if isinstance(table, Session) else table
        )


@contextmanager
def reopening_reader(session: Session, reader: JobReader) -> Iterator[JobReader]:
    """A temporary cluster does not wait for a suspended client, which has output to print."""
    with reopening_table(session) as table:
        yield JobReader(table, reader.job)


def open_job(table: Table, job: str) -> AbstractContextManager[JobReader]:
    """Finds the job, and returns a reader that still works after the cluster has stopped."""
    reader = find_job(table, job)
    return reopening_reader(table, reader) if isinstance(table, Session) else nullcontext(reader)


class ReopeningTable:
    """When its cluster stops, it goes on in whatever table the directory then has."""

    def __init__(self, directory: Directory, table: Table, opened: ExitStack) -> None:
        self.directory = directory
        self.table = table
        self.partitions = table.partitions
        self._opened = opened

    def get(self, partition: int, key: bytes) -> bytes | None:
        while True:
            try:
                return self.table.get(partition, key)
            except Stopped:
                self._reopen()

    def scan(
        self, partition: int, prefix: bytes, start: bytes = b""
    ) -> Iterator[tuple[bytes, bytes]]:
        while True:
            try:
                for key, value in self.table.scan(partition, prefix, start):
                    yield key, value
                    start = key + b"\0"
                return
            except Stopped:
                self._reopen()

    def call_all(self, requests: Sequence[tuple[int, Request[T]]]) -> list[T] | None:
        with suppress(Stopped):
            return self.table.call_all(requests) if isinstance(self.table, Session) else None
        return None

    def _reopen(self) -> None:
        self.table = self._opened.enter_context(open_table(self.directory))
