"""Nodes with their hosts, as people read them.

A node's name alone finds no machine: names start again in each epoch, and Slurm may have an n1 too.
"""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

LONG_HOST = 16
"""In a table, a host name of more letters goes without its domain."""


class Place(NamedTuple):
    node: str
    host: str = ""
    """Empty if it was not recorded."""

    def __str__(self) -> str:
        return f"{self.node} ({self.host})" if self.host else self.node

    def brief(self) -> str:
        return str(Place(self.node, short_host(self.host)))


def places_of(nodes: Sequence[str], hosts: Sequence[str]) -> list[Place]:
    """Pairs each node with its host. A record may have no hosts."""
    return [Place(*pair) for pair in zip_longest(nodes, hosts, fillvalue="")]


def spelled(places: Iterable[Place]) -> str:
    """Names each host once, after its nodes: `n0,n1 (c07), n2 (c09)`."""
    groups: dict[tuple[str, str], list[str]] = {}
    for node, host in places:
        groups.setdefault((host, "" if host else node), []).append(node)
    return ", ".join(str(Place(",".join(nodes), host)) for (host, _), nodes in groups.items())


def first_of(places: Sequence[Place]) -> str:
    """Names the first place and counts the others, for a table's cell: `n0 (c07) +2`."""
    return places[0].brief() + f" +{len(places) - 1}" * (len(places) > 1) if places else "-"


def short_host(host: str) -> str:
    return host if len(host) <= LONG_HOST else host.partition(".")[0] or host


def by_number(node: str) -> tuple[int, str]:
    """Sorts n9 before n10."""
    return len(node), node
