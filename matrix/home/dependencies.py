"""Tells waiting tasks what became of their parents.

The edges and every task's state are in the table, so nothing here is stored. A node asks a chunk's
home to send it the chunk's codes after each change, and asks again in each view. Codes are state,
not events, so a repeat is harmless, and an edge is looked at once after its parent has ended.
"""

from collections.abc import Callable, Iterator, Mapping

from matrix.model.job import Parent
from matrix.model.peer_messages import ChunkCodes, WatchChunk
from matrix.model.states import UNFINISHED, StateCode
from matrix.peers import Peers

_Chunk = tuple[int, int]
"""Job and chunk."""


class Graph:
    """One chunk's waiting tasks in one generation. `on_settled` gets the ready and the doomed."""

    def __init__(
        self,
        job: int,
        generation: int,
        parents: Mapping[int, list[Parent]],
        on_settled: Callable[[list[int], list[int]], None],
    ) -> None:
        self.job = job
        self.generation = generation
        self.unmet = {offset: len(each) for offset, each in parents.items()}
        self.on_settled = on_settled

    def abandon(self) -> None:
        self.unmet.clear()


_Edge = tuple[Graph, int, bool]
"""A waiting task by its offset, and whether its parent may fail."""


class Watches:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._edges: dict[_Chunk, dict[int, list[_Edge]]] = {}
        """What waits here, by the parent's chunk and offset."""
        self._watchers: dict[_Chunk, dict[str, None]] = {}
        """The nodes that wait for chunks of ours."""

    def on_view(self) -> None:
        self._watchers.clear()
        for chunk in self._edges:
            self._ask(WatchChunk(*chunk))

    def add(self, graph: Graph, parents: Mapping[int, list[Parent]]) -> None:
        chunks: dict[_Chunk, None] = {}
        for offset, each in parents.items():
            for parent in each:
                chunk = (graph.job if parent.job is None else parent.job, parent.chunk)
                children = self._edges.setdefault(chunk, {}).setdefault(parent.offset, [])
                children.append((graph, offset, parent.may_fail))
                chunks[chunk] = None
        for chunk in chunks:
            self._ask(WatchChunk(*chunk))

    def on_codes(self, news: ChunkCodes) -> None:
        edges = self._edges.get((news.job, news.chunk))
        if edges is None:
            return
        settled: dict[Graph, tuple[list[int], list[int]]] = {}
        codes = news.codes or b""
        ended = [at for at in edges if at >= len(codes) or codes[at] not in UNFINISHED]
        for at in ended:
            code = codes[at] if at < len(codes) else StateCode.CANCELLED
            if undecided := [
                edge for edge in edges.pop(at) if not _settle(edge, code, news, settled)
            ]:
                edges[at] = undecided
        if not edges:
            del self._edges[news.job, news.chunk]
            self._ask(WatchChunk(news.job, news.chunk, is_wanted=False))
        for graph, (ready, doomed) in settled.items():
            graph.on_settled(ready, doomed)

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

    def watched_in(self, partition: int) -> Iterator[_Chunk]:
        return (chunk for chunk in self._watchers if self._peers.home_of(*chunk) == partition)

    def publish(self, codes: ChunkCodes) -> None:
        for node in self._watchers.get((codes.job, codes.chunk), ()):
            self._peers.send(node, codes)

    def _ask(self, watch: WatchChunk) -> None:
        if home := self._peers.view.primary(self._peers.home_of(watch.job, watch.chunk)):
            self._peers.send(home.name, watch)


def _settle(
    edge: _Edge, code: int, news: ChunkCodes, settled: dict[Graph, tuple[list[int], list[int]]]
) -> bool:
    """Whether the edge is done with."""
    graph, offset, may_fail = edge
    if offset not in graph.unmet:
        return True
    is_met = code == StateCode.SUCCEEDED or (may_fail and code == StateCode.FAILED)
    # A chunk of the same job may be yet to arrive, or yet to hear of the retry that revives it.
    is_premature = news.codes is None or news.generation < graph.generation
    if not is_met and news.job == graph.job and is_premature:
        return False
    graph.unmet[offset] -= 1
    if not (is_met and graph.unmet[offset]):
        del graph.unmet[offset]
        ready, doomed = settled.setdefault(graph, ([], []))
        (ready if is_met else doomed).append(offset)
    return True
