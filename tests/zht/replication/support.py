"""Requests to the table, and what they become on the way to its copies."""

from msgspec import msgpack

from tests.zht.scripted import CLIENT
from zht.disk import Clear
from zht.messages import (
    Decided,
    GetPosition,
    Position,
    PositionReply,
    Replicate,
    Replicated,
    Reply,
    Request,
)
from zht.table import TABLE

REPLICATION = (GetPosition, PositionReply, Replicate, Replicated, Reply, Decided)
REPLICATION += (Position, Clear, tuple)
"""The types to script. A `tuple` is a stored key and value."""

X, Y, Z = (bytes([TABLE]) + key for key in (b"x", b"y", b"z"))
"""The table's keys b"x", b"y" and b"z" as they are replicated: after their service's number."""


def request(request_id, operation, *, view=1, floor=None):
    return Request(view, request_id, 0, TABLE, msgpack.encode([operation]), floor)


def reply(request_id, result=None, *, view=1, to=CLIENT):
    return Reply(view, (to.name, to.incarnation), request_id, msgpack.encode([result]))


def batch(sequence, *changes, view=1, page=None):
    return Replicate(view, 0, sequence, list(changes), page)


def confirm(sequence, *, view=1):
    """Asks a copy only whether the sender is still the primary."""
    return Replicate(view, 0, sequence, changes=None)


def ack(sequence, *, view=1):
    return Replicated(view, 0, sequence)


def position(sent):
    return Position(sent.view, sent.sequence, tuple(key for key, _ in sent.changes))


def stored(sent):
    """What every copy writes for a batch."""
    return *sent.changes, position(sent)


def copy_to(backup, primary, sent):
    """The backup stores a batch and acknowledges it. Returns the primary, which has the ack."""
    acknowledgement = ack(sent.sequence, view=sent.view)
    backup.receive(primary, sent)
    if sent.changes is not None:
        backup.writes(*stored(sent)).sync()
    backup.sends(primary, acknowledgement)
    return primary.receive(backup, acknowledgement)


def report_position(backup, primary, expected, *, view):
    """The backup answers GetPosition. Returns the primary, which has the answer."""
    answer = PositionReply(view, 0, expected)
    backup.receive(primary, GetPosition(view, 0)).sends(primary, answer)
    return primary.receive(backup, answer)
