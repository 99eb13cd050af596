"""One job's value files, as its executor and its workers reach them. Every method blocks."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from matrix.client.session import Session
from matrix.daemon.values.folder import delete_values, durable_files_in, sync_value
from matrix.home import keys
from matrix.model.requests import CATALOGUE
from matrix.model.values import ValueFile

if TYPE_CHECKING:
    from matrix.client.remote_values import RemoteValues


class JobFiles:
    """Any thread may call it. Without a shared directory, it needs its session to be open."""

    def __init__(self, session: Session, job: int) -> None:
        self.folder = session.directory.values(job)
        """Where this host has the files, or puts its copies. It may not exist yet."""
        self._session = session
        self._job = job

    @cached_property
    def _remote(self) -> "RemoteValues | None":
        if self._session.settings.is_shared or not self._session.has_our_format:
            return None
        from matrix.client.remote_values import RemoteValues

        return RemoteValues(self._session, self._job)

    @cached_property
    def is_durable(self) -> bool:
        return self._session.get(CATALOGUE, keys.durable(self._job)) is not None

    def hand_out(self) -> None:
        """Before tasks join a durable job: give the nodes the files that earlier epochs have left.

        A start does that only for unfinished jobs. It fails as `persist` does.
        """
        if self._remote:
            began = self._session.epoch.settings_file.stat().st_mtime_ns
            for file in durable_files_in(self.folder):
                # A later one may be half written, and whoever writes it sees to its copies.
                with suppress(FileNotFoundError):
                    if (path := self.folder / file.name).stat().st_mtime_ns <= began:
                        self._remote.push(file, path)

    def persist(self, file: ValueFile) -> None:
        """Make a file that this client has written readable on every node, whichever die.

        Raises OSError if a disk fails, and ClusterError if the nodes do not answer.
        """
        if file.is_durable or not self._remote:
            sync_value(self.folder / file.name)
        if self._remote:
            self._remote.push(file, self.folder / file.name)

    def fetch(self, file: ValueFile) -> Path:
        """Its path, once this host has it. Raises LookupError if it is no longer stored.

        Otherwise it fails as `persist` does.
        """
        path = self.folder / file.name
        if not (path.exists() or (self._remote and self._remote.fetch(file, path))):
            raise LookupError(f"the large value {path} is no longer stored")
        return path

    def remove(self, files: Iterable[ValueFile]) -> None:
        """Every copy goes, but for those on nodes that do not answer."""
        self._remove(list(files))

    def remove_all(self) -> None:
        self._remove(None)

    def _remove(self, files: list[ValueFile] | None) -> None:
        delete_values(self.folder, files)
        if self._remote:
            self._remote.remove(files)
