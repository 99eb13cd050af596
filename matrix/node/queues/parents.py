"""The calls that have succeeded on this node, are not recorded, and have pipelined dependants.

A dependant that starts now shares its parents' fate: if the node dies, all of them run again, and
if it lives, they are recorded in order. That holds only while the dependant stays on this node.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from matrix.model.job import CHUNK_TASKS
from matrix.model.peer_messages import ParentsFinished
from matrix.model.records import ChunkId, Result, TaskRange
from matrix.model.states import StateCode
from matrix.model.values import ValueFile
from matrix.node.queues.inputs import Inputs
from matrix.peers import Peers


@dataclass(slots=True)
class _ChunkParents:
    pipelined: dict[int, list[int]]
    values: dict[int, bytes] = field(default_factory=dict)
    readers: dict[int, int] = field(default_factory=dict)
    """For each parent that is dropped: how many of its dependants have no result here."""


class UnrecordedParents:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._chunks: dict[ChunkId, _ChunkParents] = {}
        self._unannounced: dict[ChunkId, dict[int, ValueFile | None]] = {}

    def add(self, key: ChunkId, inputs: Inputs, result: Result) -> None:
        """Any other result than a success with pipelined dependants is ignored."""
        offset, outcome = result.offset, result.outcome
        if result.code == StateCode.SUCCEEDED and offset in inputs.dependants:
            if (parents := self._chunks.get(key)) is None:
                parents = self._chunks[key] = _ChunkParents(inputs.chunk.pipelined)
            parents.values[offset] = outcome.value or b""
            if offset in inputs.chunk.dropped:
                parents.readers[offset] = inputs.dependants[offset]
            self._unannounced.setdefault(key, {})[offset] = outcome.value_file

    def on_dependant_finished(self, key: ChunkId, offset: int) -> list[int]:
        """Returns the offsets of its parents whose values nobody needs any more."""
        if (parents := self._chunks.get(key)) is None:
            return []
        read = [at for at in parents.pipelined.get(offset, ()) if at in parents.readers]
        for at in read:
            parents.readers[at] -= 1
        return [at for at in read if not parents.readers[at]]

    def announce(self) -> None:
        """Tell the chunks' homes, which may then grant the dependants."""
        peers = self._peers
        while self._unannounced:
            key, files = self._unannounced.popitem()
            if home := peers.view.primary(peers.home_of(*key)):
                peers.send(home.name, ParentsFinished(*key, files))

    def on_recorded(self, key: ChunkId, results: Iterable[Result]) -> None:
        if parents := self._chunks.get(key):
            for result in results:
                parents.values.pop(result.offset, None)
                parents.readers.pop(result.offset, None)
            if not parents.values:
                del self._chunks[key]

    def of(self, job: int, tasks: TaskRange) -> list[int]:
        """The offsets of these tasks' unrecorded parents."""
        if (parents := self._chunks.get((job, tasks.chunk))) is None:
            return []
        each = (parents.pipelined.get(offset, ()) for offset in range(tasks.start, tasks.stop))
        return [at for offsets in each for at in offsets if at in parents.values]

    def values_for(self, job: int, task: TaskRange) -> dict[int, bytes] | None:
        """As `Attempt.parent_values`."""
        if not (offsets := self.of(job, task)):
            return None
        values, first = self._chunks[job, task.chunk].values, task.chunk * CHUNK_TASKS
        return {first + at: values[at] for at in offsets}
