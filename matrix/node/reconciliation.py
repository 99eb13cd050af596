"""In each new view, every node reports the tasks that it holds to those tasks' homes.

A home must know that it has heard from everyone, but a report from each node to each home would be
N * N messages. So a node reports only to the homes of tasks that it holds, and tells the
coordinator which homes those were. When every node has, the coordinator tells each home whose
reports to expect. In a large cluster, each relay gathers its members' word for the coordinator.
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
        """The homes to which each node has reported, as far as this one knows."""
        self._awaited = 1
        """For how many nodes this one speaks."""

    def on_view(self, held: Iterable[tuple[int, TaskRange]], permit_servers: set[str]) -> None:
        """`held` is taken at the instant of the view: what moves later, moves with a grant of it.

        `permit_servers` have just been told of our permits, and must wait for our report too.
        """
        peers = self._peers
        self._has_reported, self._homes_told_by = False, {}
        is_coordinator = peers.me == peers.coordinator
        served = peers.view.relays.served_by(peers.me)
        self._awaited = len(peers.view.members) if is_coordinator else 1 + len(served)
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
            sent = HeldTasksSent(tuple(self._unsent))
            self._has_reported, self._unsent = True, {}
            self.on_sent(self._peers.me, sent)

    def on_sent(self, node: str, sent: HeldTasksSent) -> None:
        peers, told_by = self._peers, self._homes_told_by
        told_by |= {node: sent.homes, **sent.others}
        if len(told_by) < self._awaited:
            return
        if peers.me == peers.coordinator:
            self._tell_homes()
        else:
            relay, homes = peers.view.relays.of(peers.me), told_by.pop(peers.me)
            peers.send(relay.name if relay else peers.coordinator, HeldTasksSent(homes, told_by))

    def _tell_homes(self) -> None:
        expected: dict[str, list[str]] = {}
        for name, homes in self._homes_told_by.items():
            for home in homes:
                expected.setdefault(home, []).append(name)
        for home in self._peers.view.primaries:
            self._peers.send(home, ExpectHeldTasks(expected.get(home, [])))
