"""One job's value files, as its executor and its workers reach them. Every method blocks."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from matrix.client.session import Session
from matrix.daemon.files import sync
from matrix.model.values import ValueFile


class JobFiles:
    def __init__(self, session: Session, job: int) -> None:
        self.folder = session.directory.values(job)
        """Where this host has the files, or puts its copies. It may not exist yet."""

    def persist(self, file: ValueFile) -> None:
        """Make a file that this client has written readable on every node, whichever die."""
        for path in (self.folder / file.name, self.folder, self.folder.parent):
            sync(path)

    def fetch(self, file: ValueFile) -> Path:
        """Its path, once this host has it. Raises LookupError if it is no longer stored."""
        if not (path := self.folder / file.name).exists():
            raise LookupError(f"the large value {path} is no longer stored")
        return path

    def remove(self, files: Iterable[ValueFile]) -> None:
        for file in files:
            (self.folder / file.name).unlink(missing_ok=True)

    def remove_all(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
