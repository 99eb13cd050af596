"""Who is in the cluster, and who stores each partition."""

import zlib
from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

VOTERS = 7
MEMBERS_PER_RELAY = 256
_MULTIPLIER = 6364136223846793005
"""Knuth's, for a linear congruential generator of 64 bits."""
DEPARTURES_KEPT = 1024


class Member(Struct, frozen=True, omit_defaults=True):
    name: str
    """Names a store, and so a vote. Never reused for another store."""
    incarnation: int
    """Counts the starts on that store."""
    address: str
    host: str
    info: bytes = b""
    """Whatever the hosted application wants other nodes to know about this one."""
    draining: bool = False
    zone: str = ""
    """Members of one zone may all die together, so copies and voters are spread over zones."""


class Departure(Struct, frozen=True, omit_defaults=True):
    member: Member
    lost: bool
    """The member was evicted, and did not leave of its own accord."""
    is_hung: bool = False
    """It was evicted because its store did not answer."""
    apart_from: tuple[str, ...] = ()
    """It was evicted because it and these members could not reach each other."""


class ViewStep(Struct, frozen=True):
    """What turns a view into the next. Its size does not grow with the cluster."""

    departures: tuple[Departure, ...]
    draining: tuple[str, ...]
    """All who are, and not only those who begin to."""
    joining: tuple[Member, ...]
    copies: tuple[tuple[str, ...], ...]
    learners: tuple[tuple[str, ...], ...]
    council: tuple[str, ...]


class View(Struct, frozen=True, dict=True):
    number: int
    members: tuple[Member, ...]
    copies: tuple[tuple[str, ...], ...]
    """For each partition, the stores that have every acknowledged write, primary first.

    Either all of them are members, or none is. Then the partition is *stranded*: it is unavailable
    until one returns, or a learner has rescued it.
    """
    learners: tuple[tuple[str, ...], ...]
    """For each partition, the members that are being sent a copy."""
    wanted_copies: int
    departed: tuple[Departure, ...] = ()
    council: tuple[str, ...] = ()
    """The names of the voters. Empty if every member votes."""
    wanted_voters: int = VOTERS
    failovers: tuple[int, ...] = ()
    """The numbers of the views, up to this one, that the directory decided and not the voters.

    Each skips a number, which the old voters may have given to a view of their own.
    """
    members_per_relay: int = MEMBERS_PER_RELAY

    def __post_init__(self) -> None:
        if self.members_per_relay < 1:
            raise ValueError("a relay needs members")
        if not (self.members and self.copies and all(self.copies) and self.wanted_copies > 0):
            raise ValueError("a view needs members, and a copy of every partition")
        for copies, learners in zip(self.copies, self.learners, strict=True):
            expected = {*copies, *learners} if copies[0] in self.by_name else set(learners)
            if not expected <= self.by_name.keys():
                raise ValueError("a view gives a partition to a stranger")
        if not self.by_name.keys() >= set(self.council):
            raise ValueError("a view gives a vote to a stranger")

    @cached_property
    def by_name(self) -> dict[str, Member]:
        return {member.name: member for member in self.members}

    @cached_property
    def voters(self) -> dict[str, Member]:
        """The members that grant leases and agree on the next view, by name."""
        return {name: self.by_name[name] for name in self.council} or self.by_name

    @cached_property
    def relays(self) -> "Relays":
        others = [member for member in self.members if member.name not in self.voters]
        return Relays(others, groups=len(self.members) // self.members_per_relay)

    @cached_property
    def primaries(self) -> list[str]:
        return [name for name in dict.fromkeys(n[0] for n in self.copies) if name in self.by_name]

    @property
    def partitions(self) -> int:
        return len(self.copies)

    @cached_property
    def stranded(self) -> list[int]:
        return [number for number, names in enumerate(self.copies) if names[0] not in self.by_name]

    @property
    def is_failover(self) -> bool:
        return self.failovers[-1:] == (self.number,)

    @cached_property
    def is_protected(self) -> bool:
        """Every available partition has as many copies as it can have."""
        wanted = min(self.wanted_copies, sum(not member.draining for member in self.members))
        return all(len(names) >= wanted for names in self.copies if names[0] in self.by_name)

    def has(self, name: str, incarnation: int) -> bool:
        member = self.by_name.get(name)
        return member is not None and member.incarnation == incarnation

    def primary(self, partition: int) -> Member | None:
        return self.by_name.get(self.copies[partition][0])

    def holds(self, name: str, partition: int) -> bool:
        return name in self.copies[partition] or name in self.learners[partition]

    def is_quorum(self, names: Collection[str]) -> bool:
        """A majority of the voters, or exactly half including the first. Any two overlap."""
        votes, size = 2 * sum(name in names for name in self.voters), len(self.voters)
        return votes > size or (votes == size and next(iter(self.voters)) in names)

    def step_to(self, later: "View") -> ViewStep | None:
        """None if `later` is not the next view, or cannot list all who departed in this step."""
        gone = sum(not later.has(member.name, member.incarnation) for member in self.members)
        staying = len(self.members) - gone
        step = ViewStep(
            later.departed[max(0, len(later.departed) - gone) :],
            tuple(member.name for member in later.members[:staying] if member.draining),
            later.members[staying:],
            later.copies,
            later.learners,
            later.council,
        )
        is_next = later.number == self.number + 1 and not later.is_failover
        return step if is_next and gone <= len(later.departed) else None

    def members_after(
        self, departures: Iterable[Departure], draining: Collection[str], joining: Iterable[Member]
    ) -> tuple[Member, ...]:
        gone = {departure.member.name for departure in departures}
        staying = (
            m if m.draining == (m.name in draining) else replace(m, draining=not m.draining)
            for m in self.members
            if m.name not in gone
        )
        return *staying, *joining

    def after(self, step: ViewStep) -> "View":
        """Raises ValueError if the step is not for this view."""
        return View(
            self.number + 1,
            self.members_after(step.departures, step.draining, step.joining),
            step.copies,
            step.learners,
            self.wanted_copies,
            (*self.departed, *step.departures)[-DEPARTURES_KEPT:],
            step.council,
            self.wanted_voters,
            self.failovers,
            self.members_per_relay,
        )


class Relays:
    """Divides the members that have no vote into groups, and makes one of each its relay.

    Both go by hash, so that few relays share a rack. A new view must move few members. Each has to
    connect to its new relay, and if all did, none would hear in time and all would turn to the
    voters. So one group more or fewer moves only that group's members, and a group's relay is the
    member that would be the last to leave it.
    """

    def __init__(self, members: list[Member], groups: int) -> None:
        self._members = members
        self._relay_of: dict[str, Member] = {}
        self._by_group: dict[int, Member] = {}
        placed = [(*_group_of(one.name, groups), one) for one in members] if groups else []
        for group, _, member in sorted(placed, key=itemgetter(1), reverse=True):
            relay = self._by_group.setdefault(group, member)
            if relay is not member:
                self._relay_of[member.name] = relay

    @property
    def names(self) -> list[str]:
        return [relay.name for relay in self._by_group.values()]

    def of(self, name: str) -> Member | None:
        """None for a stranger, a voter or a relay, and in a small cluster."""
        return self._relay_of.get(name)

    def served_by(self, name: str) -> list[Member]:
        members = self._members if name in self.names else ()
        return [m for m in members if (relay := self.of(m.name)) and relay.name == name]


@lru_cache(maxsize=1 << 14)
def _group_of(name: str, groups: int) -> tuple[int, int]:
    """By jump consistent hashing. Also returns the next group that it would move to."""
    key, group = zlib.crc32(name.encode()), 0
    while True:
        key = (key * _MULTIPLIER + 1) % 2**64
        if (following := (group + 1) * 2**64 // (key + 1)) >= groups:
            return group, following
        group = following


def partition_of(key: bytes, partitions: int) -> int:
    return zlib.crc32(key) % partitions
