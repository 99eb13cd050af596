"""Deletes an executor's blobs and value files once nothing refers to them."""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from queue import Empty, SimpleQueue

from matrix.futures.wire import Stored

LINGER_S = 2.0
"""How long an argument outlives its last call, as the next call may well take it again."""
_MOST_ALIKE = 4
"""How many of the things with one key can be found: the latest."""


class Handle:
    """A blob or a file is kept for as long as a handle of it exists."""

    __slots__ = ("_release", "stored")

    def __init__(self, stored: Stored, release: Callable[[Stored], None]) -> None:
        self.stored = stored
        self._release = release

    def __del__(self) -> None:
        self._release(self.stored)


class Sweeper:
    """Counts handles. Its own thread deletes, all that has gathered at a time.

    No name is used twice, and what is being deleted cannot be found, so nothing races with that.
    """

    def __init__(self, remove: Callable[[list[Stored]], None]) -> None:
        self._remove = remove
        self._released: SimpleQueue[Stored | threading.Event | None] = SimpleQueue()
        """Safe in a finalizer. An event asks for a sweep of all that lingers, and None to stop."""
        self._lock = threading.Lock()
        self._handles = Counter[Stored]()
        self._keys: dict[Stored, Hashable] = {}
        self._by_key: dict[Hashable, list[Stored]] = {}
        self._lingering = OrderedDict[Stored, float]()
        """Until when, soonest first."""
        self._lingering_bytes = self._most_lingering_bytes = 0
        self._thread = threading.Thread(target=self._run, name="matrix-sweeper", daemon=True)
        self._thread.start()

    def hold(self, stored: Stored, key: Hashable = None) -> Handle:
        """With a `key` it can be found, and so it lingers after its last handle."""
        with self._lock:
            if key is not None:
                self._keys[stored] = key
                self._by_key[key] = [stored, *self._by_key.get(key, ())][:_MOST_ALIKE]
            return self._hold(stored)

    def find(self, key: Hashable) -> list[Handle]:
        with self._lock:
            return list(map(self._hold, self._by_key.get(key, ())))

    def let_linger(self, size: int) -> None:
        """From now on, at least this many bytes may linger."""
        self._most_lingering_bytes = max(self._most_lingering_bytes, size)

    def sweep(self) -> None:
        """Returns once everything that has no handle is deleted."""
        self._released.put(swept := threading.Event())
        while not swept.wait(LINGER_S) and self._thread.is_alive():
            pass

    def stop(self) -> None:
        self._released.put(None)
        self._thread.join()

    def _hold(self, stored: Stored) -> Handle:
        self._end_lingering(stored)
        self._handles[stored] += 1
        return Handle(stored, self._released.put)

    def _run(self) -> None:
        while None not in (news := self._take_news()):
            waiting = [each for each in news if isinstance(each, threading.Event)]
            with self._lock:
                unused = [one for one in news if isinstance(one, Stored) and self._release(one)]
                unused += self._expire(everything=bool(waiting))
            if unused:
                self._remove(unused)
            for swept in waiting:
                swept.set()

    def _take_news(self) -> list[Stored | threading.Event | None]:
        with self._lock:
            due = next(iter(self._lingering.values()), None)
        try:
            first = self._released.get(timeout=due and max(0, due - time.monotonic()))
        except Empty:
            return []
        return [first, *(self._released.get() for _ in range(self._released.qsize()))]

    def _release(self, stored: Stored) -> bool:
        """Returns whether to delete it now."""
        self._handles[stored] -= 1
        if self._handles[stored]:
            return False
        del self._handles[stored]
        if stored not in self._keys:
            return True
        self._lingering[stored] = time.monotonic() + LINGER_S
        self._lingering_bytes += stored.size
        return False

    def _expire(self, *, everything: bool) -> list[Stored]:
        expired, now = [], time.monotonic()
        while self._lingering:
            stored, due = next(iter(self._lingering.items()))
            if due > now and self._lingering_bytes <= self._most_lingering_bytes and not everything:
                break
            self._end_lingering(stored)
            key = self._keys.pop(stored)
            if others := [other for other in self._by_key.pop(key, ()) if other != stored]:
                self._by_key[key] = others
            expired.append(stored)
        return expired

    def _end_lingering(self, stored: Stored) -> None:
        if self._lingering.pop(stored, None) is not None:
            self._lingering_bytes -= stored.size
