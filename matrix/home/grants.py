"""Gives a partition's ready tasks their holders."""

from collections.abc import Mapping

from matrix.home.assignment import assign, near_inputs
from matrix.model.job import Chunk
from matrix.model.peer_messages import Grant
from matrix.model.records import TaskRange
from matrix.model.requests import Release
from matrix.model.values import ValueFile
from matrix.peers import Peers
from zht.service import Partition


class Granter:
    """In each view it grants nothing until it is opened: recovery finds those tasks unheld."""

    def __init__(self, partition: Partition, peers: Peers) -> None:
        self._partition = partition
        self._peers = peers
        self._opened_in = 0

    @property
    def is_open(self) -> bool:
        return self._opened_in == self._peers.view.number

    def open(self) -> None:
        self._opened_in = self._peers.view.number

    def grant(
        self,
        release: Release,
        ranges: list[TaskRange],
        entry: str | None = None,
        inputs: Chunk | None = None,
        *,
        is_speculative: bool = False,
    ) -> None:
        if not (ranges and self.is_open):
            return
        if release.assignment is not None:
            by_node = assign(self._peers, release.job, ranges, release.assignment)
            for node, assigned in by_node.items():
                self._send(Grant({release.job: assigned}), node)
        elif is_speculative:
            self._peers.send(self._peers.me, Grant({release.job: ranges}, inputs=inputs))
        else:
            self._send(Grant({release.job: ranges}, inputs=inputs), entry)

    def grant_near(
        self,
        release: Release,
        ranges: list[TaskRange],
        input_files: Mapping[int, list[ValueFile]],
    ) -> None:
        """Each task goes to the node that has most of its input."""
        singles = (task for tasks in ranges for task in tasks.tasks())
        for node, tasks in near_inputs(self._peers, singles, input_files).items():
            self.grant(release, tasks, node)

    def _send(self, grant: Grant, node: str | None) -> None:
        """Once our writes are replicated, send it to `node` if that takes work, or else here."""
        peers = self._peers
        view = peers.view

        def send() -> None:
            # In a later view, recovery finds that no node holds these tasks.
            if peers.view is view:
                peers.send(node if node in peers.capacities else peers.me, grant)

        self._partition.after_commit(send)
