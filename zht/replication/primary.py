"""The primary's side of one partition's replication.

One batch is in flight at a time, and writes gather behind it. Copies therefore differ by at most
the keys of their last batches, which each copy stores as its position. In a new view the primary
asks for the positions and rewrites those keys with its own values; no log is kept and no whole
copy is resent.
"""

import heapq
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

from zht import disk
from zht.effects import Effects
from zht.messages import Change, GetPosition, Position, PositionReply, Replicate, Replicated
from zht.view import View

PAGE_BYTES = 128 << 10
MAX_BATCH_BYTES = 8 << 20
MAX_BATCH_CALLBACKS = 1 << 16


class _WriteBatch:
    def __init__(self) -> None:
        self.changes: dict[bytes, bytes | None] = {}
        self.after_commit: list[Callable[[], None]] = []
        self.size = 0
        self.has_lingered = False


class Primary:
    """Create a Primary only once this node's earlier writes to the partition are in `store`.

    A batch that every copy has waits until `may_commit`, and for the next `flush` after that.
    """

    def __init__(
        self,
        effects: Effects,
        store: disk.StoreReader,
        partition: int,
        on_work: Callable[[int], None],
        on_caught_up: Callable[[int, str], None],
        may_commit: Callable[[], bool],
    ) -> None:
        self._effects = effects
        self._store = store
        self.partition = partition
        self._prefix = disk.data_prefix(partition)
        self._on_work = on_work
        self._on_caught_up = on_caught_up
        self._may_commit = may_commit
        self._position = disk.read_position(store, partition)
        self._next_batch = _WriteBatch()
        self._in_flight: _WriteBatch | None = None
        self._awaited: dict[str, GetPosition | Replicate | Literal["own disk"]] = {}
        """Each copy that has yet to answer, with the message to resend to it."""
        self._resender = effects.clock.timer(self._resend_overdue)
        self._lingering = effects.clock.timer(partial(on_work, partition))

    def on_view(self, view: View) -> None:
        self._view = view
        if self._in_flight is not None:
            self._next_batch.changes = self._in_flight.changes | self._next_batch.changes
            self._next_batch.after_commit[:0] = self._in_flight.after_commit
            self._next_batch.size += self._in_flight.size
            self._in_flight = None
        self._sequence = 0
        self._cursors = dict.fromkeys(view.learners[self.partition], b"")
        """For each learner that is still copying, the key that its next page starts at."""
        self._on_last_page: list[str] = []
        self._positions = {self._position}
        """The copies' distinct positions in a new view. Two or more mean that copies differ."""
        query = GetPosition(view.number, self.partition)
        self._awaited = dict.fromkeys(view.copies[self.partition][1:], query)
        self._resend()
        self._on_work(self.partition)

    def close(self) -> None:
        """Whatever was not committed is abandoned; its callers will ask the next primary."""
        self._resender.cancel()
        self._lingering.cancel()
        self._awaited = {}

    def get(self, key: bytes) -> bytes | None:
        if key in self._next_batch.changes:
            return self._next_batch.changes[key]
        if self._in_flight is not None and key in self._in_flight.changes:
            return self._in_flight.changes[key]
        return self._store.get(self._prefix + key)

    def scan(self, prefix: bytes, start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        recent = (self._in_flight.changes if self._in_flight else {}) | self._next_batch.changes
        fresh = sorted(
            (key, value)
            for key, value in recent.items()
            if value is not None and key.startswith(prefix) and key >= start
        )
        stored = (item for item in self._stored(prefix, start) if item[0] not in recent)
        return heapq.merge(fresh, stored)

    def _stored(self, prefix: bytes, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        for key, value in self._store.scan(self._prefix + prefix, self._prefix + start):
            yield key[len(self._prefix) :], value

    def set(self, key: bytes, value: bytes | None) -> None:
        self._next_batch.changes[key] = value
        self._next_batch.size += len(key) + len(value or b"")
        self._on_work(self.partition)

    def after_commit(self, then: Callable[[], None]) -> None:
        """Run `then` once every copy has what is visible now, and has confirmed us as primary."""
        self._next_batch.after_commit.append(then)
        self._on_work(self.partition)

    def linger(self, seconds: float) -> None:
        """Hold the next batch back for so long, as more writes are about to come. Only once."""
        if not self._next_batch.has_lingered:
            self._next_batch.has_lingered = True
            self._lingering.set_within(seconds)

    @property
    def is_full(self) -> bool:
        batch = self._next_batch
        return batch.size >= MAX_BATCH_BYTES or len(batch.after_commit) >= MAX_BATCH_CALLBACKS

    def flush(self) -> None:
        """Send the next batch, unless a copy has yet to answer."""
        if self._awaited:
            return
        if self._in_flight is not None:
            self._commit()
            return
        if self._lingering.is_set:
            return
        if len(self._positions) > 1:
            for key in sorted({key for position in self._positions for key in position.keys}):
                self._next_batch.changes[key] = self.get(key)
        must_store = bool(self._next_batch.changes or self._cursors or len(self._positions) > 1)
        self._positions = set()
        if not (must_store or self._next_batch.after_commit):
            return
        self._in_flight, self._next_batch = self._next_batch, _WriteBatch()
        self._sequence += 1
        view, sequence = self._view, self._sequence
        changes = list(self._in_flight.changes.items()) if must_store else None
        for name in (*view.copies[self.partition][1:], *view.learners[self.partition]):
            page = self._page(name) if name in self._cursors else None
            self._awaited[name] = Replicate(view.number, self.partition, sequence, changes, page)
        if changes is not None:
            me = self._effects.me.name
            self._awaited[me] = "own disk"
            self._position = Position(view.number, sequence, tuple(self._in_flight.changes))
            self._effects.write(
                disk.batch_writes(self.partition, view.number, sequence, changes),
                then=partial(
                    self.on_replicated, me, Replicated(view.number, self.partition, sequence)
                ),
            )
        if self._awaited:
            self._resend()
        else:
            self._commit()

    def _page(self, learner: str) -> list[Change]:
        page: list[Change] = []
        size = 0
        for key, value in self._stored(b"", self._cursors[learner]):
            if size >= PAGE_BYTES:
                self._cursors[learner] = key
                return page
            page.append((key, value))
            size += len(key) + len(value)
        del self._cursors[learner]
        self._on_last_page.append(learner)
        return page

    def on_position(self, name: str, reply: PositionReply) -> None:
        if isinstance(self._awaited.get(name), GetPosition):
            del self._awaited[name]
            self._positions.add(reply.position)
            self._on_work(self.partition)

    def on_replicated(self, name: str, ack: Replicated) -> None:
        current = (ack.view, ack.sequence) == (self._view.number, self._sequence)
        if current and self._in_flight is not None and name in self._awaited:
            del self._awaited[name]
            if not self._awaited:
                self._commit()

    def _commit(self) -> None:
        assert self._in_flight is not None
        self._resender.cancel()
        if not self._may_commit():
            return
        batch, self._in_flight = self._in_flight, None
        while self._on_last_page:
            self._on_caught_up(self.partition, self._on_last_page.pop())
        for then in batch.after_commit:
            then()
        self._on_work(self.partition)

    def _resend_overdue(self) -> None:
        for name in self._awaited:
            self._effects.note_overdue(name)
        self._resend()

    def _resend(self) -> None:
        for name, message in self._awaited.items():
            if not isinstance(message, str):
                self._effects.send(self._view.by_name[name].address, message)
        if self._awaited:
            self._resender.set(self._effects.timing.resend_s)
