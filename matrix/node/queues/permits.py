"""Borrows permits for jobs that limit how many of their tasks run at once: one for each slot.

A node asks for them even while its cores are busy, or later jobs would take each core that came
free. It says how many it could use at once, so that the lender can recall the rest.
"""

import itertools
from dataclasses import dataclass

from matrix.model.peer_messages import PermitGrant, PermitRecall, PermitRequest
from matrix.node.local.slots import SlotAllocator
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.peers import Peers
from zht.view import Member

KINDS_CONSIDERED = 256


@dataclass
class _Loan:
    limit: int
    held: int = 0
    wanted: int = 0
    usable: int = 0
    is_recalled: bool = False


class Permits:
    def __init__(self, peers: Peers, ledger: SlotAllocator, shares: RunQueues) -> None:
        self._peers = peers
        self._ledger = ledger
        self._shares = shares
        self._loans: dict[int, _Loan] = {}

    def startable(self, share: RunQueue) -> int:
        """How many of its queued tasks may get a slot now."""
        if (limit := share.spec.max_running) is None:
            return share.startable
        loan = self._loans.setdefault(share.job, _Loan(limit))
        return min(share.startable, loan.held - self._shares.slots_of(share.job))

    def on_grant(self, lend: PermitGrant) -> None:
        self._loans.setdefault(lend.job, _Loan(lend.limit)).held += lend.permits

    def on_recall(self, recall: PermitRecall) -> None:
        if recall.job in self._loans:
            self._loans[recall.job].is_recalled = True

    def on_view(self) -> set[str]:
        """Loans end with their view, so declare anew those that are in use. Says to whom."""
        for job, loan in self._loans.items():
            loan.held = loan.wanted = loan.usable = self._shares.slots_of(job)
            self._send(job, loan, change=loan.held)
        return {lender.name for job in self._loans if (lender := self._lender(job))}

    def settle(self, *, is_accepting: bool) -> None:
        for job, loan in list(self._loans.items()):
            wanted, usable = self._needs(job, loan.limit, is_accepting=is_accepting)
            surplus = max(0, loan.held - (usable if loan.is_recalled else wanted))
            if surplus or (wanted, usable) != (loan.wanted, loan.usable):
                loan.held -= surplus
                loan.wanted, loan.usable = wanted, usable
                self._send(job, loan, change=-surplus)
            loan.is_recalled = False
            if not wanted:
                del self._loans[job]

    def _needs(self, job: int, limit: int, *, is_accepting: bool) -> tuple[int, int]:
        wanted = usable = in_use = self._shares.slots_of(job)
        queued = (share for share in self._shares.ready if share.job == job and share.queue)
        for share in itertools.islice(queued, KINDS_CONSIDERED * is_accepting):
            if share.need is None:
                wanted += share.is_wide and share.startable > 0
                usable += share.is_wide and share.startable > 0
            else:
                wanted += min(share.startable, self._ledger.capacity // share.need - share.slots)
                usable += min(share.startable, self._ledger.free // share.need)
        return max(in_use, min(wanted, limit)), max(in_use, min(usable, limit))

    def _lender(self, job: int) -> Member | None:
        return self._peers.view.primary(self._peers.home_of(job))

    def _send(self, job: int, loan: _Loan, change: int) -> None:
        if lender := self._lender(job):
            self._peers.send(
                lender.name, PermitRequest(job, loan.limit, loan.wanted, loan.usable, change)
            )
