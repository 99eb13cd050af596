"""How a node ends: it drains, leaves, stops or gives up, or it is evicted and joins again.

Draining hands the queued tasks over, lets running tasks finish, and waits for the partitions and
value files to move. Leaving does the same, but kills the running tasks: the node's allocation is
ending, and it has *heirs*, which are the other pilots. Stopping moves nothing: it kills the tasks,
records the finished ones, and exits.
"""

from msgspec.structs import replace

from matrix.model import events as e
from matrix.model.peer_messages import Grant, Halted, NoHeir
from matrix.model.policies import default_margin_s
from matrix.model.states import NoLane
from matrix.node.attempts.attempts import Attempts
from matrix.node.events import EventLog
from matrix.node.gangs.reservations import Reservations
from matrix.node.local.launchers import Launchers
from matrix.node.output import Exit, Rejoin
from matrix.node.queues.complete import CompleteQueue
from matrix.node.queues.outgoing import OutgoingGrants
from matrix.node.queues.run_queues import RunQueues
from matrix.node.queues.walltime import WalltimeLimit
from matrix.node.state import NodeState, Phase
from matrix.node.values import NodeValues
from matrix.peers import Peers
from zht.effects import Timing
from zht.membership.protocol import Membership
from zht.replica import Ready

LINGER_S = 2.0
"""How long a stopping node serves its partitions for peers that are still recording."""
WARNING_PINGS = 2
"""A node that has had no lease for this many pings says so."""
ABANDONED_LEASES = 12
"""After so many leases' time without one, a node stops, unless it is meant to stay.

So does a node that has been trying to leave for that long.
"""
NEAR_END_S = 5.0
"""A stop this close to the walltime's end is put down to that end, as hosts' clocks differ."""


class Lifecycle:
    def __init__(
        self,
        peers: Peers,
        membership: Membership,
        state: NodeState,
        events: EventLog,
        walltime: WalltimeLimit,
        queues: RunQueues,
        attempts: Attempts,
        complete: CompleteQueue,
        outgoing: OutgoingGrants,
        values: NodeValues,
        reservations: Reservations,
        launchers: Launchers,
    ) -> None:
        self._peers = peers
        self._membership = membership
        self._state = state
        self._events = events
        self._walltime = walltime
        self._queues = queues
        self._attempts = attempts
        self._complete = complete
        self._outgoing = outgoing
        self._values = values
        self._reservations = reservations
        self._launchers = launchers
        self._ping_s = Timing(peers.cluster.lease_s).ping_s
        self._margin_s = peers.cluster.lease_s / 100
        self._looked_at = peers.clock.now
        self._without_lease_s = 0.0
        self._has_recorded = self._have_all_recorded = False
        self._halted: set[str] = set()
        self._walltime_end = peers.clock.timer(lambda: self.stop("walltime"))
        self._linger = peers.clock.timer(lambda: None)
        self._leaving_end = peers.clock.timer(self._stop_leaving)
        self._cause: e.StopReason | None = None
        """Why the node is going, unless a user has drained it."""
        self._busy_at, self._is_busy = peers.clock.now, True

    @property
    def has_lease(self) -> bool:
        # A little short, or we would feed a launcher that has already seen the lease end.
        return self._peers.clock.now < self._membership.leases.until - self._margin_s

    @property
    def is_vouched_for(self) -> bool:
        """The voters have just renewed its lease, and it is not about to outlive them."""
        asked_at = self._membership.leases.until - self._peers.cluster.lease_s
        is_fresh = self._peers.clock.now - asked_at < WARNING_PINGS * self._ping_s
        return is_fresh and not self._state.is_stopping

    @property
    def misses_a_member(self) -> bool:
        """Only a voter does."""
        return self._membership.mandate.is_in_doubt

    @property
    def is_cut_off(self) -> bool:
        return self._cause == "signal" or self._walltime.left_s < NEAR_END_S

    @property
    def idle_s(self) -> float:
        """For how long the node could have run tasks, and has not."""
        return 0.0 if self._is_busy else self._peers.clock.now - self._busy_at

    def continue_from(self, rejoin: Rejoin) -> None:
        self._without_lease_s = rejoin.without_lease_s
        if rejoin.is_draining:
            self.drain()

    def set_walltime(self, left_s: float, whole_s: float) -> None:
        """Stop after `left_s` of `whole_s`, and start nothing that the stop would cut off."""
        self._walltime.set(left_s, whole_s)
        self._walltime_end.set(max(left_s, 0))

    def drain(self) -> None:
        if self._state.phase is Phase.UP and self._peers.others:
            self._state.enter(Phase.DRAINING)
            self._events.add(e.Draining(self._events.now))
            self._membership.set_stage("draining")

    def dismiss(self) -> None:
        if self._state.phase is Phase.UP and self._peers.others:
            self._cause = "cluster"
            self.drain()

    def on_view(self) -> None:
        if self._state.phase is Phase.LEAVING and not self._heirs():
            self._stop_leaving()
        elif self._state.phase is Phase.DRAINING and not self._peers.others:
            self._cause = None
            self._state.enter(Phase.UP)
            self._events.add(e.DrainCancelled(self._events.now))
            self._membership.set_stage("up")

    def stop(self, reason: e.StopReason) -> None:
        peers, phase = self._peers, self._state.phase
        is_pilot_ending = reason in ("signal", "walltime")
        if phase is Phase.STOPPING or (phase is Phase.LEAVING and is_pilot_ending):
            return
        self._cause = reason
        if is_pilot_ending and self._membership.is_member and self._heirs():
            self._kill_all(Phase.LEAVING, reason)
            self._membership.set_stage("draining")
            self._leaving_end.set(ABANDONED_LEASES * peers.cluster.lease_s)
        else:
            self._halt(reason, is_last=is_pilot_ending)

    def on_no_heir(self) -> None:
        if self._cause is not None and self._state.phase is not Phase.STOPPING:
            self._halt(self._cause, is_last=False)

    def _heirs(self) -> list[str]:
        peers = self._peers
        return [name for name in peers.others if name not in peers.own_capacities]

    def _stop_leaving(self) -> None:
        if self._state.phase is Phase.LEAVING and self._cause is not None:
            self._halt(self._cause, is_last=not self._heirs())

    def _halt(self, reason: e.StopReason, *, is_last: bool) -> None:
        """Of pilots that leave at once, the view keeps one node. So the others must be told."""
        peers = self._peers
        self._kill_all(Phase.STOPPING, reason)
        dying_s = default_margin_s(peers.pilot.usable_s) / 2 if self._awaits_attempts else 0
        self._linger.set(LINGER_S + dying_s)
        if is_last and self._membership.is_member:
            for name in peers.view.by_name:
                if peers.pilot_of(name).name != peers.pilot.name:
                    peers.send(name, NoHeir())

    @property
    def _awaits_attempts(self) -> bool:
        """A task that has outlasted a policy's allocation gets its result only once it is dead."""
        return self._peers.pilot.batch_job is not None and self._walltime.left_s < NEAR_END_S

    def _kill_all(self, phase: Phase, reason: e.StopReason) -> None:
        self._state.enter(phase)
        self._events.add(e.Stopping(self._events.now, reason, phase is Phase.LEAVING))
        self._membership.forbid_failover()
        self._attempts.kill_all()
        self._reservations.kill_all()

    def on_halted(self, name: str, halted: Halted) -> None:
        self._have_all_recorded |= halted.for_all
        self._halted.add(name)
        if not self._have_all_recorded and self._halted >= self._peers.view.by_name.keys():
            self._peers.broadcast(Halted(for_all=True))

    def watch_lease(self) -> None:
        """Called in every turn, and a node has at least one turn for each of its pings."""
        before, self._looked_at = self._looked_at, self._peers.clock.now
        if self.has_lease and not self._without_lease_s:
            return
        # Time for which this process was paused says nothing about the other nodes.
        passed_s, cluster = min(self._looked_at - before, self._ping_s), self._peers.cluster
        warning_s = WARNING_PINGS * self._ping_s
        had_warned = self._without_lease_s > warning_s
        self._without_lease_s = 0.0 if self.has_lease else self._without_lease_s + passed_s
        if had_warned != (self._without_lease_s > warning_s):
            now, is_member = self._events.now, self._peers.me in self._membership.view.by_name
            self._events.add(
                e.MajorityRegained(now)
                if had_warned
                else e.MajorityLost(now, cluster.is_shared and is_member)
            )
        pilot = self._peers.pilot
        is_abandoned = self._without_lease_s > ABANDONED_LEASES * cluster.lease_s
        if is_abandoned and (pilot.is_temporary or pilot.idle_s is not None):
            self.stop("no-majority")

    def before_scheduling(self) -> None:
        has_room = not self._complete.is_full and not self._peers.is_disk_full
        may_run = self.has_lease and self._membership.mandate.is_view_in_force
        self._state.update(may_run=may_run, has_room=has_room)
        self._launchers.extend_lease(self._membership.leases.until)

    def after_scheduling(self) -> None:
        self._note_idleness()
        if self._state.is_stopping:
            self._complete.hurry_all()
        if self._state.phase is Phase.STOPPING:
            is_awaiting = self._attempts and self._awaits_attempts
            if not (self._complete or self._has_recorded or is_awaiting):
                self._has_recorded = True
                self._peers.send(self._peers.coordinator, Halted())
        elif self._state.phase is not Phase.UP:
            self._hand_over()
            is_busy = self._attempts or self._complete or self._reservations
            if not (is_busy or self._values.is_needed):
                self._membership.set_stage("drained")

    def _note_idleness(self) -> None:
        """Tasks may be out of reach while the cluster recovers, so that time does not count."""
        if self._is_busy:
            self._busy_at = self._peers.clock.now
        view = self._peers.view
        self._is_busy = bool(
            self._attempts
            or not self._state.may_launch
            or view.is_failover
            or view.stranded
            or self._reservations
        )

    def end(self, table: Ready) -> Exit | Rejoin | None:
        """What becomes of this incarnation after the turn that led to `table`, if it is over."""
        if table.departure is not None:
            return self._on_eviction(table) if table.departure.lost else Exit()
        is_done = self._have_all_recorded or not self._linger.is_set
        is_over = self._state.phase is Phase.STOPPING and is_done and not self._launchers
        return Exit() if is_over else None

    def _on_eviction(self, table: Ready) -> Exit | Rejoin:
        """A draining node returns only if it has records that no other node has."""
        is_draining = self._state.phase is Phase.DRAINING
        is_needed = any(self._peers.me in names for names in table.view.copies)
        rejoins = self._state.phase is Phase.UP or (is_draining and is_needed)
        self._launchers.on_eviction()
        gone = table.departure
        assert gone is not None
        self._events.add(e.Evicted(self._events.now, rejoins, gone.is_hung, gone.apart_from))
        return Rejoin(table.view, is_draining, self._without_lease_s) if rejoins else Exit()

    def _hand_over(self) -> None:
        for queue in [queue for queue in self._queues if queue.tasks]:
            ranges = [replace(tasks, lane=NoLane.ANY_SLOT) for tasks in queue.tasks.take_all()]
            peer = self._peers.random.choice(self._heirs() or self._peers.others)
            self._outgoing.send(peer, Grant({queue.job: ranges}))
            spans = e.spans_of(ranges)
            self._events.add(e.HandedOver(self._events.now, queue.job, spans, peer, "drain"))
            self._queues.retire_if_empty(queue)
