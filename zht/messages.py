"""Everything that travels between nodes, and between a node and a client.

Any message may be lost, delayed, reordered or duplicated. Fields are positional on the wire:
add new ones at the end, with a default.
"""

from typing import Literal, NamedTuple

from msgspec import Struct

from zht.view import Member, View, ViewStep

WIRE = 1
MAX_BODY_BYTES = 16 << 20
"""The largest request."""

Change = tuple[bytes, bytes | None]
"""A key and its new value; None removes it."""
DrainStage = Literal["up", "draining", "drained"]
"""How far a member has got in leaving the cluster."""
StallCause = Literal["application", "rescue", "reads", "store", "full", "lost"]
"""From the mildest: a wait of the application's own; the copying of stranded partitions; a turn
with many slow reads; a store that does not answer; a store with no space; a stranded partition of
which no copy can be read."""
CLIENT_INCARNATION = 0
"""The incarnation of every client. A member's incarnations count from 1."""
HEALTH = 255
"""The service number of a request to a node for its `Health`."""
HINT_SEQUENCE = 0
"""The sequence number of a link message that is neither ordered nor resent."""


class Ballot(NamedTuple):
    """Numbers a Paxos round. No two proposers share a ballot, even across restarts."""

    round: int
    proposer: str
    incarnation: int


class AcceptedProposal(NamedTuple):
    ballot: Ballot
    proposal: View


class Origin(Struct, frozen=True, array_like=True):
    """Who sent a message: a node or a client."""

    name: str
    incarnation: int
    address: str


class Stall(Struct, frozen=True, array_like=True):
    """What a member has been waiting for, for longer than it should."""

    cause: StallCause
    seconds: float
    """For `lost`: since the beginning of the last try that failed."""
    detail: str = ""
    """For users: the stores' errors, or the application's own words."""


class Health(Struct, frozen=True, array_like=True):
    """A voter's answer to a request for the service HEALTH, which it gives even if stalled."""

    has_lease: bool
    stalled: int
    """How many members are."""
    worst: dict[str, Stall]
    """Some of those, by name, the gravest first."""


class _Message(Struct, frozen=True, array_like=True):
    view: int
    """The number of the sender's view."""


class Ping(_Message, frozen=True, tag="Ping"):
    """Asks for a lease, and says what the sender wants of the next view."""

    asked: float
    """When the sender asked, by its own clock. Nobody else interprets this time."""
    joining: Member | None = None
    stage: DrainStage = "up"
    caught_up: tuple[tuple[int, str], ...] = ()
    """The partition and name of each learner to which the sender has sent a whole copy."""
    undecided: bool = False
    """The sender has accepted a next view, and grants no leases until one is decided."""
    hears: bool = False
    """The sender is not a voter, and has recently had a Pong from the voter that it pings."""
    stall: Stall | None = None
    unreachable: tuple[str, ...] = ()
    """Members that the sender needs, and that do not answer it."""
    echo: float | None = None
    """The `sent` of a Pong from this voter. The sender has no failover under way."""


class Pong(_Message, frozen=True, tag="Pong"):
    granted: float | None
    """The Ping's `asked`, if the lease is granted."""
    sent: float | None = None
    """By the sender's own clock, if the table has a shared directory."""


class Envelope(Struct, frozen=True, array_like=True):
    sender: Origin
    address: str
    """The receiver's."""
    message: Ping | Pong


class Relayed(_Message, frozen=True, tag="Relayed"):
    """Pings or their answers, on their way to a relay or from one."""

    envelopes: list[Envelope]
    is_in_touch: bool = False
    """The sender is a relay, and a quorum of the voters has lately answered what it forwards."""


class AskView(_Message, frozen=True, tag="AskView"):
    pass


class Decided(_Message, frozen=True, tag="Decided"):
    decided: View


class DecidedStep(_Message, frozen=True, tag="Stepped"):
    """A short form of `Decided`, for a member that has the previous view."""

    step: ViewStep


class Prepare(_Message, frozen=True, tag="Prepare"):
    ballot: Ballot


class Promise(_Message, frozen=True, tag="Promise"):
    ballot: Ballot
    """The highest ballot promised. If this is not the Prepare's ballot, the Prepare is refused."""
    accepted: AcceptedProposal | None
    suspects: tuple[str, ...]
    """The members that the sender would evict."""
    breaks: tuple[tuple[str, str], ...] = ()
    """The pairs of members that, as far as the sender knows, cannot reach each other."""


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
    """None if there is nothing to store: the sender only confirms that it is still the primary."""
    page: list[Change] | None = None
    """For a learner: the next page of the partition, as it was before these changes."""


class Replicated(_Message, frozen=True, tag="Replicated"):
    partition: int
    sequence: int


class Request(_Message, frozen=True, tag="Request"):
    id: int
    partition: int | None
    """None for a request to the node itself, and not to one of its partitions."""
    service: int
    body: bytes
    floor: int | None = None
    """Set only on a once-only request: the caller's lowest unanswered such id in this partition."""
    resent: bool = False


class Reply(_Message, frozen=True, tag="Reply"):
    caller: tuple[str, int]
    """The name and incarnation of the request's sender."""
    id: int
    body: bytes
    refusal: str | None = None


class LinkMessage(_Message, frozen=True, tag="Parcel"):
    """An application's message to one member."""

    incarnation: int
    """The receiver's incarnation."""
    sequence: int
    """Counts from 1 for each sender and receiver, or is HINT_SEQUENCE."""
    body: bytes
    lasting: bool = False
    """The message is delivered even if the receiver has a later view."""


class LinkAck(_Message, frozen=True, tag="Receipt"):
    incarnation: int
    """The incarnation of the member that sent the link messages."""
    through: int
    """Every link message up to this sequence number has arrived."""


Agreement = Prepare | Promise | Accept | Accepted
Replication = GetPosition | PositionReply | Replicate | Replicated
Message = (
    Ping
    | Pong
    | Relayed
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
