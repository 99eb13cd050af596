"""Decides which of the script's globals travel together, and their versions."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from matrix.futures.namespace import DEFINITIONS
from matrix.futures.script.call_pickler import CallPickler


@dataclass(slots=True)
class PackedGlobal:
    thing: object
    pickler: CallPickler | None
    """None if the value is one that this worker was sent."""
    value: bytes
    needs: list[str]
    uses: list[str]
    """These include what it needs."""


class Grouping(NamedTuple):
    groups: list[tuple[tuple[str, ...], tuple[bytes, ...], tuple[str, ...]]]
    """The names, versions and uses of each `Globals`."""
    with_identities: list[str]
    """The globals that hold objects which are equal only to themselves."""


def group(found: dict[str, PackedGlobal], digests: dict[str, bytes]) -> Grouping:
    """Globals that share an object, or that lead to each other, are pickled together."""
    needs = {name: [n for n in one.needs if n in found] for name, one in found.items()}
    uses = {name: [n for n in one.uses if n in found] for name, one in found.items()}
    picklers = {name: one.pickler for name, one in found.items() if one.pickler}
    edges = {name: list(used) for name, used in uses.items()}
    owners: dict[int, str] = {}
    for name, pickler in picklers.items():
        for other in {owners.setdefault(key, name) for key in pickler.shareable()} - {name}:
            edges[name].append(other)
            edges[other].append(name)

    def version(name: str) -> bytes:
        # What a cache holds was computed from everything that its function uses.
        has_cache = name in picklers and picklers[name].has_cache
        return digest_of(
            digests[one] for one in sorted(reachable(name, uses if has_cache else needs))
        )

    reach = {name: reachable(name, edges) for name in found}
    cycles = {tuple(sorted(n for n in reach[name] if name in reach[n])) for name in found}
    groups = [
        (names, tuple(map(version, names)), tuple(sorted({n for m in names for n in uses[m]})))
        for names in sorted(cycles, key=lambda names: (len(reach[names[0]]), names))
    ]
    data = (name for name in picklers if not isinstance(found[name].thing, DEFINITIONS))
    return Grouping(
        groups, [name for name in data if picklers[name].shareable(only_by_identity=True)]
    )


def overlay_of(
    root: CallPickler, grouping: Grouping, found: dict[str, PackedGlobal]
) -> tuple[str, ...]:
    """The globals in which a closure or an argument expects to find its own objects."""
    if not grouping.with_identities or not (ours := root.shareable(only_by_identity=True)):
        return ()
    shared = {
        name
        for name in grouping.with_identities
        if (pickler := found[name].pickler) and not ours.isdisjoint(pickler.memo.copy())
    }
    names = (
        name for names, _, _ in grouping.groups if not shared.isdisjoint(names) for name in names
    )
    return tuple(name for name in names if not isinstance(found[name].thing, type))


def reachable(start: str, edges: Mapping[str, Iterable[str]]) -> set[str]:
    reached, unseen = {start}, [start]
    while unseen:
        new = set(edges.get(unseen.pop(), ())) - reached
        reached |= new
        unseen += new
    return reached


def digest_of(parts: Iterable[bytes]) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=8).digest()
