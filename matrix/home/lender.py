"""Lends the permits of jobs that limit how many of their tasks run at once.

Nothing is stored. In each view, nodes declare the permits that they have in use before they report
their holdings, and lending resumes when every node has reported.
"""

from collections import Counter

from matrix.model.parcels import Borrow, Lend
from matrix.peers import Peers


class _Account:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lent: Counter[str] = Counter()
        self.wanted: dict[str, int] = {}


class Lender:
    """Serves one view."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._accounts: dict[int, _Account] = {}
        self._is_open = False

    def open(self) -> None:
        self._is_open = True
        for job in self._accounts:
            self._lend(job)

    def on_borrow(self, node: str, borrow: Borrow) -> None:
        account = self._accounts.setdefault(borrow.job, _Account(borrow.limit))
        account.lent[node] += borrow.change
        account.wanted[node] = borrow.wanted
        if not borrow.wanted:
            del account.wanted[node]
        if not account.wanted and not account.lent.total():
            del self._accounts[borrow.job]
        elif self._is_open:
            self._lend(borrow.job)

    def _lend(self, job: int) -> None:
        account = self._accounts[job]
        for node, wanted in account.wanted.items():
            permits = min(wanted - account.lent[node], account.limit - account.lent.total())
            if permits > 0:
                account.lent[node] += permits
                self._peers.send(node, Lend(job, permits))
