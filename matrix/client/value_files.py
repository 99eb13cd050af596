"""One job's value files, as its executor and its workers reach them. Every method blocks."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from matrix.client.session import Session
from matrix.daemon.files import sync
from matrix.daemon.values.folder import delete_values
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

    def persist(self, file: ValueFile) -> None:
        """Make a file that this client has written readable on every node, whichever die.

        Raises OSError if a disk fails, and ClusterError if the nodes do not answer.
        """
        if self._remote:
            self._remote.push(file, self.folder / file.name)
        else:
            for path in (self.folder / file.name, self.folder, self.folder.parent):
                sync(path)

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
