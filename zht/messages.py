"""Everything that travels between nodes, and between a node and a client.

Any message may be lost, delayed, reordered or duplicated. Fields are positional on the wire:
add new ones at the end, with a default.
"""

from typing import Literal

from msgspec import Struct

from zht.view import Member, Step, View

WIRE = 1
MAX_BODY_BYTES = 16 << 20
"""The largest request."""

Change = tuple[bytes, bytes | None]
"""A key and its new value; None removes it."""
Ballot = tuple[int, str, int]
"""Round, proposer, and the proposer's incarnation."""
Stage = Literal["up", "draining", "drained"]


class Origin(Struct, frozen=True, array_like=True):
    """Who sent a message. A client has incarnation 0, which no member has."""

    name: str
    incarnation: int
    address: str


class _Message(Struct, frozen=True, array_like=True):
    view: int
    """The number of the sender's view."""


class Ping(_Message, frozen=True, tag="Ping"):
    """Asks for a lease, and says what the sender wants of the next view."""

    asked: float
    """On the sender's clock, which nobody else interprets."""
    joining: Member | None = None
    stage: Stage = "up"
    caught_up: tuple[tuple[int, str], ...] = ()
    undecided: bool = False
    """The sender has accepted a next view, and grants no leases until one is decided."""
    hears: bool = False
    """The sender has no vote, and has lately had an answer from this voter."""


class Pong(_Message, frozen=True, tag="Pong"):
    granted: float | None
    """The Ping's `asked`, if the lease is granted."""


class AskView(_Message, frozen=True, tag="AskView"):
    pass


class Decided(_Message, frozen=True, tag="Decided"):
    decided: View


class DecidedStep(_Message, frozen=True, tag="Stepped"):
    """Decided, for a member that has the view before."""

    step: Step


class Prepare(_Message, frozen=True, tag="Prepare"):
    ballot: Ballot


class Promise(_Message, frozen=True, tag="Promise"):
    ballot: Ballot
    """The highest ballot promised, which refuses the Prepare if it is another."""
    accepted: tuple[Ballot, View] | None
    suspects: tuple[str, ...]


class Accept(_Message, frozen=True, tag="Accept"):
    ballot: Ballot
    proposal: View


class Accepted(_Message, frozen=True, tag="Accepted"):
    ballot: Ballot


class Position(Struct, frozen=True, array_like=True):
    """The last batch that a copy stored."""

    view: int = 0
    sequence: int = 0
    keys: tuple[bytes, ...] = ()


class GetPosition(_Message, frozen=True, tag="Survey"):
    partition: int


class PositionReply(_Message, frozen=True, tag="Surveyed"):
    partition: int
    position: Position


class Replicate(_Message, frozen=True, tag="Replicate"):
    partition: int
    sequence: int
    """Counts from 1 in each view."""
    changes: list[Change] | None
    """None when the primary only confirms that it still is one."""
    page: list[Change] | None = None
    """For a learner: the next part of what the partition held before these changes."""


class Replicated(_Message, frozen=True, tag="Replicated"):
    partition: int
    sequence: int


class Request(_Message, frozen=True, tag="Request"):
    id: int
    partition: int | None
    """None asks the node itself."""
    service: int
    body: bytes
    floor: int | None = None
    """Set if it must take effect only once: the caller's lowest open id in this partition."""
    resent: bool = False


class Reply(_Message, frozen=True, tag="Reply"):
    caller: tuple[str, int]
    id: int
    body: bytes
    refusal: str | None = None


class LinkMessage(_Message, frozen=True, tag="Parcel"):
    """An application's message to one member."""

    incarnation: int
    """The receiver's."""
    sequence: int
    """Counts from 1 for each pair of members; 0 for a hint, which is not resent."""
    body: bytes
    lasting: bool = False
    """It is delivered in a later view too."""


class LinkAck(_Message, frozen=True, tag="Receipt"):
    incarnation: int
    through: int


Agreement = Prepare | Promise | Accept | Accepted
Replication = GetPosition | PositionReply | Replicate | Replicated
Message = (
    Ping
    | Pong
    | AskView
    | Decided
    | DecidedStep
    | Agreement
    | Replication
    | Request
    | Reply
    | LinkMessage
    | LinkAck
)
