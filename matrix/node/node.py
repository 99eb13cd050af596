"""Builds the parts of a node, and routes each event to the part that it is for."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from msgspec import msgpack

from matrix.home.service import HomeService
from matrix.model import events as e
from matrix.model import node_requests as n
from matrix.model import peer_messages as p
from matrix.model import requests as r
from matrix.model.launcher_messages import Report
from matrix.model.records import TaskRange
from matrix.model.resources import CORES, MEMORY
from matrix.model.settings import ClusterSettings, NodeSettings
from matrix.model.states import Crashes
from matrix.node.attempts.attempts import Attempts
from matrix.node.attempts.reruns import MemoryReruns
from matrix.node.events import EventLog
from matrix.node.fill.planner import FillPlanner
from matrix.node.gangs.gangs import Gangs
from matrix.node.gangs.reservations import Reservations
from matrix.node.health.checks import HealthChecks
from matrix.node.health.stalls import StallWatch
from matrix.node.lifecycle import Lifecycle
from matrix.node.load import LoadMeter
from matrix.node.local.dispatch import Dispatcher
from matrix.node.local.exits import DelayedReports
from matrix.node.local.launchers import Launchers
from matrix.node.local.memory_guard import MemoryGuard
from matrix.node.local.schedule import schedule_pass
from matrix.node.local.slots import SlotAllocator
from matrix.node.local.waiting import WaitingTasks
from matrix.node.output import Output, Rejoin
from matrix.node.pending_reasons import pending_reason
from matrix.node.questions import Questions
from matrix.node.queues.complete import CompleteQueue
from matrix.node.queues.outgoing import OutgoingGrants
from matrix.node.queues.permits import Permits
from matrix.node.queues.run_queue import Standing
from matrix.node.queues.run_queues import RunQueues
from matrix.node.queues.specs import SpecFetcher
from matrix.node.queues.walltime import WalltimeLimit
from matrix.node.reconciliation import Reconciliation
from matrix.node.state import NodeState
from matrix.node.stealing.idle_registry import IdleRegistry
from matrix.node.stealing.thief import Thief
from matrix.node.stealing.victim import Victim
from matrix.node.values import NodeValues
from matrix.peers import Peers
from matrix.planning.moldable.replan import Plan
from zht.effects import Received
from zht.errors import Refused
from zht.messages import Request
from zht.net.wire import MALFORMED
from zht.replica import Replica
from zht.view import View

_decode_message = msgpack.Decoder(p.AnyPeerMessage).decode
_decode_request = msgpack.Decoder(n.NodeRequest | e.GetEvents).decode
_STOP = msgpack.encode(n.Stop())


class Node:
    """One incarnation of a node, around its replica of the table.

    Its shell calls `start`. Then, in each turn, it advances the clock and calls any of `receive`,
    `effects.on_synced`, `on_report`, `on_launcher_replaced`, `on_persisted`, `on_repaired`,
    `on_planned`, `on_keeper_exit` and `stop`, and performs what `settle` returns. While a turn
    waits for the file system, it calls `settle_blocked`. The replica calls `on_view`, `on_message`,
    `on_node_request` and `act`.

    The parts are public so that the simulator can check them. Nothing outside changes them.
    """

    def __init__(
        self,
        replica: Replica,
        cluster: ClusterSettings,
        settings: NodeSettings,
        unix_time: float,
        free_port: Callable[[], int],
    ) -> None:
        self._replica = replica
        self.effects, self.receive = replica.effects, replica.receive
        pilot = settings.pilot or cluster.first_pilot
        peers = self.peers = Peers(replica, cluster, pilot, unix_time)
        self._homes = HomeService(peers)
        self._reconciliation = Reconciliation(peers)
        events = self._events = EventLog(lambda: peers.unix_time)
        state = self.state = NodeState()
        self._must_compact = False

        slots = self.slots = SlotAllocator(settings)
        waiting = self.waiting = WaitingTasks(peers.clock, slots)
        launchers = self.launchers = Launchers(
            peers.clock, settings.capacity[CORES], settings.capacity[MEMORY]
        )
        self._reports = DelayedReports(
            peers.clock, launchers.on_report, in_allocation=pilot.allocation is not None
        )
        self._questions = Questions(launchers)
        memory = self.memory = MemoryGuard(slots, launchers, waiting)

        standings: dict[int, Standing] = {}
        values = self._values = NodeValues(peers)
        complete = self.complete = CompleteQueue(peers, values)
        specs = self._specs = SpecFetcher(peers)
        queues = self.queues = RunQueues(peers, events, settings, specs, complete, standings)
        self._stalls = StallWatch(
            replica.effects, replica.membership.stalls, events, launchers, queues, waiting
        )
        outgoing = self._outgoing = OutgoingGrants(peers, queues, complete)
        permits = self._permits = Permits(peers, slots, queues, waiting)
        health = self._health = HealthChecks(peers, events, queues, outgoing, standings)
        walltime = self._walltime = WalltimeLimit(peers, events, queues)
        attempt_ids = itertools.count(1)
        reruns = MemoryReruns(peers, events, memory, outgoing)
        attempts = self.attempts = Attempts(
            peers, state, events, attempt_ids, queues, complete, health, walltime, values, reruns
        )

        self._fills = FillPlanner(peers, state, events, slots, queues, attempts, walltime)
        self.dispatcher = Dispatcher(
            peers,
            events,
            slots,
            launchers,
            queues,
            permits,
            attempts,
            health,
            waiting,
            memory,
            free_port,
        )
        self._thief = Thief(peers, state, slots, queues, permits, health, waiting)
        self._victim = Victim(peers, queues, outgoing, permits, self.dispatcher)
        self._idle_registry = IdleRegistry(peers)
        self._load = LoadMeter(peers, queues, attempts)
        self._gangs = Gangs(peers, state, queues, permits, attempts)
        self.reservations = Reservations(
            peers,
            state,
            events,
            attempt_ids,
            slots,
            launchers,
            queues,
            permits,
            values,
            waiting,
            free_port,
        )
        self.lifecycle = Lifecycle(
            peers,
            replica.membership,
            state,
            events,
            walltime,
            queues,
            attempts,
            complete,
            outgoing,
            values,
            self.reservations,
            launchers,
        )

    # For the shell.

    def start(self, rejoin: Rejoin | None = None) -> None:
        """`rejoin` is how the previous incarnation ended, if it was evicted."""
        self._replica.start(self, {r.SERVICE: self._homes})
        if rejoin is not None:
            self.lifecycle.continue_from(rejoin)
        if walltime := self.peers.pilot.walltime:
            self.lifecycle.set_walltime(walltime.stops_at - self._events.now, walltime.usable_s)

    def on_report(self, launcher: int, report: Report) -> None:
        self._stalls.on_report(launcher, report)
        self._questions.on_report(report)
        if self.memory:
            self.memory.on_report(launcher, report)
        self._reports.add(launcher, report)

    def on_launcher_replaced(self, launcher: int) -> None:
        """A launcher died, what it had started is dead, and a new one stands in its place."""
        self._reports.release_all(launcher)
        self.launchers.on_replaced(launcher)
        self._stalls.on_replaced(launcher)
        self.memory.on_replaced(launcher)
        self._questions.forget_all()

    def on_persisted(self, order: int, errors: Mapping[str, str]) -> None:
        """`errors` are by the file's name. Each completes "the result could not be kept: ..."."""
        self._values.on_persisted(order, errors)

    def on_repaired(self, view: int) -> None:
        self._values.on_repaired(view)

    def on_planned(self, order: int, plan: Plan | None) -> None:
        self._fills.on_planned(order, plan)

    def on_keeper_exit(self) -> None:
        self.peers.on_keeper_exit()

    def stop(self, reason: e.StopReason) -> None:
        self.lifecycle.stop(reason)

    def settle(self) -> Output:
        if self._reports:
            self._reports.release_due()
        self.lifecycle.watch_lease()
        table = self._replica.settle()
        end = self.lifecycle.end(table)
        compact, self._must_compact = self._must_compact, False
        orders, events = self.launchers.take_orders(), self._events.take_new()
        silent, value_orders = self._stalls.take_silent(), self._values.take_orders()
        search = self._fills.take_order()
        return Output(
            table, orders, events, compact, end, silent, value_orders=value_orders, search=search
        )

    def settle_blocked(self, blocked_s: float, received: Received) -> Output:
        table = self._replica.settle_blocked(blocked_s, received)
        self.launchers.extend_lease(self._replica.membership.leases.until)
        has_stop = any(isinstance(one, Request) and one.body == _STOP for _, one in received)
        leases = self.launchers.take_leases()
        return Output(table, leases, [], False, None, is_blocked=True, has_missed_stop=has_stop)

    @property
    def has_lease(self) -> bool:
        return self.lifecycle.has_lease

    @property
    def has_delayed_reports(self) -> bool:
        return bool(self._reports)

    @property
    def counters(self) -> n.Counters:
        return n.Counters(
            messages=self.peers.messages_sent,
            steals=self._thief.steals,
            backoffs=self._gangs.backoffs,
            stolen=self._thief.stolen,
            finished=self.attempts.finished,
            moved_bytes=self._values.moved_bytes,
        )

    def held_tasks(self) -> Iterator[tuple[int, TaskRange]]:
        """With their jobs: those that are queued, running, or waiting to be recorded."""
        parts = self.queues, self._outgoing, self.attempts, self.complete
        return itertools.chain.from_iterable(part.held() for part in parts)

    # For the replica.

    def act(self) -> None:
        """Schedule. `settle` has the replica call this, and again after any message to itself."""
        self.lifecycle.before_scheduling()
        is_in_force = self._replica.membership.mandate.is_view_in_force
        if is_in_force and not self.reservations.has_dying_orphans:
            self._reconciliation.report()
        if self.memory:
            self.memory.act()
        self._fills.before_scheduling()
        now = self.peers.clock.now
        free = schedule_pass(
            now, self.state, self.slots, self.queues, self.dispatcher, self.reservations
        )
        self._gangs.act()
        self._permits.act(is_accepting=self.state.is_accepting)
        self._walltime.act(free.spare)
        self._fills.after_scheduling(free.spare)
        self._thief.act(free.spare)
        self._victim.act(free)
        self._outgoing.act()
        self.lifecycle.after_scheduling()
        self.complete.flush()

    def on_view(self, view: View) -> None:
        self._events.add_view(self.peers.view, view)
        self.peers.on_view()
        self._specs.on_view()
        self.lifecycle.on_view()
        self._homes.on_view()
        self._values.on_view()
        self._outgoing.on_view()
        self.complete.hurry_all()  # The homes have forgotten which parents have finished here.
        self._health.on_view()
        self.queues.place_all()
        self._thief.on_view()
        self._victim.on_view()
        self._idle_registry = IdleRegistry(self.peers)
        self.reservations.on_view()
        self._gangs.on_view()
        permit_servers = self._permits.on_view()
        self._reconciliation.on_view(self.held_tasks(), permit_servers)

    def on_message(self, sender: str, body: bytes) -> None:
        message = None
        with contextlib.suppress(*MALFORMED):
            message = _decode_message(body)
        match message:
            case p.Probe():
                self._victim.on_probe(sender, message)
            case p.Load():
                self._gangs.on_load(sender, message)
                self._thief.on_load(sender, message)
            case p.Steal():
                self._victim.on_steal(sender, message)
            case p.IdleNotice():
                self._idle_registry.on_idle_notice(sender, message)
            case p.WorkNotice():
                self._idle_registry.on_work_notice(sender, message)
            case p.StealHint():
                self._thief.on_hint(message)
            case p.Grant():
                self._on_grant(sender, message)
            case p.Offer() | p.ClaimReady() | p.PieceStarted() | p.PieceEnded():
                self._gangs.on_message(sender, message)
            case p.PieceToPiece(to_holder=True):
                self._gangs.on_message(sender, message)
            case p.Reserve() | p.Unreserve() | p.StartPiece() | p.AbortPiece() | p.PieceToPiece():
                self.reservations.on_message(sender, message)
            case p.WatchChunk():
                self._homes.on_watch(sender, message)
            case p.ChunkCodes():
                self._homes.on_chunk_codes(message)
            case p.ParentsFinished():
                self._homes.on_parents_finished(sender, message)
            case p.RecordParents():
                self.complete.hurry_parents(message.job, message.chunk, set(message.offsets))
            case p.PermitRequest():
                self._homes.on_permit_request(sender, message)
            case p.PermitGrant():
                self._permits.on_grant(message)
            case p.PermitRecall():
                self._permits.on_recall(message)
            case p.HeldTasks():
                self._homes.on_held_tasks(sender, message)
            case p.HeldTasksSent():
                self._reconciliation.on_sent(sender, message)
            case p.ExpectHeldTasks():
                self._homes.on_expect(message)
            case p.FetchSpec():
                self._specs.on_fetch(sender, message)
            case p.SpecFetched():
                self._specs.on_fetched(message)
            case p.Retried():
                self.attempts.on_retried(message.job)
            case p.Cancelled():
                self.attempts.cancel(message.job, message.cancels)
            case p.Widened():
                self.queues.widen(message.job, message.eligibility)
            case p.Overridden():
                self._on_overridden(sender, message)
            case p.OverridesSeen():
                self._homes.on_overrides_seen(sender, message)
            case p.Survey():
                self._on_survey(sender, message)
            case p.Surveyed():
                self._homes.on_surveyed(sender, message)
            case p.Dismiss():
                self.lifecycle.dismiss()
            case p.NoHeir():
                self.lifecycle.on_no_heir()
            case p.Halt():
                self.lifecycle.stop("cluster")
            case p.Halted():
                self.lifecycle.on_halted(sender, message)

    def on_node_request(self, body: bytes) -> bytes:
        try:
            request: n.NodeRequest | e.GetEvents = _decode_request(body)
        except MALFORMED as error:
            raise Refused(f"malformed request: {error}") from error
        match request:
            case n.GetStatus():
                return msgpack.encode(self._status(request.queue_of))
            case e.GetEvents():
                return msgpack.encode(self._events.concerning(request.job))
            case n.CancelQueued():
                return msgpack.encode(self._cancel_queued(request))
            case n.StampFiles():
                return msgpack.encode(self._questions.stamp_files(request))
            case n.ReadOutput():
                return msgpack.encode(self._questions.read_output(request))
            case n.EndWorkers():
                return msgpack.encode(self._questions.end_workers(request))
            case n.Stop():
                self.lifecycle.stop("request")
            case n.Drain():
                self.lifecycle.drain()
            case n.Leave():
                self.lifecycle.stop("signal")
            case n.Compact():
                self._must_compact = True
        return msgpack.encode(None)

    def _on_grant(self, sender: str, grant: p.Grant) -> None:
        for job, ranges in grant.ranges.items():
            spans = e.spans_of(ranges)
            has_crashes = any(tasks.crashes is not Crashes.NONE for tasks in ranges)
            self._events.add(
                e.Received(self._events.now, job, spans, sender, grant.is_stolen, has_crashes)
            )
            self.queues.add(job, ranges, grant.inputs)
        if grant.is_stolen:
            self._thief.on_stolen(sender, grant)

    def _on_overridden(self, sender: str, message: p.Overridden) -> None:
        job, overrides = message.job, message.overrides
        self.queues.override(job, overrides)
        if overrides.max_running is not None:
            self._permits.on_new_limit(job, overrides.max_running)
        self.peers.send(sender, p.OverridesSeen(job, overrides.version))

    def _on_survey(self, sender: str, survey: p.Survey) -> None:
        if survey.prospects != self.peers.prospects:
            self.peers.on_prospects(survey.prospects)
            self.queues.place_all()
        if survey.gives_up:
            self.queues.fail_hopeless()
        loads = self._load.groups(is_stopping=self.state.is_stopping)
        groups = list(loads) if survey.prospects else []
        jobs, idle_s = self._homes.active_jobs(), self.lifecycle.idle_s
        self.peers.send(
            sender, p.Surveyed(survey.round, groups, jobs, idle_s, self.attempts.finished)
        )

    def _cancel_queued(self, request: n.CancelQueued) -> Literal["withdrawn", "running", "unknown"]:
        """On the wire, "withdrawn" means that the task was queued here, and is now cancelled."""
        task = (request.job, request.chunk, request.offset)
        if self.queues.cancel_unstarted(*task):
            return "withdrawn"
        running = ((one.job, one.chunk, one.offset) for one in self.attempts.running())
        return "running" if task in running else "unknown"

    def _status(self, job: int | None) -> n.NodeStatus:
        now = self.peers.unix_time
        parts = self.state, self.slots, self._permits, self.attempts, self._gangs, self.waiting, now
        queued = [
            n.Queued(
                queue.job,
                list(queue.tasks),
                pending_reason(queue, self.dispatcher.awaited_by(queue), *parts),
                self._walltime.is_out_of_time(queue),
            )
            for queue in self.queues.of_job(job or 0)
            if queue.tasks
        ]
        ready = sum(len(queue.tasks) for queue in self.queues.ready)
        return n.NodeStatus(
            self.has_lease,
            self.attempts.running(),
            queued,
            self.counters,
            free_cores=self.slots.free[CORES],
            waiting=sum(len(queue.tasks) for queue in self.queues) - ready,
            ready=ready,
            complete=len(self.complete),
            time=self._events.now,
        )
