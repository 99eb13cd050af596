"""The files of one epoch: one life of a cluster, from its start to its stop."""

import os
import socket
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from msgspec import DecodeError, Struct, json

from matrix.model.errors import ClusterError
from matrix.model.settings import ClusterSettings
from zht.view import View


class Beat(Struct, frozen=True):
    """A process's sign of life, which it rewrites with a higher count every ping."""

    host: str
    machine: str
    """Equal for processes that can see each other's pids."""
    pid: int
    born: int | None
    """Tells the process from a later one with its pid."""
    count: int = 0
    has_stopped: bool = False

    @classmethod
    def of_this_process(cls) -> "Beat":
        return cls(socket.gethostname(), _machine(), os.getpid(), _born(os.getpid()))

    @property
    def is_local(self) -> bool:
        return self.machine == _machine()

    @property
    def process_exists(self) -> bool:
        return self.is_local and _born(self.pid) == self.born


@dataclass(frozen=True)
class Epoch:
    path: Path

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def cluster_dir(self) -> Path:
        return self.path.parent.parent

    @property
    def stop_file(self) -> Path:
        """Stops even the daemons that no message can reach."""
        return self.path / "stop"

    def store(self, node: str) -> Path:
        return self.path / node

    def log(self, node: str) -> Path:
        return self.path / f"{node}.log"

    def is_superseded(self) -> bool:
        """True also if the cluster directory has been deleted."""
        if not self.path.exists():
            return True
        return any(
            name.isdigit() and int(name) > self.number for name in os.listdir(self.path.parent)
        )

    def save_settings(self, settings: ClusterSettings) -> None:
        _save(self.path / "settings.json", settings, sync=True)

    def settings(self) -> ClusterSettings:
        """The defaults, until its starter has saved any."""
        path = self.path / "settings.json"
        return (
            json.decode(path.read_bytes(), type=ClusterSettings)
            if path.exists()
            else ClusterSettings()
        )

    def publish(self, view: View) -> None:
        """No write is acknowledged in a view that is not here, so a restart can trust the last."""
        path = self.path / f"view-{view.number}.json"
        if not path.exists():
            _save(path, view, sync=True)

    def view(self) -> View | None:
        """The last one. None until the stores have been seeded."""
        numbers = [int(path.stem.removeprefix("view-")) for path in self.path.glob("view-*.json")]
        if not numbers:
            return None
        path = self.path / f"view-{max(numbers)}.json"
        try:
            return json.decode(path.read_bytes(), type=View)
        except FileNotFoundError:  # The next epoch has replaced this one.
            return None
        except DecodeError as error:
            raise ClusterError(f"{path} is damaged: {error}") from error

    def save_beat(self, name: str, beat: Beat) -> None:
        _save(self.path / f"{name}.beat", beat, sync=False)

    def beats(self) -> dict[str, Beat]:
        found = {}
        for path in sorted(self.path.glob("*.beat")):
            try:
                found[path.stem] = json.decode(path.read_bytes(), type=Beat)
            except (FileNotFoundError, DecodeError):
                continue  # Beats are not synced, so a host that crashed may leave an empty one.
        return found


def _save(path: Path, record: object, *, sync: bool) -> None:
    """Readers see the old content or the new."""
    scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with scratch.open("wb") as file:
            file.write(json.encode(record))
            if sync:
                file.flush()
                os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    if sync:
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


@cache
def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"


def _born(pid: int) -> int | None:
    """When a process started, in clock ticks; None if it has exited."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in (b"Z", b"X") else int(fields[18])
