"""The files of one epoch: one life of a cluster, from its start to its stop."""

import errno
import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from matrix.daemon.files import names_in, save, sync
from matrix.daemon.heartbeat import Heartbeat
from matrix.daemon.views import ViewFiles
from matrix.model.errors import ClusterError
from matrix.model.settings import ClusterSettings
from zht.view import View

FORMAT = 2
"""The version of the cluster directory's layout, and of the records in its stores."""
STARTER = "starter"
"""The name of the heartbeat of the process that starts an epoch.

One that starts a later pilot has this name, a hyphen, and the name of the pilot's first node.
"""
EVENT_EPOCHS = 16
"""So many of the latest epochs keep their event logs."""

_ERROR = re.compile(r"^matrix: (.*)", re.MULTILINE)


class PrivatePart(Struct, frozen=True):
    """Where a node that does not see the cluster directory keeps its files."""

    host: str
    """The host's name, as ssh takes it."""
    part: str


class Epoch(Struct, frozen=True):
    path: Path

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def cluster_dir(self) -> Path:
        return self.path.parent.parent

    def within(self, cluster_dir: Path) -> "Epoch":
        """The same epoch in another cluster directory, such as a private part."""
        return Epoch(cluster_dir / self.path.relative_to(self.cluster_dir))

    @property
    def settings_file(self) -> Path:
        return self.path / "settings.json"

    def handshake_files(self, starter: str, host: str) -> tuple[Path, Path]:
        """The files that a starting daemon reads and writes, if it has no standard streams."""
        return self.path / f"{starter}-{host}.in", self.path / f"{starter}-{host}.out"

    def store(self, node: str) -> Path:
        return self.path / node

    def log(self, node: str) -> Path:
        return self.path / f"{node}.log"

    def logged_errors(self, nodes: Container[str] | None = None) -> list[str]:
        """The errors in the logs of daemons that stopped on one: of all, or of these `nodes`."""
        errors = []
        for name in sorted(names_in(self.path)):
            if (log := self.path / name).suffix == ".log" and (nodes is None or log.stem in nodes):
                with suppress(FileNotFoundError):
                    text = log.read_text(errors="replace")
                    errors += _ERROR.findall(text)
                    if "Traceback" in text:
                        errors.append(f"node {log.stem} crashed: see {log}")
        return list(dict.fromkeys(errors))

    def order_stop(self) -> None:
        """Stops even the daemons that no message can reach. On a full disk it does nothing."""
        with suppress(OSError):
            (self.path / "stop").touch()

    def is_ordered_to_stop(self) -> bool:
        return (self.path / "stop").exists()

    def mark_cut_off(self) -> None:
        """Record that the next `order_stop` is given because the allocation is ending."""
        with suppress(OSError):
            (self.path / "cut-off").touch()

    def was_cut_off(self) -> bool:
        """Whether a signal or the allocation's end stopped the nodes, as opposed to the user."""
        if self.is_ordered_to_stop():
            return (self.path / "cut-off").exists()
        members = view.by_name if (view := self.view()) else {}
        return any(
            heartbeat.is_cut_off for name, heartbeat in self.heartbeats().items() if name in members
        )

    def mark_as_part(self) -> None:
        save(self.path / "part", b"", durable=True)

    @property
    def is_part(self) -> bool:
        """This is the private part of one node, and has no files of the others."""
        return (self.path / "part").exists()

    def save_private_part(self, name: str, part: PrivatePart) -> None:
        save(self.path / f"{name}.away", json.encode(part), durable=True)

    def forget_private_part(self, name: str) -> None:
        (self.path / f"{name}.away").unlink()
        sync(self.path)

    def private_parts(self) -> dict[str, PrivatePart]:
        """By node, the private parts that have not been fetched."""
        found = {}
        for file in sorted(names_in(self.path)):
            if (name := file.removesuffix(".away")) != file:
                with suppress(FileNotFoundError):
                    found[name] = json.decode((self.path / file).read_bytes(), type=PrivatePart)
        return found

    def is_superseded(self) -> bool:
        """Whether there is a newer epoch, or the cluster directory has been deleted."""
        numbers = [int(name) for name in names_in(self.path.parent) if name.isdecimal()]
        return max(numbers, default=None) != self.number

    def check_not_superseded(self) -> None:
        if self.is_superseded():
            raise ClusterError(f"{self.cluster_dir} was moved or deleted, or has a newer cluster")

    def save_settings(self, settings: ClusterSettings) -> None:
        made_in = str(self.path.resolve()), self.path.stat().st_ino
        save(self.settings_file, json.encode(replace(settings, made_in=made_in)), durable=True)

    def copied_from(self, settings: ClusterSettings) -> Path | None:
        """The cluster directory that this epoch's daemons use, if this is a copy of it."""
        if settings.made_in is None:
            return None
        path, inode = settings.made_in
        try:
            is_original = self.path.samefile(path)
        except OSError:  # It has been moved, or this host mounts it elsewhere.
            is_original = self.path.stat().st_ino == inode
        return None if is_original or self.is_part else Epoch(Path(path)).cluster_dir

    def settings(self) -> ClusterSettings:
        """The defaults, until the starter has saved the settings."""
        path = self.settings_file
        try:
            return json.decode(path.read_bytes(), type=ClusterSettings)
        except FileNotFoundError:
            return ClusterSettings()
        except DecodeError as error:
            raise ClusterError(
                f"{path} is damaged: {error}. With the cluster down, delete it."
            ) from error

    @property
    def views(self) -> ViewFiles:
        return ViewFiles(self.path)

    def publish(self, view: View) -> None:
        """No write is acknowledged in an unsaved view, so a restart can trust the last."""
        self.views.publish(view)

    def view(self, after: int = 0) -> View | None:
        """The last view, if it is later than `after`. None until the stores have been seeded."""
        return self.views.last(after)

    def heartbeat_file(self, name: str) -> Path:
        return self.path / f"{name}.beat"

    def save_heartbeat(self, name: str, heartbeat: Heartbeat) -> None:
        save(self.heartbeat_file(name), json.encode(heartbeat), durable=False)

    def heartbeats(self) -> dict[str, Heartbeat]:
        # The starter first. It stops only once its daemons have heartbeats, so either we find it
        # alive or we list theirs.
        found = {STARTER: self.heartbeat(STARTER)}
        # Private parts next: a node's own heartbeat is fetched before its part is forgotten.
        private = {
            name: Heartbeat.of_private_part(part.host)
            for name, part in self.private_parts().items()
        }
        for file in sorted(names_in(self.path)):
            if (name := file.removesuffix(".beat")) not in (file, STARTER):
                found[name] = self.heartbeat(name)
        return {
            name: heartbeat
            for name, heartbeat in (found | private).items()
            if heartbeat is not None
        }

    def heartbeat(self, name: str) -> Heartbeat | None:
        try:
            return json.decode(self.heartbeat_file(name).read_bytes(), type=Heartbeat)
        except (FileNotFoundError, DecodeError):
            return None  # Heartbeats are not synced, so a host that crashed may leave an empty one.
        except OSError as error:
            if error.errno == errno.ESTALE:  # On NFS, its writer has replaced it as we read.
                return self.heartbeat(name)
            raise


def jobs_with_values(cluster_dir: Path) -> set[int]:
    return {int(name) for name in names_in(cluster_dir / "values") if name.isdecimal()}


def values_of(cluster_dir: Path, job: int) -> Path:
    """The folder of a job's value files."""
    return cluster_dir / "values" / str(job)


def events_of(cluster_dir: Path, epoch: int) -> Path:
    """The folder of an epoch's event logs. It is outside the epoch's own, and outlives that."""
    return cluster_dir / "events" / str(epoch)


def epochs_with_events(cluster_dir: Path) -> list[int]:
    """Newest first."""
    names = names_in(cluster_dir / "events")
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)
