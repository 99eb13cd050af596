"""The cluster directory of one epoch, and each host's mount of it, which caches and stalls."""

import errno
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from matrix.simulation.fabric.disk import Disk
from matrix.simulation.fabric.world import World
from zht.directory import Overruled, Signs, Snapshots, Unreadable
from zht.view import View


class SimulatedDirectory:
    """`on_view` is called with each view that gets its place."""

    def __init__(self, world: World, on_view: Callable[[View], None]) -> None:
        self.world = world
        self.on_view = on_view
        self.places: dict[int, View] = {}
        self.stores: dict[str, Disk] = {}
        """Those that have not been lost, of the living and of the dead."""
        self.beats: Counter[str] = Counter()
        """Each node's heartbeats with a lease."""
        self.surely_dead: set[str] = set()
        self.cache_s = 0.0
        """For how long, at most, a host goes on seeing a heartbeat that has been replaced."""
        self.failure_rate = 0.0
        """The chance that a call fails, perhaps after it has taken effect."""
        self.trigger: tuple[str, Callable[[str], None]] | None = None
        """Is called once, with the host, after the next call of this name."""

    @property
    def latest(self) -> View:
        return self.places[max(self.places)]

    def put(self, number: int, view: View) -> View:
        """Atomic. Returns the view that has the place."""
        if number not in self.places:
            self.places[number] = view
            self.on_view(view)
        return self.places[number]

    def publish(self, view: View) -> None:
        if self.put(view.number, view).number != view.number:
            raise Overruled(self.latest)


class Mount:
    """One host's `SharedDirectory`. The host decides when a call takes place."""

    def __init__(self, directory: SimulatedDirectory, name: str) -> None:
        self._directory = directory
        self._world = directory.world
        self._name = name
        self._cached: dict[str, tuple[float, int]] = {}
        self.is_full = False

    def look(self, after: int, voters: Sequence[str]) -> tuple[View | None, Signs]:
        signs = self._signs_of_life(voters)
        self._perhaps_fail()
        return self._directory.latest if max(self._directory.places) > after else None, signs

    def fail_over(self, view: View) -> View:
        if self.is_full:
            raise OSError(errno.ENOSPC, "no space")
        self._directory.put(view.number - 1, view)
        self._pull_trigger("fail_over")
        self._perhaps_fail()
        return self._directory.latest

    def _signs_of_life(self, names: Sequence[str]) -> Signs:
        directory, now = self._directory, self._world.now
        for name in names:
            if name not in self._cached or self._cached[name][0] <= now:
                until = now + directory.cache_s * self._world.random.random()
                self._cached[name] = until, directory.beats[name]
        return {n: None if n in directory.surely_dead else self._cached[n][1] for n in names}

    @contextmanager
    def open_stores(self, names: Sequence[str]) -> Iterator[Snapshots]:
        yield {name: self._snapshot(name) for name in names}

    def _snapshot(self, name: str) -> Disk | Unreadable:
        store = self._directory.stores.get(name)
        if store is None or self.happens_to_fail():
            return Unreadable(f"the store of {name} cannot be read")
        self._pull_trigger("open_stores")
        return store.snapshot()

    def happens_to_fail(self) -> bool:
        return self._world.random.random() < self._directory.failure_rate

    def _perhaps_fail(self) -> None:
        if self.happens_to_fail():
            raise OSError(errno.ESTALE, "stale file handle")

    def _pull_trigger(self, call: str) -> None:
        if (trigger := self._directory.trigger) and trigger[0] == call:
            self._directory.trigger = None
            trigger[1](self._name)
