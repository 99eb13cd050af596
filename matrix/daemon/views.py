"""An epoch's views, each in two files: `views/N.json`, and its copy `view-N.json`.

The file in `views` is the *place* of view N. It is created by an atomic link, so the successor of a
view is whatever is put there first: the view that the voters have decided, or a failover. The copy
is all that the first release wrote.
"""

import re
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Struct, json

from matrix.daemon.files import forget_cached, names_in, save, save_once, sync
from matrix.model.errors import ClusterError
from zht.directory import Overruled
from zht.view import View

VIEWS_KEPT = 8
"""Only the last view is read. Keeping more lets a listing that races with a change find one."""

_NAME = re.compile(r"(?:view-)?(\d+)\.json")


class ViewFiles(Struct, frozen=True):
    epoch_dir: Path

    def publish(self, view: View) -> None:
        """Raises Overruled if a failover has the view's place."""
        place, copy = self._files(view.number)
        if not _has_number(place, view.number):
            if self._put(view.number, view):
                self._delete_old(view)
            elif not _has_number(place, view.number):
                latest = self.last_for_certain(view.number - 1)
                if latest is not None and view.number + 1 in latest.failovers:
                    raise Overruled(latest)
        sync(self._places)  # Even if another node put it there, which may not have got this far.
        if not copy.exists():
            save(copy, json.encode(view), durable=False)

    def fail_over(self, view: View) -> View | None:
        """Returns the last view. The place may be free only because its view was deleted."""
        place = view.number - 1
        if self._put(place, view) and max(_numbers_in([self._places]), default=0) == place:
            return view
        return self.last_for_certain(place - 1)

    def first(self) -> View:
        """For a founder. It lists no folder, as thousands of hosts read at once."""
        return json.decode(self._files(1)[0].read_bytes(), type=View)

    def last(self, after: int = 0) -> View | None:
        """From either copy."""
        return self._last_in([self._places, self.epoch_dir], after)

    def last_for_certain(self, after: int) -> View | None:
        """As `last`, but never from what this host has cached, and cheap for a thousand hosts."""
        forget_cached(self._places)
        return self._last_in([self._places], after)

    @property
    def _places(self) -> Path:
        return self.epoch_dir / "views"

    def _files(self, number: int) -> tuple[Path, Path]:
        return self._places / f"{number}.json", self.epoch_dir / f"view-{number}.json"

    def _put(self, number: int, view: View) -> bool:
        place, content = self._files(number)[0], json.encode(view)
        try:
            return save_once(place, content)
        except FileNotFoundError:
            self._places.mkdir(exist_ok=True)
            sync(self.epoch_dir)
            return save_once(place, content)

    def _delete_old(self, view: View) -> None:
        """A failover keeps its place, or a node that was cut off could yet put a view there."""
        for number in _numbers_in([self._places]) if view.number > VIEWS_KEPT else ():
            if number <= view.number - VIEWS_KEPT and number + 1 not in view.failovers:
                for file in reversed(self._files(number)):
                    file.unlink(missing_ok=True)

    def _last_in(self, folders: list[Path], after: int) -> View | None:
        while (number := max(_numbers_in(folders), default=0)) > after:
            damage = None
            for file in self._files(number):
                try:
                    return json.decode(file.read_bytes(), type=View)
                except FileNotFoundError:
                    continue  # Later views, or the next epoch, may have replaced it meanwhile.
                except DecodeError as error:
                    damage = ClusterError(f"{file} is damaged: {error}")
            if damage is not None:
                raise damage
        return None


def _numbers_in(folders: list[Path]) -> list[int]:
    names = (name for folder in folders for name in names_in(folder))
    return [int(match[1]) for match in map(_NAME.fullmatch, names) if match]


def _has_number(file: Path, number: int) -> bool:
    """Reads only the beginning, as every node asks, and a view may be large."""
    wanted = b'{"number":%d,' % number
    with suppress(FileNotFoundError), file.open("rb", buffering=0) as opened:
        return opened.read(len(wanted)) == wanted
    return False
