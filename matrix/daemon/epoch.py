"""The files of one epoch: one life of a cluster, from its start to its stop."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import DecodeError, json

from matrix.daemon.beat import Beat
from matrix.daemon.files import names_in, save, sync
from matrix.model.errors import ClusterError
from matrix.model.settings import ClusterSettings
from zht.view import View

STARTER = "starter"
"""The name under which the process that starts an epoch beats."""
VIEWS_KEPT = 8
"""Only the last is read. With more, a listing that races with a change still finds one."""

_VIEW = re.compile(r"view-(\d+)\.json")
_COMPLAINT = re.compile(r"^matrix: (.*)", re.MULTILINE)


@dataclass(frozen=True)
class Epoch:
    path: Path

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def cluster_dir(self) -> Path:
        return self.path.parent.parent

    def store(self, node: str) -> Path:
        return self.path / node

    def log(self, node: str) -> Path:
        return self.path / f"{node}.log"

    def complaints(self) -> list[str]:
        """What the daemons that stopped on an error said."""
        said = []
        for name in sorted(names_in(self.path)):
            if (log := self.path / name).suffix == ".log":
                with suppress(FileNotFoundError):
                    text = log.read_text(errors="replace")
                    said += _COMPLAINT.findall(text)
                    if "Traceback" in text:
                        said.append(f"node {log.stem} crashed: see {log}")
        return list(dict.fromkeys(said))

    def order_stop(self) -> None:
        """Stops even the daemons that no message can reach. A full disk leaves only messages."""
        with suppress(OSError):
            (self.path / "stop").touch()

    def is_ordered_to_stop(self) -> bool:
        return (self.path / "stop").exists()

    def is_superseded(self) -> bool:
        """True also if the cluster directory has been deleted."""
        numbers = [int(name) for name in names_in(self.path.parent) if name.isdecimal()]
        return max(numbers, default=None) != self.number

    def save_settings(self, settings: ClusterSettings) -> None:
        save(self.path / "settings.json", json.encode(settings), durable=True)

    def settings(self) -> ClusterSettings:
        """The defaults, until its starter has saved any."""
        path = self.path / "settings.json"
        try:
            return json.decode(path.read_bytes(), type=ClusterSettings)
        except FileNotFoundError:
            return ClusterSettings()
        except DecodeError as error:
            raise ClusterError(
                f"{path} is damaged: {error}. With the cluster down, delete it."
            ) from error

    def publish(self, view: View) -> None:
        """No write is acknowledged in a view that is not here, so a restart can trust the last."""
        if self._view_file(view.number).exists():
            sync(self.path)  # The node that put it there may not have got that far.
            return
        save(self._view_file(view.number), json.encode(view), durable=True)
        for number in self._view_numbers()[:-VIEWS_KEPT]:
            self._view_file(number).unlink(missing_ok=True)

    def view(self, after: int = 0) -> View | None:
        """The last one, if it is later than `after`. None until the stores have been seeded."""
        while (numbers := self._view_numbers()) and numbers[-1] > after:
            path = self._view_file(numbers[-1])
            try:
                return json.decode(path.read_bytes(), type=View)
            except FileNotFoundError:
                continue  # Later views, or the next epoch, have replaced it since the listing.
            except DecodeError as error:
                raise ClusterError(f"{path} is damaged: {error}") from error
        return None

    def _view_file(self, number: int) -> Path:
        return self.path / f"view-{number}.json"

    def _view_numbers(self) -> list[int]:
        matches = map(_VIEW.fullmatch, names_in(self.path))
        return sorted(int(match[1]) for match in matches if match)

    def save_beat(self, name: str, beat: Beat) -> None:
        save(self.path / f"{name}.beat", json.encode(beat), durable=False)

    def beats(self) -> dict[str, Beat]:
        # The starter first. It stops only once its daemons beat, so we find it alive or list them.
        found = {STARTER: self._beat(STARTER)}
        for file in sorted(names_in(self.path)):
            if (name := file.removesuffix(".beat")) not in (file, STARTER):
                found[name] = self._beat(name)
        return {name: beat for name, beat in found.items() if beat is not None}

    def _beat(self, name: str) -> Beat | None:
        try:
            return json.decode((self.path / f"{name}.beat").read_bytes(), type=Beat)
        except (FileNotFoundError, DecodeError):
            return None  # Beats are not synced, so a host that crashed may leave an empty one.
