"""What state machines ask their shell to do."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from random import Random
from typing import Protocol, TypeVar

from zht.clock import Clock
from zht.disk import Write
from zht.messages import Message, Origin

Output = TypeVar("Output", covariant=True)


@dataclass(frozen=True)
class Timing:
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
    """A state machine's identity, clock and random numbers, and its queues of sends and writes."""

    def __init__(self, me: Origin, now: float, random: Random, timing: Timing) -> None:
        self.me = me
        self.clock = Clock(now)
        self.random = random
        self.timing = timing
        self._messages: list[tuple[str, Message]] = []
        self._writes: list[Write] = []
        self._after_writes: list[Callable[[], None]] = []
        self._after_sync: list[Callable[[], None]] | None = None
        """The callbacks of the batch that the disk is writing, if there is such a batch."""

    def send(self, address: str, message: Message) -> None:
        self._messages.append((address, message))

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
        return writes

    def on_synced(self) -> None:
        assert self._after_sync is not None
        waiting, self._after_sync = self._after_sync, None
        for then in waiting:
            then()


class StateMachine(Protocol[Output]):
    """What a shell drives: any number of events, then `settle`, which returns what to do."""

    effects: Effects

    def receive(self, sender: Origin, message: Message) -> None: ...

    def settle(self) -> Output: ...
