"""A node as one state machine: routes each event to the machine that it is for."""

import contextlib
from collections.abc import Callable

from msgspec import DecodeError, msgpack

from matrix.home.service import HomeService
from matrix.model import peer_messages as p
from matrix.model import requests as r
from matrix.model.launcher_messages import Report
from matrix.model.resources import CORES
from matrix.model.settings import ClusterSettings, NodeSettings
from matrix.node.context import Context
from matrix.node.gangs.gangs import Gangs
from matrix.node.gangs.reservations import Pieces
from matrix.node.lifecycle import Ending
from matrix.node.local.dispatch import Dispatcher
from matrix.node.local.schedule import serve_line
from matrix.node.pending_reasons import waiting_for
from matrix.node.reconciliation import Census
from matrix.node.stealing.idle_registry import Board
from matrix.node.stealing.thief import Thief
from matrix.node.stealing.victim import Victim
from matrix.peers import Peers
from zht.errors import Refused
from zht.replica import Replica
from zht.view import View

STARVED_S = 0.5

_MALFORMED = (DecodeError, UnicodeDecodeError, RecursionError)
_decode_parcel = msgpack.Decoder(p.AnyParcel).decode
_decode_ask = msgpack.Decoder(r.NodeRequest).decode


class Node:
    """The tenant of a replica. Its shell drives the replica, and carries the launchers' mail."""

    def __init__(
        self,
        replica: Replica,
        cluster: ClusterSettings,
        settings: NodeSettings,
        free_port: Callable[[], int],
    ) -> None:
        self._leases = replica.membership.leases
        peers = self.peers = Peers(replica, cluster)
        context = self.context = Context(peers, settings, free_port)
        self.launchers = context.launchers
        self._homes = HomeService(peers)
        self._dispatcher = Dispatcher(context)
        self._thief = Thief(context)
        self._victim = Victim(context)
        self._board = Board(peers)
        self._gangs = Gangs(context)
        self._pieces = Pieces(context)
        self.ending = Ending(context, self._pieces, replica.membership.set_stage)
        self.wants_compaction = False
        self._census = Census(context)
        replica.services[r.SERVICE] = self._homes
        replica.tenant = self

    @property
    def has_lease(self) -> bool:
        # A little short, or we would feed a launcher that has already seen the lease end.
        return self.peers.agenda.now < self._leases.until - self.peers.cluster.lease_s / 100

    def on_view(self, view: View) -> None:
        self.peers.on_view()
        self._homes.on_view()
        self.context.trials.on_view()
        self.context.shares.on_view()
        self._thief.on_view()
        self._victim.on_view()
        self._board = Board(self.peers)
        self._pieces.on_view()
        self._gangs.on_view()
        self._census.on_view(lenders=self.context.permits.on_view())

    def on_report(self, report: Report) -> None:
        self.launchers.on_report(report)
        if report.starved:
            self.context.starvation.set(STARVED_S)

    def on_parcel(self, sender: str, body: bytes) -> None:
        parcel = None
        with contextlib.suppress(*_MALFORMED):
            parcel = _decode_parcel(body)
        match parcel:
            case p.Probe():
                self._victim.on_probe(sender, parcel)
            case p.Load():
                self._gangs.free_cores[sender] = parcel.free_cores
                self._thief.on_load(sender, parcel)
            case p.Steal():
                self._victim.on_steal(sender, parcel)
            case p.Vacancy():
                self._board.on_vacancy(sender, parcel)
            case p.Advert():
                self._board.on_advert(sender, parcel)
            case p.Referral():
                self._thief.on_referral(parcel)
            case p.Grant():
                for job, lots in parcel.lots.items():
                    self.context.shares.add(job, lots, parcel.inputs)
                if parcel.is_loot:
                    self._thief.on_loot(sender, parcel)
            case (
                p.Offer() | p.Vacant() | p.PieceStarted() | p.PieceEnded() | p.Relay(to_holder=True)
            ):
                self._gangs.on_parcel(sender, parcel)
            case p.Reserve() | p.Unreserve() | p.Start() | p.Abort() | p.Relay():
                self._pieces.on_parcel(sender, parcel)
            case p.Watch():
                self._homes.on_watch(sender, parcel)
            case p.Codes():
                self._homes.watches.on_codes(parcel)
            case p.Borrow():
                self._homes.lender.on_borrow(sender, parcel)
            case p.Lend():
                self.context.permits.on_lend(parcel)
            case p.Recall():
                self.context.permits.on_recall(parcel)
            case p.Retried():
                for share in self.context.shares.of_job(parcel.job):
                    share.failed = 0
            case p.Holdings():
                self._homes.on_holdings(sender, parcel)
            case p.Reported():
                self._census.on_reported(sender, parcel)
            case p.Expect():
                self._homes.on_expect(parcel)
            case p.Cancelled():
                # With no share there is nothing to remember: a new one fetches the job's record.
                for share in self.context.shares.of_job(parcel.job):
                    self.context.runs.cancel(share, parcel.cancels)
            case p.Halt():
                self.ending.stop()
            case p.Halted():
                self.ending.on_halted(sender, parcel)

    def on_ask(self, body: bytes) -> bytes:
        try:
            request: r.NodeRequest = _decode_ask(body)
        except _MALFORMED as error:
            raise Refused(f"malformed request: {error}") from error
        match request:
            case r.Inspect():
                return msgpack.encode(self._status(request.queue_of))
            case r.Withdraw():
                return msgpack.encode(self._withdraw(request))
            case r.Stop():
                self.ending.stop()
            case r.Drain():
                self.ending.drain()
            case r.Compact():
                self.wants_compaction = True
        return msgpack.encode(None)

    def _withdraw(self, request: r.Withdraw) -> str:
        task = (request.job, request.chunk, request.offset)
        if self.context.shares.withdraw(*task):
            return "withdrawn"
        running = ((run.job, run.chunk, run.offset) for run in self.context.runs.running())
        return "running" if task in running else "unknown"

    def _status(self, job: int | None) -> r.NodeStatus:
        context = self.context
        queued = [
            r.Queued(
                share.job,
                list(share.queue),
                waiting_for(context, self._gangs, share),
                not share.unparked,
            )
            for share in context.shares.of_job(job or 0)
            if share.queue
        ]
        ready = sum(len(share.queue) for share in context.shares.ready)
        return r.NodeStatus(
            self.has_lease,
            context.runs.running(),
            queued,
            self.peers.counters,
            free_cores=context.ledger.free[CORES],
            waiting=sum(len(share.queue) for share in context.shares) - ready,
            ready=ready,
            complete=len(context.complete),
        )

    def settle(self) -> None:
        context = self.context
        context.may_launch = self.has_lease and not self.ending.is_stopping
        context.is_accepting = self.has_lease and self.ending.is_up and not context.complete.is_full
        self.launchers.extend_lease(self._leases.until)
        if not self._pieces.has_dying_orphans:
            self._census.report()
        spare, unclaimed = serve_line(context, self._dispatcher, self._pieces)
        self._gangs.settle()
        context.permits.settle(is_accepting=context.is_accepting)
        self._thief.settle(spare)
        self._victim.settle(spare, unclaimed)
        self.ending.settle()
        context.complete.flush()
