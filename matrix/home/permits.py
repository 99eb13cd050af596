"""Lends the permits of jobs that limit how many of their tasks run at once.

Nothing is stored. In each view, nodes declare the permits that they have in use before they report
their holdings, and lending resumes when every node has reported.
"""

from collections import Counter

from matrix.model.peer_messages import PermitGrant, PermitRecall, PermitRequest
from matrix.peers import Peers


class _Account:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lent: Counter[str] = Counter()
        self.wishes: dict[str, PermitRequest] = {}
        self.recalled: set[str] = set()


class PermitServer:
    """Serves one view."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._accounts: dict[int, _Account] = {}
        self._is_open = False

    def open(self) -> None:
        self._is_open = True
        for job in self._accounts:
            self._lend(job)

    def on_request(self, node: str, borrow: PermitRequest) -> None:
        account = self._accounts.setdefault(borrow.job, _Account(borrow.limit))
        account.lent[node] += borrow.change
        account.wishes[node] = borrow
        account.recalled.discard(node)
        if not borrow.wanted:
            del account.wishes[node]
        if not account.wishes and not account.lent.total():
            del self._accounts[borrow.job]
        elif self._is_open:
            self._lend(borrow.job)

    def _lend(self, job: int) -> None:
        """First to those who have room for a task, and only then to those who wait for room."""
        account = self._accounts[job]
        wishes = account.wishes.items()
        for node, wish in wishes:
            self._top_up(job, node, wish.usable)
        is_short = any(account.lent[node] < wish.usable for node, wish in wishes)
        for node, wish in wishes:
            if not is_short:
                self._top_up(job, node, wish.wanted)
            elif account.lent[node] > wish.usable and node not in account.recalled:
                account.recalled.add(node)
                self._peers.send(node, PermitRecall(job))

    def _top_up(self, job: int, node: str, level: int) -> None:
        account = self._accounts[job]
        permits = min(level - account.lent[node], account.limit - account.lent.total())
        if permits > 0:
            account.lent[node] += permits
            self._peers.send(node, PermitGrant(job, account.limit, permits))
