"""A node's own calls on its value files, each of which is made on a thread."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

from matrix.daemon.epoch import values_of
from matrix.daemon.files import sync
from matrix.daemon.values.folder import delete_values
from matrix.daemon.values.threads import DaemonThreads, post
from matrix.model.values import Persist, ValueFile

SYNCS_AT_ONCE = 16
"""On a network file system, a sync is mostly a wait for the server."""
DELETIONS_AT_ONCE = 2

OnPersisted = Callable[[dict[str, str]], None]


class ValueDisk:
    def __init__(self, cluster_dir: Path, on_bug: Callable[[Exception], None]) -> None:
        self._cluster_dir = cluster_dir
        self._syncs = DaemonThreads(SYNCS_AT_ONCE, "matrix-sync", on_bug)
        self._deletions = DaemonThreads(DELETIONS_AT_ONCE, "matrix-delete", on_bug)
        self._durable_folder: Path | None = None
        """The latest whose own name is known to be on the disk."""

    def sync(self, order: Persist, then: OnPersisted) -> None:
        """Call it on the loop's thread, where it also answers."""
        loop, folder = asyncio.get_running_loop(), values_of(self._cluster_dir, order.job)
        folders = [folder]
        if folder != self._durable_folder:
            folders += folder.parent, self._cluster_dir
        left = {*folders, *(folder / file.name for file in order.files)}
        errors: dict[str, str] = {}

        def on_synced(path: Path, error: OSError | None) -> None:
            if error is not None:
                names = [file.name for file in order.files] if path in folders else [path.name]
                errors.update(dict.fromkeys(names, f"cannot sync {path}: {error.strerror}"))
            left.remove(path)
            if not left:
                self._durable_folder = None if errors else folder
                then(errors)

        def sync_one(path: Path) -> None:
            try:
                sync(path)
            except OSError as error:
                post(loop, on_synced, path, error)
            else:
                post(loop, on_synced, path, None)

        for path in list(left):
            self._syncs.submit(partial(sync_one, path))

    def delete(self, job: int, files: list[ValueFile] | None) -> None:
        """Any thread may call this. None is all of the job's."""
        self._deletions.submit(partial(delete_values, values_of(self._cluster_dir, job), files))

    def close(self) -> None:
        self._syncs.close()
        self._deletions.close()
