"""What state machines ask their shell to do."""

import math
from collections.abc import Callable, Iterable
from random import Random
from typing import Protocol, TypeVar

from msgspec import Struct

from zht.clock import Clock
from zht.directory import Errand
from zht.disk import Write
from zht.messages import Message, Origin

Output = TypeVar("Output", covariant=True)

Received = list[tuple[Origin, Message]]

MAX_AWAITING_SYNC = 1 << 16


class Timing(Struct, frozen=True):
    lease_s: float = 5.0
    """How long a lease lasts. A dead node is evicted after about 1.3 times this."""
    resend_s: float = 1.0

    @property
    def ping_s(self) -> float:
        return self.lease_s / 5

    @property
    def silence_s(self) -> float:
        """The wait before an eviction: a lease, plus a margin for drift and for killing tasks."""
        return self.lease_s * 1.1


class Effects:
    """A state machine's identity, clock and random numbers, and all that it asks for."""

    def __init__(self, me: Origin, now: float, random: Random, timing: Timing) -> None:
        self.me = me
        self.clock = Clock(now)
        self.random = random
        self.timing = timing
        self._messages: list[tuple[str, Message]] = []
        self._errands: list[Errand] = []
        self._overdue: dict[str, None] = {}
        self._writes: list[Write] = []
        self._after_writes: list[Callable[[], None]] = []
        self._after_sync: list[Callable[[], None]] | None = None
        """The callbacks of the batch that the disk is writing, if there is such a batch."""
        self._disk_changed_at = now
        """When the disk was last given a batch, or finished one."""
        self.settled_at = now
        """When the last whole turn ended."""
        self.blocked_at = -math.inf
        """When the last blocked turn was, which has dropped nearly all that it received."""
        self.blocked_s: float | None = None
        """In a blocked turn, how long the shell's call on the file system has lasted."""
        self.space_error: str | None = None
        """Set while the disk's batch waits for space."""

    @property
    def disk_wait_s(self) -> float:
        if self.blocked_s is not None:
            return self.blocked_s  # The batch may have been synced, and the loop not yet told.
        return 0.0 if self._after_sync is None else self.clock.now - self._disk_changed_at

    @property
    def disk_idle_s(self) -> float:
        return self.clock.now - self._disk_changed_at if self._after_sync is None else 0.0

    @property
    def is_backlogged(self) -> bool:
        """Resent messages have piled up behind a disk that does not answer."""
        return len(self._after_writes) >= MAX_AWAITING_SYNC

    def send(self, address: str, message: Message) -> None:
        self._messages.append((address, message))

    def note_overdue(self, name: str) -> None:
        """Something is being resent to this member, which may therefore be out of reach."""
        self._overdue[name] = None

    def take_overdue(self) -> Iterable[str]:
        overdue, self._overdue = self._overdue, {}
        return overdue

    def run(self, errand: Errand) -> None:
        self._errands.append(errand)

    def take_errands(self) -> list[Errand]:
        errands, self._errands = self._errands, []
        return errands

    def write(self, writes: Iterable[Write], then: Callable[[], None] | None = None) -> None:
        """Store atomically and in order. `then` runs once these and all earlier writes are synced.

        Whatever depends on a write is sent from its `then`: store before send.
        """
        self._writes += writes
        if then is not None:
            self._after_writes.append(then)

    def take_messages(self) -> list[tuple[str, Message]]:
        messages, self._messages = self._messages, []
        return messages

    def take_writes(self) -> list[Write] | None:
        """The next batch for the disk, or None. The shell calls `on_synced` once it is stored.

        The disk has one batch at a time. An empty batch only has callbacks waiting for it.
        """
        if self._after_sync is not None or not (self._writes or self._after_writes):
            return None
        writes, self._writes = self._writes, []
        self._after_sync, self._after_writes = self._after_writes, []
        self._disk_changed_at = self.clock.now
        return writes

    def on_full(self, error: str) -> None:
        """The batch did not fit. The shell keeps trying, and still calls `on_synced` in the end."""
        self.space_error = error

    def on_synced(self) -> None:
        assert self._after_sync is not None
        self._disk_changed_at, self.space_error = self.clock.now, None
        waiting, self._after_sync = self._after_sync, None
        for then in waiting:
            then()


class StateMachine(Protocol[Output]):
    """What a shell drives: any number of events, then `settle`, which returns what to do."""

    effects: Effects

    def receive(self, sender: Origin, message: Message) -> None: ...

    def settle(self) -> Output: ...

    def settle_blocked(self, blocked_s: float, received: Received) -> Output:
        """A whole turn in which only leases are kept, while another waits for the file system.

        That other turn may be halfway through any handler that reads the store.
        """
