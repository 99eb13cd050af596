"""The interfaces between zht and the services and application that it hosts."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from zht.replication.primary import Primary
from zht.view import View


class ServiceCall(NamedTuple):
    caller: str
    body: bytes
    resent: bool
    """The caller has already waited a while for the answer."""


class Wait(NamedTuple):
    """Makes a call a long poll: it is handled again when the partition wakes this topic."""

    topic: bytes


class Early(NamedTuple):
    """An answer that is sent before the commit, and so may show writes that a fault will undo.

    The answer is not stored, so it suits only requests that can be repeated.
    """

    body: bytes


class Partition:
    """One service's keys in a partition of which this node is primary.

    Reads see earlier writes at once. All that a handler writes is replicated in one batch, and its
    answer is sent only after that batch commits.
    """

    def __init__(self, primary: Primary, service: int, wake: Callable[[int, bytes], None]) -> None:
        self.number = primary.partition
        self.after_commit = primary.after_commit
        self.linger = primary.linger
        self._primary = primary
        self._service = service
        self._prefix = bytes([service])
        self._wake = wake

    def get(self, key: bytes) -> bytes | None:
        return self._primary.get(self._prefix + key)

    def scan(self, prefix: bytes = b"", start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        for key, value in self._primary.scan(self._prefix + prefix, self._prefix + start):
            yield key[1:], value

    def put(self, key: bytes, value: bytes) -> None:
        self._primary.set(self._prefix + key, value)

    def remove(self, key: bytes) -> None:
        self._primary.set(self._prefix + key, None)

    def wake(self, topic: bytes) -> None:
        self._wake(self._service, topic)


class Service(Protocol):
    def on_gain(self, partition: Partition) -> None: ...

    def on_loss(self, partition: Partition) -> None: ...

    def on_call(self, partition: Partition, call: ServiceCall) -> bytes | Wait | Early:
        """May raise Refused, before it writes anything."""


class HostedApplication(Protocol):
    """An application that runs on every node."""

    def on_view(self, view: View) -> None:
        """Called only on a member, after the view's `on_loss` calls and before its `on_gain`s."""

    def on_message(self, sender: str, body: bytes) -> None: ...

    def on_node_request(self, body: bytes) -> bytes:
        """Answer a request that is addressed to this node. May raise Refused."""

    def act(self) -> None:
        """Act on the events since the previous call, as one batch."""
