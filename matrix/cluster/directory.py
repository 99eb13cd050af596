"""The cluster directory.

format            the version of this layout and of the records in the stores
key               admits nodes and clients
epochs/N/         one life of the cluster: settings, views, and each node's store, log and heartbeat
events/N/         each node's event log in the latest epochs, for `matrix story`
output/JOB/       task output too large to travel with its result
values/JOB/       the large arguments and results of an executor, or of a durable job
policies/NAME     an empty file for each policy, so that commands know of it with no table
allocations/      the output of each batch job that a policy has submitted
reserve           empty space, which `matrix forget` and `matrix cancel` use on a full disk
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from matrix.daemon.epoch import (
    EVENT_EPOCHS,
    FORMAT,
    STARTER,
    Epoch,
    epochs_with_events,
    events_of,
    jobs_with_values,
    values_of,
)
from matrix.daemon.files import names_in, save, scratch_for, sync
from matrix.daemon.heartbeat import Heartbeat
from matrix.model.errors import ClusterError
from zht.keys import Key

_DRAFT, _DISCARDED = "draft-", "discarded-"
_DELETED_AT_ONCE = 16


class Directory(Struct, frozen=True):
    path: Path
    keeps_reserve: bool = True
    """False while this process needs the reserve's space."""

    @classmethod
    def find(cls, given: str | os.PathLike[str] | None = None) -> "Directory":
        return cls(Path(given or os.environ.get("MATRIX_DIR") or ".matrix").absolute())

    def create(self) -> None:
        """Make the directory if need be, private to its owner. Many may do so at once."""
        if not self.path.is_dir():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._refuse_foreign()
        # Listed before its mode is read: another creator makes it private before filling it.
        names = os.listdir(self.path)
        if stat.S_IMODE(self.path.stat().st_mode) & 0o077:
            if names and "format" not in names:
                raise ClusterError(
                    f"{self.path} holds other files, and a cluster directory must be private. "
                    f"Give it one of its own, such as --dir {self.path / '.matrix'}."
                )
            self.path.chmod(0o700)
        if not {"format", "key", "epochs"} <= set(names):
            self._create_once("format", lambda path: path.write_text(f"{FORMAT}\n"))
            self._create_once("key", Key.generate().save)
            (self.path / "epochs").mkdir(exist_ok=True)
            sync(self.path)

    def upgrade(self) -> None:
        """From now on, releases that read only earlier formats refuse the directory."""
        if int((self.path / "format").read_bytes()) < FORMAT:
            save(self.path / "format", b"%d\n" % FORMAT, durable=True)

    def _create_once(self, name: str, write: Callable[[Path], object]) -> None:
        """The file appears whole, and of several writers the first wins."""
        if not (path := self.path / name).exists():
            with scratch_for(path) as scratch, contextlib.suppress(FileExistsError):
                write(scratch)
                sync(scratch)
                os.link(scratch, path)

    def _refuse_foreign(self) -> None:
        """The directory's owner would get our commands and our environment."""
        if self.path.stat().st_uid != os.geteuid():
            raise ClusterError(f"{self.path} belongs to another user. Choose your own with --dir.")

    def key(self) -> Key:
        self._refuse_foreign()
        try:
            return Key.load(self.path / "key")
        except ValueError as error:
            raise ClusterError(
                f"{error}. With the cluster down, delete it to get a new one."
            ) from error

    @property
    def reserve(self) -> Path:
        return self.path / "reserve"

    @property
    def has_policy(self) -> bool:
        return bool(names_in(self.path / "policies"))

    def policy_mark(self, name: str) -> Path:
        """It is made before the policy's record, and deleted after it."""
        return self.path / "policies" / name

    def allocation_log(self, batch_job: str) -> Path:
        return self.path / "allocations" / f"{batch_job}.log"

    def output(self, job: int) -> Path:
        return self.path / "output" / str(job)

    def values(self, job: int) -> Path:
        return values_of(self.path, job)

    def epochs(self) -> list[Epoch]:
        """Newest first."""
        try:
            found = (self.path / "format").read_text().strip()
            names = os.listdir(self.path / "epochs")
        except (FileNotFoundError, NotADirectoryError):
            return []
        if found not in map(str, range(1, FORMAT + 1)):
            raise ClusterError(
                f"{self.path} has format {found}, and this release reads formats up to {FORMAT}. "
                "Use the release that wrote it, or a later one."
            )
        numbers = sorted((int(name) for name in names if name.isdecimal()), reverse=True)
        return [Epoch(self.path / "epochs" / str(number)) for number in numbers]

    def newest(self) -> Epoch | None:
        """The only epoch that may be running."""
        return next(iter(self.epochs()), None)

    def bootstrapped(self) -> Epoch | None:
        """The newest epoch that has a view. Its stores are the table."""
        return next((epoch for epoch in self.epochs() if epoch.view()), None)

    def create_epoch(self, after: Epoch | None) -> Epoch | None:
        """Make the epoch that follows `after`. None if another process has made it first."""
        import shutil
        import tempfile

        epochs = self.path / "epochs"
        epoch = Epoch(epochs / str(after.number + 1 if after else 1))
        # It appears with our heartbeat in it, so nobody can take it for one that has stopped.
        draft = Epoch(Path(tempfile.mkdtemp(dir=epochs, prefix=_DRAFT)))
        try:
            draft.save_heartbeat(STARTER, Heartbeat.of_this_process())
            draft.path.rename(epoch.path)
        except OSError as error:
            shutil.rmtree(draft.path, ignore_errors=True)
            # Another starter has taken the name, or has deleted our draft.
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                return None
            raise
        if epoch.is_superseded():  # The name was free because its epoch has come and gone.
            _discard(epoch.path)
            return None
        sync(epochs)
        return epoch

    def sweep(self, ours: Epoch, *, keep: Epoch | None = None) -> None:
        """Delete the epochs before ours, and what interrupted starts and sweeps have left."""
        for path in list(ours.path.parent.iterdir()):
            is_earlier = path.name.isdecimal() and int(path.name) < ours.number
            if (is_earlier and Epoch(path) != keep) or path.name.startswith((_DRAFT, _DISCARDED)):
                _discard(path)

    def jobs_with_values(self) -> set[int]:
        return jobs_with_values(self.path)

    def sweep_values(self, ours: Epoch, jobs: set[int]) -> None:
        """Delete the value files of jobs whose executors ended with their clusters."""
        import shutil

        if jobs and not ours.is_superseded():  # Otherwise some may be a later epoch's.
            for job in jobs:
                shutil.rmtree(self.values(job), ignore_errors=True)

    def sweep_events(self, ours: Epoch) -> None:
        import shutil

        if ours.number <= EVENT_EPOCHS:
            return
        for number in epochs_with_events(self.path):
            if number <= ours.number - EVENT_EPOCHS:
                shutil.rmtree(events_of(self.path, number), ignore_errors=True)


def _discard(path: Path) -> None:
    """Renamed first, so that nobody takes half an epoch for a whole one."""
    import shutil
    from concurrent.futures import ThreadPoolExecutor

    discarded = path.with_name(_DISCARDED + os.urandom(4).hex())
    with contextlib.suppress(FileNotFoundError):
        path.rename(discarded)
    # Each node has left files, and each call on a shared file system is a round trip.
    with ThreadPoolExecutor(_DELETED_AT_ONCE) as threads, contextlib.suppress(OSError):
        for name in os.listdir(discarded):
            threads.submit(_delete, discarded / name)
    shutil.rmtree(discarded, ignore_errors=True)


def _delete(path: Path) -> None:
    import shutil

    try:
        path.unlink()
    except IsADirectoryError:
        shutil.rmtree(path, ignore_errors=True)
