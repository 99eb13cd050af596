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
from matrix.node.gangs.reservations import Reservations
from matrix.node.lifecycle import Lifecycle
from matrix.node.local.dispatch import Dispatcher
from matrix.node.local.schedule import schedule_pass
from matrix.node.output import Output
from matrix.node.pending_reasons import waiting_for
from matrix.node.reconciliation import Reconciliation
from matrix.node.stealing.idle_registry import IdleRegistry
from matrix.node.stealing.thief import Thief
from matrix.node.stealing.victim import Victim
from matrix.peers import Peers
from zht.errors import Refused
from zht.replica import Replica
from zht.view import View

STARVED_S = 0.5

_MALFORMED = (DecodeError, UnicodeDecodeError, RecursionError)
_decode_message = msgpack.Decoder(p.AnyPeerMessage).decode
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
        self._board = IdleRegistry(peers)
        self._gangs = Gangs(context)
        self._pieces = Reservations(context)
        self.lifecycle = Lifecycle(context, self._pieces, replica.membership.set_stage)
        self.wants_compaction = False
        self._census = Reconciliation(context)
        self._replica = replica
        self.effects, self.receive = replica.effects, replica.receive

    def start(self) -> None:
        self._replica.start(self, {r.SERVICE: self._homes})

    def settle(self) -> Output:
        ready = self._replica.settle()
        compact, self.wants_compaction = self.wants_compaction, False
        return Output(ready, self.launchers.take_orders(), compact, self.lifecycle.has_stopped)

    @property
    def has_lease(self) -> bool:
        # A little short, or we would feed a launcher that has already seen the lease end.
        return self.peers.clock.now < self._leases.until - self.peers.cluster.lease_s / 100

    def on_view(self, view: View) -> None:
        self.peers.on_view()
        self._homes.on_view()
        self.context.trials.on_view()
        self.context.shares.on_view()
        self._thief.on_view()
        self._victim.on_view()
        self._board = IdleRegistry(self.peers)
        self._pieces.on_view()
        self._gangs.on_view()
        self._census.on_view(lenders=self.context.permits.on_view())

    def on_report(self, report: Report) -> None:
        self.launchers.on_report(report)
        if report.starved:
            self.context.starvation.set(STARVED_S)

    def on_message(self, sender: str, body: bytes) -> None:
        message = None
        with contextlib.suppress(*_MALFORMED):
            message = _decode_message(body)
        match message:
            case p.Probe():
                self._victim.on_probe(sender, message)
            case p.Load():
                self._gangs.free_cores[sender] = message.free_cores
                self._thief.on_load(sender, message)
            case p.Steal():
                self._victim.on_steal(sender, message)
            case p.IdleNotice():
                self._board.on_vacancy(sender, message)
            case p.WorkNotice():
                self._board.on_advert(sender, message)
            case p.StealHint():
                self._thief.on_referral(message)
            case p.Grant():
                for job, ranges in message.ranges.items():
                    self.context.shares.add(job, ranges, message.inputs)
                if message.is_stolen:
                    self._thief.on_loot(sender, message)
            case (
                p.Offer()
                | p.ClaimReady()
                | p.PieceStarted()
                | p.PieceEnded()
                | p.Relay(to_holder=True)
            ):
                self._gangs.on_message(sender, message)
            case p.Reserve() | p.Unreserve() | p.StartPiece() | p.AbortPiece() | p.Relay():
                self._pieces.on_message(sender, message)
            case p.WatchChunk():
                self._homes.on_watch(sender, message)
            case p.ChunkCodes():
                self._homes.watches.on_codes(message)
            case p.PermitRequest():
                self._homes.permit_server.on_request(sender, message)
            case p.PermitGrant():
                self.context.permits.on_grant(message)
            case p.PermitRecall():
                self.context.permits.on_recall(message)
            case p.Retried():
                for share in self.context.shares.of_job(message.job):
                    share.failed = 0
            case p.HeldTasks():
                self._homes.on_held_tasks(sender, message)
            case p.HeldTasksSent():
                self._census.on_reported(sender, message)
            case p.ExpectHeldTasks():
                self._homes.on_expect(message)
            case p.Cancelled():
                # With no share there is nothing to remember: a new one fetches the job's record.
                for share in self.context.shares.of_job(message.job):
                    self.context.runs.cancel(share, message.cancels)
            case p.Halt():
                self.lifecycle.stop()
            case p.Halted():
                self.lifecycle.on_halted(sender, message)

    def on_node_request(self, body: bytes) -> bytes:
        try:
            request: r.NodeRequest = _decode_ask(body)
        except _MALFORMED as error:
            raise Refused(f"malformed request: {error}") from error
        match request:
            case r.GetStatus():
                return msgpack.encode(self._status(request.queue_of))
            case r.CancelQueued():
                return msgpack.encode(self._withdraw(request))
            case r.Stop():
                self.lifecycle.stop()
            case r.Drain():
                self.lifecycle.drain()
            case r.Compact():
                self.wants_compaction = True
        return msgpack.encode(None)

    def _withdraw(self, request: r.CancelQueued) -> str:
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

    def act(self) -> None:
        context = self.context
        context.may_launch = self.has_lease and not self.lifecycle.is_stopping
        context.is_accepting = (
            self.has_lease and self.lifecycle.is_up and not context.complete.is_full
        )
        self.launchers.extend_lease(self._leases.until)
        if not self._pieces.has_dying_orphans:
            self._census.report()
        spare, unclaimed = schedule_pass(context, self._dispatcher, self._pieces)
        self._gangs.settle()
        context.permits.settle(is_accepting=context.is_accepting)
        self._thief.settle(spare)
        self._victim.settle(spare, unclaimed)
        self.lifecycle.settle()
        context.complete.flush()
