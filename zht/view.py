"""Who is in the cluster, and who holds each partition."""

import zlib
from collections.abc import Collection
from functools import cached_property

from msgspec import Struct


class Member(Struct, frozen=True, omit_defaults=True):
    name: str
    """Names a store, and so a vote. Never reused for another store."""
    incarnation: int
    """Counts the starts on that store."""
    address: str
    host: str
    info: bytes = b""
    """For the hosted application."""
    draining: bool = False


class Departure(Struct, frozen=True):
    member: Member
    lost: bool
    """It was evicted, as opposed to leaving."""


class View(Struct, frozen=True, dict=True):
    number: int
    members: tuple[Member, ...]
    copies: tuple[tuple[str, ...], ...]
    """For each partition, the stores that have every acknowledged write, primary first.

    Either all are members, or none is and the partition is unavailable until one returns.
    """
    learners: tuple[tuple[str, ...], ...]
    """For each partition, the members that are being sent a copy."""
    wanted_copies: int
    departed: tuple[Departure, ...] = ()

    def __post_init__(self) -> None:
        if not (self.members and self.copies and all(self.copies)):
            raise ValueError("a view needs members, and a copy of every partition")
        for copies, learners in zip(self.copies, self.learners, strict=True):
            expected = {*copies, *learners} if copies[0] in self.by_name else set(learners)
            if not expected <= self.by_name.keys():
                raise ValueError("a view gives a partition to a stranger")

    @cached_property
    def by_name(self) -> dict[str, Member]:
        return {member.name: member for member in self.members}

    @property
    def partitions(self) -> int:
        return len(self.copies)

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
        """A majority, or exactly half with the first member. Any two quorums share a member."""
        votes = 2 * sum(name in self.by_name for name in names)
        size = len(self.members)
        return votes > size or (votes == size and self.members[0].name in names)


def partition_of(key: bytes, partitions: int) -> int:
    return zlib.crc32(key) % partitions
