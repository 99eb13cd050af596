"""The cluster directory.

format            the version of this layout and of the records in the stores
key               admits nodes and clients
epochs/N/         one life of the cluster: settings, views, and each node's store, log and beat
output/JOB/       task output too large to travel with its result
"""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from matrix.daemon.epoch import Beat, Epoch
from matrix.model.errors import ClusterError
from zht.effects import Timing
from zht.keys import Key

FORMAT = 1
STARTER = "starter"
"""The name under which the process that starts an epoch beats."""
POLL_S = 0.02


@dataclass(frozen=True)
class Directory:
    path: Path

    @classmethod
    def find(cls, given: str | os.PathLike[str] | None = None) -> "Directory":
        return cls(Path(given or os.environ.get("MATRIX_DIR") or ".matrix").absolute())

    def create(self) -> None:
        """Make the directory if need be, private to its owner. Many may do so at once."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = self.path.stat()
        if found.st_uid != os.geteuid():
            raise ClusterError(f"{self.path} belongs to another user. Choose your own with --dir.")
        if stat.S_IMODE(found.st_mode) & 0o077:
            if not (self.path / "format").exists() and any(self.path.iterdir()):
                raise ClusterError(
                    f"{self.path} holds other files, and a cluster directory must be private. "
                    f"Give it one of its own, such as --dir {self.path / '.matrix'}."
                )
            self.path.chmod(0o700)
        if not (self.path / "key").exists():
            with tempfile.TemporaryDirectory(dir=self.path) as scratch:
                Path(scratch, "format").write_text(f"{FORMAT}\n")
                Key.generate().save(Path(scratch, "key"))
                for name in ("format", "key"):
                    with contextlib.suppress(FileExistsError):
                        os.link(Path(scratch, name), self.path / name)
        (self.path / "epochs").mkdir(exist_ok=True)

    def key(self) -> Key:
        try:
            return Key.load(self.path / "key")
        except ValueError as error:
            raise ClusterError(
                f"{error}. With the cluster down, delete it to get a new one."
            ) from error

    def output(self, job: int) -> Path:
        return self.path / "output" / str(job)

    def epochs(self) -> list[Epoch]:
        """Newest first."""
        try:
            found = (self.path / "format").read_text().strip()
            names = os.listdir(self.path / "epochs")
        except (FileNotFoundError, NotADirectoryError):
            return []
        if found != str(FORMAT):
            raise ClusterError(
                f"{self.path} has format {found}, and this release reads format {FORMAT}. "
                "Use the release that wrote it, or a later one."
            )
        numbers = sorted((int(name) for name in names if name.isdigit()), reverse=True)
        return [Epoch(self.path / "epochs" / str(number)) for number in numbers]

    def founded(self) -> Epoch | None:
        """The newest epoch that has a view, and so holds the table."""
        return next((epoch for epoch in self.epochs() if epoch.view()), None)

    def claim(self, after: Epoch | None) -> Epoch | None:
        """Make the next epoch, unless another process has."""
        epochs = self.path / "epochs"
        epoch = Epoch(epochs / str(after.number + 1 if after else 1))
        # It appears with our beat in it, so nobody can take it for one that has stopped.
        draft = Epoch(Path(tempfile.mkdtemp(dir=epochs, prefix="draft-")))
        draft.save_beat(STARTER, Beat.of_this_process())
        try:
            draft.path.rename(epoch.path)
        except OSError as error:
            shutil.rmtree(draft.path)
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return None
            raise
        if epoch.is_superseded():
            shutil.rmtree(epoch.path, ignore_errors=True)
            return None
        return epoch


def living(epoch: Epoch) -> dict[str, Beat]:
    """The epoch's processes that may be alive, as far as one look can tell."""
    return {
        name: beat
        for name, beat in epoch.beats().items()
        if not beat.has_stopped and (beat.process_exists or not beat.is_local)
    }


def is_alive(epoch: Epoch) -> bool:
    """Unreachable is not down: a process on another host is dead only after a lease of silence."""
    before = living(epoch)
    if not before or any(beat.is_local for beat in before.values()):
        return bool(before)
    deadline = time.monotonic() + Timing(epoch.settings().lease_s).silence_s
    while time.monotonic() < deadline:
        time.sleep(POLL_S)
        if (now := living(epoch)) != before:
            return bool(now)
    return False
