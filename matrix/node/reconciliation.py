"""On each view, every node reports what it holds to the homes of those tasks.

A home must know that it has heard from everyone, but a report from each node to each home would be
N * N messages. So nodes report only where they have something to say, and tell one collector where
that was. When all have, it tells each home whom to expect.
"""

import itertools

from matrix.model.peer_messages import ExpectHeldTasks, HeldTasks, HeldTasksSent
from matrix.model.records import TaskRange
from matrix.node.context import Context


class Reconciliation:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._peers = context.peers
        self._unsent: dict[str, dict[int, list[TaskRange]]] | None = None
        self._reports: dict[str, tuple[str, ...]] = {}

    def on_view(self, lenders: set[str]) -> None:
        """Taken at the instant of the view: what moves later, moves with a grant of this view.

        `lenders` have just been told of our permits, and our report follows that news.
        """
        context, peers = self._context, self._peers
        self._reports = {}
        self._unsent = {name: {} for name in sorted(lenders)}
        queues = (context.shares, context.runs, context.complete)
        chunks: dict[tuple[int, int], list[TaskRange]] = {}
        for job, task_range in itertools.chain.from_iterable(queue.holdings() for queue in queues):
            chunks.setdefault((job, task_range.chunk), []).append(task_range)
        for (job, chunk), ranges in chunks.items():
            if home := peers.view.primary(peers.home_of(job, chunk)):
                self._unsent.setdefault(home.name, {}).setdefault(job, []).extend(ranges)

    def report(self) -> None:
        if self._unsent is not None:
            for home, ranges in self._unsent.items():
                self._peers.send(home, HeldTasks(ranges))
            self._peers.send(self._peers.coordinator, HeldTasksSent(tuple(self._unsent)))
            self._unsent = None

    def on_reported(self, node: str, reported: HeldTasksSent) -> None:
        view = self._peers.view
        self._reports[node] = reported.homes
        if len(self._reports) < len(view.members):
            return
        expected: dict[str, list[str]] = {}
        for name, homes in self._reports.items():
            for home in homes:
                expected.setdefault(home, []).append(name)
        for home in view.primaries:
            self._peers.send(home, ExpectHeldTasks(expected.get(home, [])))
