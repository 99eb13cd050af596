"""The one way in which tasks leave this node for another.

A pipelined task needs its parents' values, and must not be recorded before them. So its grant waits
here until they are recorded, and the node holds its tasks meanwhile.
"""

from collections.abc import Iterator

from matrix.model.peer_messages import Grant
from matrix.model.records import TaskRange
from matrix.node.queues.complete import CompleteQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.peers import Peers


class OutgoingGrants:
    def __init__(self, peers: Peers, queues: RunQueues, complete: CompleteQueue) -> None:
        self._peers = peers
        self._queues = queues
        self._complete = complete
        self._delayed: list[tuple[str, Grant]] = []

    def held(self) -> Iterator[tuple[int, TaskRange]]:
        return (held for _, grant in self._delayed for held in _tasks_in(grant))

    def send(self, peer: str, grant: Grant) -> None:
        must_wait = False
        for job, tasks in _tasks_in(grant):
            if parents := self._complete.parents.of(job, tasks):
                self._complete.hurry_parents(job, tasks.chunk, set(parents))
                must_wait = True
        if must_wait:
            self._delayed.append((peer, grant))
        else:
            self._peers.send(peer, grant)

    def act(self) -> None:
        delayed, self._delayed = self._delayed, []
        for peer, grant in delayed:
            if any(self._complete.parents.of(*held) for held in _tasks_in(grant)):
                self._delayed.append((peer, grant))
            else:
                self._peers.send(peer, grant)

    def on_view(self) -> None:
        """The peer may have gone, and will have given up its steal."""
        delayed, self._delayed = self._delayed, []
        for _, grant in delayed:
            for job, ranges in grant.ranges.items():
                self._queues.add(job, ranges)


def _tasks_in(grant: Grant) -> Iterator[tuple[int, TaskRange]]:
    return ((job, tasks) for job, ranges in grant.ranges.items() for tasks in ranges)
