"""Computes views: where each partition belongs, and the next step towards it."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from zht.view import VOTERS, Departure, Member, View, ViewStep

PARTITIONS = 128


@dataclass
class ViewChanges:
    lost: set[str] = field(default_factory=set)
    hung: set[str] = field(default_factory=set)
    """Those of the lost whose stores do not answer."""
    apart_from: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For those of the lost that are at one end of a break: the other ends."""
    left: set[str] = field(default_factory=set)
    draining: set[str] = field(default_factory=set)
    joining: list[Member] = field(default_factory=list)
    caught_up: set[tuple[int, str]] = field(default_factory=set)
    """The partition and name of each learner that has a whole copy and gets every new write."""
    may_rescue: bool = False
    """A stranded partition gets a learner, as there is a directory to copy it from."""

    def __bool__(self) -> bool:
        return bool(self.lost or self.left or self.draining or self.joining or self.caught_up)


def first_view(
    members: Sequence[Member],
    *,
    partitions: int = PARTITIONS,
    copies: int = 2,
    voters: int = VOTERS,
) -> View:
    """The view that a new table starts from. Every member must be given the same one."""
    placed = tuple(_ideal_copies(members, partition, copies) for partition in range(partitions))
    return View(
        1,
        tuple(members),
        placed,
        ((),) * partitions,
        copies,
        (),
        _choose_voters(members, (), voters),
        voters,
    )


def next_view(view: View, changes: ViewChanges) -> View:
    gone = changes.lost | changes.left
    departures = tuple(
        Departure(
            m, m.name in changes.lost, m.name in changes.hung, changes.apart_from.get(m.name, ())
        )
        for m in view.members
        if m.name in gone
    )
    staying = [member for member in view.members if member.name not in gone]
    draining = [m.name for m in staying if m.draining or m.name in changes.draining]
    if len(draining) == len(staying) and not changes.joining:
        del draining[:1]  # One must stay.
    members = view.members_after(departures, draining, changes.joining)
    names = {member.name for member in members}
    placed = [_place(view, p, members, names, changes) for p in range(view.partitions)]
    return view.after(
        ViewStep(
            departures,
            tuple(draining),
            tuple(changes.joining),
            tuple(copies for copies, _ in placed),
            tuple(learners for _, learners in placed),
            _choose_voters(members, view.voters, view.wanted_voters),
        )
    )


def failover_view(view: View, voter: Member) -> View:
    """The view that makes this node, which need not be a member yet, the only voter."""
    number = view.number + 2
    if not view.has(voter.name, voter.incarnation):
        view = next_view(view, ViewChanges(lost={voter.name}, joining=[voter], may_rescue=True))
    return replace(view, number=number, council=(voter.name,), failovers=(*view.failovers, number))


def _choose_voters(
    members: Sequence[Member], current: Collection[str], size: int
) -> tuple[str, ...]:
    """The zones take turns. Within each, current voters stay.

    New ones are picked by hash, as neighbours by name share a rack.
    """
    if len(members) <= size:
        return ()
    staying = [member.name for member in members if member.name in current]
    ranked = list(dict.fromkeys([*staying, *_ideal_copies(members, -1, len(members))]))
    zones = {member.name: member.zone for member in members}
    counts: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
    chosen = set(sorted(ranked, key=lambda name: next(counts[zones[name]]))[:size])
    return tuple(name for name in ranked if name in chosen)


def _place(
    view: View, partition: int, members: Sequence[Member], names: set[str], changes: ViewChanges
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """One partition's next copies and learners."""
    learned = [name for name in view.learners[partition] if (partition, name) in changes.caught_up]
    in_sync = (*view.copies[partition], *learned)
    present = tuple(name for name in in_sync if name in names)
    ideal = _ideal_copies(members, partition, view.wanted_copies)
    if not present:
        return in_sync, ideal[:1] if changes.may_rescue else ()
    learners = tuple(name for name in ideal if name not in present)
    # An old copy is dropped only once every ideal copy is in sync.
    return (present, learners) if learners else (ideal, ())


def _ideal_copies(members: Sequence[Member], partition: int, copies: int) -> tuple[str, ...]:
    """Rendezvous hashing, so that a join or a loss moves only that member's partitions."""

    def score(member: Member) -> bytes:
        return hashlib.blake2b(f"{partition}/{member.name}".encode(), digest_size=8).digest()

    by_score = sorted([m for m in members if not m.draining] or members, key=score)
    best_of_zone: dict[str, str] = {}
    best_of_host: dict[str, str] = {}
    for member in by_score:
        best_of_zone.setdefault(member.zone, member.name)
        best_of_host.setdefault(member.host, member.name)
    names = [*best_of_zone.values(), *best_of_host.values(), *(m.name for m in by_score)]
    return tuple(dict.fromkeys(names))[:copies]
