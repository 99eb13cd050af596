"""A platform's hosts and links, and the routes between them."""

from dataclasses import dataclass
from typing import NamedTuple

from matrix.model.errors import InputError


@dataclass(frozen=True, eq=False, slots=True)
class Resource:
    """A processor, a link, or one direction of a disk."""

    per_second: float
    latency_s: float = 0.0


Links = tuple[Resource, ...]


class HostGpus(NamedTuple):
    number: int = 0
    flops_per_second: float = 0.0
    bytes_per_second: float = 0.0


class BurstBuffer(NamedTuple):
    read: Resource
    write: Resource
    is_striped: bool
    flops_per_byte: float


@dataclass(frozen=True, eq=False, slots=True)
class PlatformHost:
    name: str
    cpu: Resource
    point: str
    """Where routes reach it: itself, or its cluster's router. A point's hosts are all alike."""
    up: Links
    """The host's own link to that point, if it has one."""
    down: Links
    gpus: HostGpus
    buffer: BurstBuffer | None
    pfs_targets: tuple[str, ...]
    """The hosts of the parallel file system that it uses. Empty means all of them."""


class ZoneRoute(NamedTuple):
    """Joins two members of one zone. If those are zones, it joins a point inside each."""

    source: str
    links: Links
    target: str


@dataclass(frozen=True)
class Platform:
    origin: str
    nodes: list[PlatformHost]
    """In the order of their names as strings."""
    pfs: dict[str, PlatformHost]
    lineages: dict[str, tuple[str, ...]]
    """The zones around each point, from the outermost, and then the point."""
    routes: dict[tuple[str, str], ZoneRoute]
    backbones: dict[str, Links]
    """Each cluster's backbone, by the name of the cluster's router."""

    def between(self, source: str, target: str) -> Links:
        """Returns the links that a flow crosses between two points, less the hosts' own links."""
        leaving = self.backbones.get(source, ())
        if source == target:
            return leaving
        return leaving + self._route(source, target) + self.backbones.get(target, ())

    def _route(self, source: str, target: str) -> Links:
        for one, other in zip(self.lineages[source], self.lineages[target], strict=False):
            if one == other:
                continue
            if (route := self.routes.get((one, other))) is None:
                raise InputError(f"{self.origin} has no route from {one!r} to {other!r}.")
            first, last = self._route(source, route.source), self._route(route.target, target)
            return first + route.links + last
        return ()
