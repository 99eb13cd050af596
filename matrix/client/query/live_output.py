"""Asks the nodes what a job's running attempts have printed since it last asked."""

import itertools
import os
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from matrix.client.access import refuse_other_release
from matrix.client.query.reader import JobReader
from matrix.client.session import NODE_S, PendingAnswer, Session
from matrix.model.errors import ClusterError
from matrix.model.job import CHUNK_TASKS
from matrix.model.live_output import Descriptor, Excerpt, OutputQuery
from matrix.model.node_requests import Quoted, ReadOutput

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.002, 0.05


@dataclass
class _Node:
    last_lines: int | None
    """Until its first answer."""
    positions: dict[tuple[int, Descriptor], int] = field(default_factory=dict)
    question: ReadOutput | None = None
    """The one that it has yet to answer."""
    reply: PendingAnswer[Quoted] | None = None
    ended: set[int] = field(default_factory=set)
    """The tasks whose results have been read since that was asked. Its answer may have them."""


class OutputWatch:
    """A node that is slow to answer holds up no other."""

    def __init__(
        self,
        reader: JobReader,
        streams: tuple[Descriptor, ...],
        *,
        last_lines: int | None = None,
        reads_files: bool = False,
    ) -> None:
        """Of the attempts that are running now, only the `last_lines` are read."""
        self.indexes: frozenset[int] | None = None
        """The tasks to read. None stands for all."""
        self._job = reader.id
        self.query = OutputQuery({}, streams, reads_files)
        self._last_lines = last_lines
        self._adopted = {
            (task.job, task.index): reader.inputs(at // CHUNK_TASKS).indexes[at % CHUNK_TASKS]
            for at, task in reader.job.adopted.items()
        }
        self._client, self._numbers = int.from_bytes(os.urandom(7)), itertools.count()
        self.session: Session | None = None
        self._nodes: dict[str, _Node] = {}

    @property
    def silent_nodes(self) -> list[str]:
        return [name for name, node in self._nodes.items() if node.question]

    def on_result(self, index: int) -> None:
        """The caller reads the rest of the task's output from its result."""
        for node in self._nodes.values():
            if node.question:
                node.ended.add(index)

    def read(
        self, session: Session, names: Collection[str], wait_s: float
    ) -> Iterator[tuple[str, Excerpt]]:
        """Yields a node and an excerpt for each stream. An adopted attempt has this job's index."""
        if session is not self.session:
            refuse_other_release(session, "it cannot show the output of running tasks")
            self.session, self._nodes = session, {}
        self._nodes = {name: self._nodes.get(name) or _Node(self._last_lines) for name in names}
        self._last_lines, tasks = None, self._tasks()
        for name, node in self._nodes.items():
            if node.question is None:
                query = replace(
                    self.query, tasks=tasks, positions=node.positions, last_lines=node.last_lines
                )
                node.question = ReadOutput(self._client, next(self._numbers), query)
                node.reply = session.send(name, node.question, NODE_S)
        deadline, pause_s = time.monotonic() + wait_s, _FIRST_PAUSE_S
        while self.silent_nodes and time.monotonic() < deadline:
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            for name in self.silent_nodes:
                yield from ((name, excerpt) for excerpt in self._take_answer(session, name))

    def _tasks(self) -> dict[int, frozenset[int] | None]:
        adopted: dict[int, set[int]] = {}
        for (job, theirs), ours in self._adopted.items():
            if self.indexes is None or ours in self.indexes:
                adopted.setdefault(job, set()).add(theirs)
        return {self._job: self.indexes} | {job: frozenset(some) for job, some in adopted.items()}

    def _take_answer(self, session: Session, name: str) -> Iterable[Excerpt]:
        node = self._nodes[name]
        assert node.question is not None and node.reply is not None
        if not node.reply.is_done:
            return ()
        try:
            answer = node.reply.result()
        except ClusterError:
            answer = "unknown"
        if isinstance(answer, str):
            # A new number, as a launcher may yet answer the question that the node has dropped.
            if answer == "unknown":
                node.question = replace(node.question, number=next(self._numbers))
            again = replace(node.question, query=None) if answer == "busy" else node.question
            node.reply = session.send(name, again, NODE_S)
            return ()
        positions = {(one.attempt, one.stream): one.start + len(one.data) for one in answer}
        self._nodes[name] = _Node(None, positions)
        ours = (replace(x, index=self._adopted.get((x.job, x.index), x.index)) for x in answer)
        return [excerpt for excerpt in ours if excerpt.index not in node.ended]
