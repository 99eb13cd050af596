"""A full disk or quota: how it is recognised, and the reserve that lets `forget` run on it."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from matrix.cluster.directory import Directory
from matrix.daemon.epoch import Epoch
from matrix.daemon.files import scratch_for, sync
from matrix.model.errors import ClusterError
from novht.errors import NO_SPACE, lack_of_space

SPARE_BYTES = 8 << 20
"""What a small cluster needs for its stores' logs, besides room to rewrite their contents."""
MAX_RESERVE_BYTES = 64 << 20
_STEP_BYTES = 1 << 20
"""The reserve is left as it is if it is this near to its size."""
_PROBE_BYTES = 256 << 10


class DiskFull(ClusterError):
    """No cluster could start for lack of space."""

    def __init__(self, directory: Directory, cause: str) -> None:
        super().__init__(
            f"no cluster can start in {directory.path}: {cause}. Nothing is lost.\n"
            "Free some space there, or delete a job with `matrix forget JOB`, which works on a "
            "full disk. `matrix status` lists the jobs."
        )
        self.cause = cause


def named_in(log: str) -> str | None:
    """As `lack_of_space`, for another process's error."""
    return next((cause for cause in map(os.strerror, NO_SPACE) if cause in log), None)


def probe(folder: Path) -> str | None:
    """As `lack_of_space`, for a small write. Only a write shows a quota, and on NFS only a sync."""
    try:
        with scratch_for(folder / "probe") as scratch:
            scratch.write_bytes(os.urandom(_PROBE_BYTES))
            sync(scratch)
    except OSError as error:
        return lack_of_space(error)
    return None


def needed_bytes(epoch: Epoch, nodes: Collection[str], limit: float) -> int:
    """Room for copying or compacting all the stores at once, judging by the size of one."""
    total = SPARE_BYTES
    with suppress(OSError), os.scandir(epoch.store(min(nodes))) as files:
        for file in files:
            if (total := total + len(nodes) * file.stat().st_size) >= limit:
                return int(limit)
    return total


def keep_reserve(directory: Directory, epoch: Epoch, nodes: Collection[str]) -> None:
    """Bring the reserve to its size if there is room. It leaves as much space as it takes."""
    if directory.keeps_reserve:
        with suppress(OSError):
            wanted, held = needed_bytes(epoch, nodes, MAX_RESERVE_BYTES), _size(directory.reserve)
            if held > wanted + SPARE_BYTES:
                os.truncate(directory.reserve, wanted)
            elif held < wanted - _STEP_BYTES:
                disk = os.statvfs(directory.path)
                _grow(
                    directory.reserve, held, min(wanted - held, disk.f_bavail * disk.f_frsize // 2)
                )


def _grow(reserve: Path, held: int, extra: int) -> None:
    """Twice as much is taken for a moment, as nothing else shows how near a quota is."""
    with reserve.open("ab", buffering=0) as file:
        while extra >= _PROBE_BYTES:
            try:
                os.posix_fallocate(file.fileno(), held, 2 * extra - _PROBE_BYTES)
                os.fsync(file.fileno())
            except OSError:
                file.truncate(held)
                extra //= 4
            else:
                file.truncate(held + extra)
                return


@contextmanager
def reserve_released(directory: Directory) -> Iterator[Directory]:
    """Yields the directory to work in, where a cluster that starts leaves the space free."""
    # Where no cluster has run, a file of that name is not ours.
    if held := _size(directory.reserve) if directory.epochs() else 0:
        with suppress(OSError):
            directory.reserve.unlink()
    try:
        yield Directory(directory.path, keeps_reserve=False)
    except BaseException:
        # All of it, or each mistyped command would give some of it away to running tasks.
        if held:
            with suppress(OSError), directory.reserve.open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, held)
        raise
    finally:
        with suppress(ClusterError, OSError):
            if (epoch := directory.bootstrapped()) and (view := epoch.view()):
                keep_reserve(directory, epoch, view.by_name)


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return 0
