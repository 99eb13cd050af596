"""Borrows permits for jobs that limit how many of their tasks run at once: one for each seat."""

from dataclasses import dataclass

from matrix.model.parcels import Borrow, Lend
from matrix.model.resources import Amount
from matrix.peers import Peers
from matrix.scheduling.shares import Share, Shares


@dataclass
class _Loan:
    limit: int
    held: int = 0
    wanted: int = 0


class Permits:
    def __init__(self, peers: Peers, capacity: Amount, shares: Shares) -> None:
        self._peers = peers
        self._capacity = capacity
        self._shares = shares
        self._loans: dict[int, _Loan] = {}

    def startable(self, share: Share) -> int:
        """How many of its queued tasks may get a seat now."""
        if (limit := share.spec.max_running) is None:
            return len(share.queue)
        loan = self._loans.setdefault(share.job, _Loan(limit))
        return min(len(share.queue), loan.held - self._in_use(share.job))

    def on_lend(self, lend: Lend) -> None:
        self._loans.setdefault(lend.job, _Loan(lend.permits)).held += lend.permits

    def on_view(self) -> None:
        """Loans end with their view, so declare anew those that are in use."""
        for job, loan in self._loans.items():
            loan.held = loan.wanted = self._in_use(job)
            self._send(job, loan, change=loan.held)

    def settle(self, *, is_accepting: bool) -> None:
        for job, loan in list(self._loans.items()):
            wanted = in_use = self._in_use(job)
            for share in self._shares.of_job(job) if is_accepting else ():
                if share.is_fetched:
                    loan.limit = share.spec.max_running or loan.limit
                    room = (
                        self._capacity // share.need - share.seats if share.need else share.is_wide
                    )
                    wanted += min(room, len(share.queue))
            wanted = max(in_use, min(wanted, loan.limit))
            surplus = max(0, loan.held - wanted)
            if surplus or wanted != loan.wanted:
                loan.held -= surplus
                loan.wanted = wanted
                self._send(job, loan, change=-surplus)
            if not wanted:
                del self._loans[job]

    def _in_use(self, job: int) -> int:
        return sum(share.seats for share in self._shares.of_job(job))

    def _send(self, job: int, loan: _Loan, change: int) -> None:
        if lender := self._peers.view.primary(self._peers.home_of(job)):
            self._peers.send(lender.name, Borrow(job, loan.limit, loan.wanted, change))
