"""Finds out what became of the parents of waiting tasks.

The edges and every task's state are in the table, so nothing here is stored. A node *watches* a
parent's chunk: it asks the chunk's home to send the chunk's codes after each change, and asks again
in each view. Codes are state, not events, so a repeat is harmless, and an edge is looked at once
after its parent has ended.
"""

from collections.abc import Callable, Iterator, Mapping, Set
from typing import NamedTuple

from msgspec import Struct

from matrix.model.job import Parent
from matrix.model.peer_messages import ChunkCodes, WatchChunk
from matrix.model.records import ChunkId
from matrix.model.states import UNFINISHED, StateCode
from matrix.model.values import ValueFile
from matrix.peers import Peers


class Resolved(NamedTuple):
    """The offsets of the tasks of one chunk for which a parent has ended."""

    ready: list[int]
    skipped: list[int]
    closer: list[int]
    """These still wait, but only for pipelined parents."""


class Dependants:
    """The tasks of one chunk that wait for parents, in one generation."""

    def __init__(
        self,
        chunk: ChunkId,
        generation: int,
        parents: Mapping[int, list[Parent]],
        pipelined: Mapping[int, list[int]],
        on_resolved: Callable[[Resolved], None],
    ) -> None:
        self.chunk, self.job = chunk, chunk[0]
        self.generation = generation
        self.on_resolved = on_resolved
        self._parents_left = {offset: len(each) for offset, each in parents.items()}
        self.pipelined = {offset: each for offset, each in pipelined.items() if offset in parents}
        self.unrecorded = {offset: set(each) for offset, each in self.pipelined.items()}
        """By offset: the pipelined parents that have yet to be recorded."""
        self.input_files: dict[int, list[ValueFile]] = {}
        """By offset: those of the recorded parents."""

    def __contains__(self, offset: int) -> bool:
        return offset in self._parents_left

    def is_held_up_only_by(self, offset: int, parents: Set[int]) -> bool:
        """Whether the task waits for nothing but some of these pipelined parents."""
        unrecorded = self.unrecorded.get(offset, set())
        return len(unrecorded) == self._parents_left.get(offset) and unrecorded <= parents

    def on_parent_met(self, offset: int, parents: ChunkCodes, at: int, resolved: Resolved) -> None:
        if file := parents.value_files.get(at):
            self.input_files.setdefault(offset, []).append(file)
        unrecorded = self.unrecorded.get(offset)
        if unrecorded and (parents.job, parents.chunk) == self.chunk:
            unrecorded.discard(at)
        self._parents_left[offset] -= 1
        if not self._parents_left[offset]:
            del self._parents_left[offset]
            resolved.ready.append(offset)
        elif unrecorded and len(unrecorded) == self._parents_left[offset]:
            resolved.closer.append(offset)

    def on_parent_failed(self, offset: int, resolved: Resolved) -> None:
        del self._parents_left[offset]
        resolved.skipped.append(offset)

    def abandon(self) -> None:
        self._parents_left.clear()


class _Edge(Struct, frozen=True):
    """Leads from a parent to the task at `offset` of `dependants`."""

    dependants: Dependants
    offset: int
    may_fail: bool


class DependencyTracker:
    """Both ends of a watch: for the dependants whose home is this node, and for the parents."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._edges: dict[ChunkId, dict[int, list[_Edge]]] = {}
        """The edges to tasks that wait here, by the parent's chunk and offset."""
        self._watchers: dict[ChunkId, dict[str, None]] = {}
        """The nodes that watch each chunk of this node, as an ordered set."""

    def on_view(self) -> None:
        self._watchers.clear()
        for chunk in self._edges:
            self._send_to_home(WatchChunk(*chunk))

    # At the dependants' home.

    def add(self, dependants: Dependants, parents: Mapping[int, list[Parent]]) -> None:
        chunks: dict[ChunkId, None] = {}
        for offset, each in parents.items():
            for parent in each:
                chunk = (dependants.job if parent.job is None else parent.job, parent.chunk)
                edges = self._edges.setdefault(chunk, {}).setdefault(parent.offset, [])
                edges.append(_Edge(dependants, offset, parent.may_fail))
                chunks[chunk] = None
        for chunk in chunks:
            self._send_to_home(WatchChunk(*chunk))

    def on_codes(self, parents: ChunkCodes) -> None:
        edges = self._edges.get((parents.job, parents.chunk))
        if edges is None:
            return
        resolved: dict[Dependants, Resolved] = {}
        codes = parents.codes or b""
        ended = [at for at in edges if at >= len(codes) or codes[at] not in UNFINISHED]
        for at in ended:
            if kept := [edge for edge in edges.pop(at) if not _apply(edge, parents, at, resolved)]:
                edges[at] = kept
        if not edges:
            del self._edges[parents.job, parents.chunk]
            self._send_to_home(WatchChunk(parents.job, parents.chunk, is_wanted=False))
        for dependants, offsets in resolved.items():
            if any(offsets):
                dependants.on_resolved(offsets)

    def _send_to_home(self, watch: WatchChunk) -> None:
        if home := self._peers.view.primary(self._peers.home_of(watch.job, watch.chunk)):
            self._peers.send(home.name, watch)

    # At the parents' home.

    def on_watch(self, node: str, watch: WatchChunk) -> None:
        watchers = self._watchers.setdefault((watch.job, watch.chunk), {})
        if watch.is_wanted:
            watchers[node] = None
        else:
            watchers.pop(node, None)
        if not watchers:
            del self._watchers[watch.job, watch.chunk]

    def is_watched(self, job: int, chunk: int) -> bool:
        return (job, chunk) in self._watchers

    def watched_in(self, partition: int) -> Iterator[ChunkId]:
        return (chunk for chunk in self._watchers if self._peers.home_of(*chunk) == partition)

    def publish(self, codes: ChunkCodes) -> None:
        for node in self._watchers.get((codes.job, codes.chunk), ()):
            self._peers.send(node, codes)


def _apply(edge: _Edge, parents: ChunkCodes, at: int, resolved: dict[Dependants, Resolved]) -> bool:
    """Count the end of the parent `at` for its dependant. False: the edge must be kept."""
    dependants, offset = edge.dependants, edge.offset
    if offset not in dependants:
        return True
    code = parents.codes[at] if parents.codes and at < len(parents.codes) else StateCode.CANCELLED
    is_met = code == StateCode.SUCCEEDED or (edge.may_fail and code == StateCode.FAILED)
    # A chunk of the same job may not have arrived yet, or not have had the retry that revives it.
    is_premature = parents.codes is None or parents.generation < dependants.generation
    if not is_met and parents.job == dependants.job and is_premature:
        return False
    if dependants not in resolved:
        resolved[dependants] = Resolved([], [], [])
    if is_met:
        dependants.on_parent_met(offset, parents, at, resolved[dependants])
    else:
        dependants.on_parent_failed(offset, resolved[dependants])
    return True
