"""On each view, every node reports what it holds to the homes of those tasks.

A home must know that it has heard from everyone, but a report from each node to each home would be
N * N messages. So nodes report only where they have something to say, and tell one collector where
that was. When all have, it tells each home whom to expect.
"""

import itertools

from matrix.model.peer_messages import Expect, Holdings, Reported
from matrix.model.records import Lot
from matrix.node.context import Context


class Census:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._peers = context.peers
        self._unsent: dict[str, dict[int, list[Lot]]] | None = None
        self._reports: dict[str, tuple[str, ...]] = {}

    def on_view(self, lenders: set[str]) -> None:
        """Taken at the instant of the view: what moves later, moves with a grant of this view.

        `lenders` have just been told of our permits, and our report follows that news.
        """
        context, peers = self._context, self._peers
        self._reports = {}
        self._unsent = {name: {} for name in sorted(lenders)}
        queues = (context.shares, context.runs, context.complete)
        chunks: dict[tuple[int, int], list[Lot]] = {}
        for job, lot in itertools.chain.from_iterable(queue.holdings() for queue in queues):
            chunks.setdefault((job, lot.chunk), []).append(lot)
        for (job, chunk), lots in chunks.items():
            if home := peers.view.primary(peers.home_of(job, chunk)):
                self._unsent.setdefault(home.name, {}).setdefault(job, []).extend(lots)

    def report(self) -> None:
        if self._unsent is not None:
            for home, lots in self._unsent.items():
                self._peers.send(home, Holdings(lots))
            self._peers.send(self._peers.collector, Reported(tuple(self._unsent)))
            self._unsent = None

    def on_reported(self, node: str, reported: Reported) -> None:
        view = self._peers.view
        self._reports[node] = reported.homes
        if len(self._reports) < len(view.members):
            return
        expected: dict[str, list[str]] = {}
        for name, homes in self._reports.items():
            for home in homes:
                expected.setdefault(home, []).append(name)
        for home in view.primaries:
            self._peers.send(home, Expect(expected.get(home, [])))
