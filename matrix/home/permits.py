"""Lends the permits of jobs that limit how many of their tasks run at once (--jobs).

Nothing is stored. In each view, nodes declare the permits that they have in use before they report
the tasks that they hold, and lending resumes when every node has reported. They do the same when
the limit is changed.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from matrix.model.peer_messages import PermitGrant, PermitRecall, PermitRequest
from matrix.peers import Peers


@dataclass
class _Account:
    """One job's permits."""

    limit: int
    lent: Counter[str] = field(default_factory=Counter)
    requests: dict[str, PermitRequest] = field(default_factory=dict)
    """The latest request of each node that wants any permits."""
    recalled: set[str] = field(default_factory=set)
    """Nodes that have not answered their PermitRecall yet."""


class PermitServer:
    """Serves one view."""

    def __init__(self, peers: Peers, limit_of: Callable[[int, int], int]) -> None:
        """`limit_of` takes a job and the limit that a node has for it, and gives today's."""
        self._limit_of = limit_of
        self._peers = peers
        self._accounts: dict[int, _Account] = {}
        self._is_open = False

    def open(self) -> None:
        self._is_open = True
        self.lend_all()

    def lend_all(self) -> None:
        for job in self._accounts if self._is_open else ():
            self._lend(job)

    def on_request(self, node: str, request: PermitRequest) -> None:
        account = self._accounts.setdefault(request.job, _Account(request.limit))
        account.lent[node] += request.change
        account.requests[node] = request
        account.recalled.discard(node)
        if not request.wanted:
            del account.requests[node]
        if not account.requests and not account.lent.total():
            del self._accounts[request.job]
        elif self._is_open:
            self._lend(request.job)

    def _lend(self, job: int) -> None:
        """Lend first to nodes that can start a task now, then to nodes that wait for cores.

        While a node that could start a task is short of permits, those that nodes cannot use are
        recalled.
        """
        account = self._accounts[job]
        requests = account.requests.items()
        for node, request in requests:
            self._top_up(job, node, request.usable)
        is_short = any(account.lent[node] < request.usable for node, request in requests)
        for node, request in requests:
            if not is_short:
                self._top_up(job, node, request.wanted)
            elif account.lent[node] > request.usable and node not in account.recalled:
                account.recalled.add(node)
                self._peers.send(node, PermitRecall(job))

    def _top_up(self, job: int, node: str, level: int) -> None:
        account = self._accounts[job]
        room = self._limit_of(job, account.limit) - account.lent.total()
        permits = min(level - account.lent[node], room)
        if permits > 0:
            account.lent[node] += permits
            self._peers.send(node, PermitGrant(job, account.limit, permits))
