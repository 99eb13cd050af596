"""Which nodes keep a value file, where no directory is shared.

That follows from the file's name and the view, so nothing records where the copies are.
"""

import hashlib
import zlib
from collections.abc import Container
from typing import NamedTuple

from matrix.model.values import ValueFile
from matrix.peers import settings_of
from zht.view import View

COPIES = 2
_BUCKETS = 256
"""Files are ranked by the bucket, so that a node hashes no more for a million than for these."""


class ValueNode(NamedTuple):
    name: str
    incarnation: int
    address: str
    """That of its value server."""
    host: str
    disk: str | None
    """The host, if the node has a private part. All others keep their files in one directory."""
    is_draining: bool

    def __str__(self) -> str:
        return f"{self.name} on {self.host}"


class Placement:
    """It is the same for all views with the same `nodes`."""

    def __init__(self, view: View) -> None:
        self.nodes: dict[str, ValueNode] = {}
        for member in view.members:
            settings = settings_of(member)
            disk = member.host if settings.has_private_part else None
            self.nodes[member.name] = ValueNode(
                member.name,
                member.incarnation,
                settings.values_address,
                member.host,
                disk,
                member.draining,
            )
        self._by_bucket: dict[int, list[ValueNode]] = {}

    def ranking(self, file: ValueFile) -> list[ValueNode]:
        """All nodes: the writer, and then the others by rendezvous hashing."""
        bucket = zlib.crc32(file.name.encode()) % _BUCKETS
        if (ranked := self._by_bucket.get(bucket)) is None:

            def score(node: ValueNode) -> bytes:
                return hashlib.blake2b(f"{bucket}/{node.name}".encode(), digest_size=8).digest()

            ranked = self._by_bucket[bucket] = sorted(self.nodes.values(), key=score)
        writer = self.nodes.get(file.writer)
        return [writer, *(node for node in ranked if node is not writer)] if writer else ranked

    def custodians(self, file: ValueFile, without: Container[str] = ()) -> list[ValueNode]:
        """The first nodes of its ranking that stay, on different disks and hosts if possible."""
        able = [n for n in self.ranking(file) if not (n.is_draining or n.name in without)]
        if len(able) <= COPIES:
            return able
        first = able[0]
        apart = (node for node in able if node.disk != first.disk and node.host != first.host)
        elsewhere = (node for node in able if node.host != first.host)
        return [first, next(apart, None) or next(elsewhere, able[1])]
