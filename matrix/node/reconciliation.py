"""In each new view, every node reports the tasks that it holds to those tasks' homes.

A home must know that it has heard from everyone, but a report from each node to each home would be
N * N messages. So a node reports only to the homes of tasks that it holds, and tells the
coordinator which homes those were. When every node has, the coordinator tells each home whose
reports to expect.
"""

from collections.abc import Iterable

from matrix.model.peer_messages import ExpectHeldTasks, HeldTasks, HeldTasksSent
from matrix.model.records import TaskRange
from matrix.peers import Peers


class Reconciliation:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._has_reported = True
        self._unsent: dict[str, dict[int, list[TaskRange]]] = {}
        """By home and job."""
        self._homes_told_by: dict[str, tuple[str, ...]] = {}
        """On the coordinator: the homes to which each node has reported."""

    def on_view(self, held: Iterable[tuple[int, TaskRange]], permit_servers: set[str]) -> None:
        """`held` is taken at the instant of the view: what moves later, moves with a grant of it.

        `permit_servers` have just been told of our permits, and must wait for our report too.
        """
        peers = self._peers
        self._has_reported, self._homes_told_by = False, {}
        self._unsent = {name: {} for name in sorted(permit_servers)}
        chunks: dict[tuple[int, int], list[TaskRange]] = {}
        for job, tasks in held:
            chunks.setdefault((job, tasks.chunk), []).append(tasks)
        for (job, chunk), ranges in chunks.items():
            if home := peers.view.primary(peers.home_of(job, chunk)):
                self._unsent.setdefault(home.name, {}).setdefault(job, []).extend(ranges)

    def report(self) -> None:
        """Sends the report, once in each view."""
        if not self._has_reported:
            for home, ranges in self._unsent.items():
                self._peers.send(home, HeldTasks(ranges))
            self._peers.send(self._peers.coordinator, HeldTasksSent(tuple(self._unsent)))
            self._has_reported, self._unsent = True, {}

    def on_sent(self, node: str, sent: HeldTasksSent) -> None:
        view = self._peers.view
        self._homes_told_by[node] = sent.homes
        if len(self._homes_told_by) < len(view.members):
            return
        expected: dict[str, list[str]] = {}
        for name, homes in self._homes_told_by.items():
            for home in homes:
                expected.setdefault(home, []).append(name)
        for home in view.primaries:
            self._peers.send(home, ExpectHeldTasks(expected.get(home, [])))
