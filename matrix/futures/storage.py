"""Where one executor's large values are: its blobs in the table, and its files."""

import contextlib
import hashlib

from matrix.client.session import Session
from matrix.client.value_files import JobFiles
from matrix.cluster.directory import Directory
from matrix.futures.blobs import Blobs
from matrix.futures.sweeper import Handle, Sweeper
from matrix.futures.wire import BlobRef, Stored
from matrix.model.errors import ClusterError
from matrix.model.node_requests import Compact
from matrix.model.values import ValueFile

COMPACT_BYTES = 4 << 20
"""A store keeps its size when blobs are deleted. After this many bytes it is asked to shrink."""


def identity_of(directory: Directory) -> str | None:
    """Differs once the directory is deleted and made again, when its jobs count from 1 anew."""
    try:
        return hashlib.sha256(directory.key().public).hexdigest()[:16]
    except (ClusterError, OSError):
        return None


class Storage:
    def __init__(self, session: Session, job: int, *, keeps_values: bool = False) -> None:
        self._kept: list[Handle] | None = [] if keeps_values else None
        self._session = session
        self.directory = session.directory
        self._identity = identity_of(self.directory)
        self.job = job
        self.has_files = session.has_our_format
        self.blobs, self.files = Blobs(session, job), JobFiles(session, job)
        self.sweeper = Sweeper(self._remove)
        self.is_reachable = True
        self._blob_bytes = 0

    @property
    def folder_for_workers(self) -> str | None:
        """As `WorkerSetup` has it."""
        within = self.directory.values(self.job).relative_to(self.directory.path)
        return str(within) if self.has_files else None

    def hold(self, stored: Stored, key: object = None) -> Handle:
        """Take charge of something new. The key is as for `Sweeper.hold`."""
        if isinstance(stored, BlobRef):
            self._blob_bytes += stored.size
        handle = self.sweeper.hold(stored, key)
        if self._kept is not None and key is not None:
            self._kept.append(handle)  # So that it can be found for good.
        return handle

    def remove_files(self) -> None:
        if self.has_files and identity_of(self.directory) == self._identity:
            self.files.remove_all()

    def remove_blobs(self, *, always_compact: bool = False) -> None:
        self.blobs.remove_all()
        if self.has_files and (always_compact or self._blob_bytes >= COMPACT_BYTES):
            self._session.ask_nodes(Compact())

    def _remove(self, unused: list[Stored]) -> None:
        # The link finds and reports a lost cluster, and the close deletes whatever is left.
        with contextlib.suppress(ClusterError, OSError):
            if self.is_reachable and self._kept is None:
                if files := [one for one in unused if isinstance(one, ValueFile)]:
                    self.files.remove(files)
                self.blobs.remove(one for one in unused if isinstance(one, BlobRef))
