"""Computes views: where each partition belongs, and the next step towards it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from zht.view import Departure, Member, View

PARTITIONS = 128
DEPARTURES_KEPT = 1024


@dataclass
class Changes:
    lost: set[str] = field(default_factory=set)
    left: set[str] = field(default_factory=set)
    draining: set[str] = field(default_factory=set)
    joining: list[Member] = field(default_factory=list)
    caught_up: set[tuple[int, str]] = field(default_factory=set)
    """Learners, with their partition, that acknowledge every write of the view."""

    def __bool__(self) -> bool:
        return bool(self.lost or self.left or self.draining or self.joining or self.caught_up)


def first_view(members: Sequence[Member], *, partitions: int = PARTITIONS, copies: int = 2) -> View:
    """The view that a new table starts from. Every founder must be given the same one."""
    placed = tuple(_ideal(members, partition, copies) for partition in range(partitions))
    return View(1, tuple(members), placed, ((),) * partitions, copies)


def next_view(view: View, changes: Changes) -> View:
    gone = changes.lost | changes.left
    members = [
        replace(member, draining=True) if member.name in changes.draining else member
        for member in view.members
        if member.name not in gone
    ]
    members += changes.joining
    names = {member.name for member in members}
    placed = [_step(view, p, members, names, changes) for p in range(view.partitions)]
    departed = [
        *view.departed,
        *(Departure(m, m.name in changes.lost) for m in view.members if m.name in gone),
    ]
    return View(
        view.number + 1,
        tuple(members),
        tuple(copies for copies, _ in placed),
        tuple(learners for _, learners in placed),
        view.wanted_copies,
        tuple(departed[-DEPARTURES_KEPT:]),
    )


def _step(
    view: View, partition: int, members: Sequence[Member], names: set[str], changes: Changes
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """One partition's next copies and learners."""
    learned = [name for name in view.learners[partition] if (partition, name) in changes.caught_up]
    in_sync = (*view.copies[partition], *learned)
    present = tuple(name for name in in_sync if name in names)
    if not present:
        return in_sync, ()
    ideal = _ideal(members, partition, view.wanted_copies)
    learners = tuple(name for name in ideal if name not in present)
    # An old copy is let go only once every ideal holder is in sync.
    return (present, learners) if learners else (ideal, ())


def _ideal(members: Sequence[Member], partition: int, copies: int) -> tuple[str, ...]:
    """Rendezvous hashing, so that a join or a loss moves only that member's share."""

    def score(member: Member) -> bytes:
        return hashlib.blake2b(f"{partition}/{member.name}".encode(), digest_size=8).digest()

    ranked = sorted([m for m in members if not m.draining] or members, key=score)
    best_of_host: dict[str, str] = {}
    for member in ranked:
        best_of_host.setdefault(member.host, member.name)
    return tuple(dict.fromkeys([*best_of_host.values(), *(m.name for m in ranked)]))[:copies]
