"""Keeps this node in the current view, and moves the cluster on to the next.

Every node pings every voter, of which there are a few however large the cluster. Pings renew
leases, and carry what each node wants changed, so any voter can propose the next view; the first
voter that is answering, and is not stalled, does. Two proposers at once cost time, never safety.
In a large cluster, pings and new views travel through `relays`.
If the members share a directory, `failover` and `mandate` let them do without a quorum.
"""

import math
from collections.abc import Callable, Iterable
from functools import cache, partial

from msgspec import msgpack
from msgspec.structs import replace

from zht import disk
from zht.effects import Effects
from zht.membership.breaks import Break, Breaks, other_ends
from zht.membership.failover import Failover, handover_s
from zht.membership.leases import Leases
from zht.membership.mandate import Mandate
from zht.membership.paxos import Acceptor, Proposer, Vote
from zht.membership.placement import next_view
from zht.membership.relays import PATIENCE_PINGS, Relay
from zht.membership.requests import ChangeRequests
from zht.membership.stalls import Stalls
from zht.messages import (
    Accept,
    Accepted,
    Agreement,
    AskView,
    Decided,
    DecidedStep,
    DrainStage,
    Envelope,
    Health,
    Origin,
    Ping,
    Pong,
    Prepare,
    Promise,
    Relayed,
)
from zht.view import Member, View, ViewStep


class Membership:
    """`born_at` is as for `Replica`."""

    def __init__(
        self,
        effects: Effects,
        store: disk.StoreReader,
        me: Member,
        view: View,
        on_view: Callable[[View], None],
        on_overruled: Callable[[View], None],
        born_at: float | None,
    ) -> None:
        self._effects = effects
        self._me = me
        self._on_view = on_view
        self._on_overruled = on_overruled
        self._stage: DrainStage = "up"
        if stored := store.get(disk.VIEW):
            view = max(view, msgpack.decode(stored, type=View), key=lambda view: view.number)
        vote = msgpack.decode(stored, type=Vote) if (stored := store.get(disk.VOTE)) else Vote(0)
        self.leases = Leases(effects, view)
        self.stalls = Stalls(effects, may_rescue=born_at is not None)
        self._breaks = Breaks(effects, view)
        # A view that lists a new incarnation is the first, and is younger than that incarnation.
        is_founder = view.has(me.name, me.incarnation)
        since = born_at if is_founder or born_at is None else -math.inf
        self.mandate = Mandate(effects, view, since)
        self.failover: Failover | None = None
        if born_at is not None:
            self.failover = Failover(effects, me, view, self.leases, self.mandate, self.install)
        self._to_echo: dict[str, float] = {}
        """The time of each voter's latest Pong."""
        self._ticker = effects.clock.timer(self._tick)
        self._relay = Relay(effects, view)
        self._patience = effects.clock.timer(self._bypass_relay)
        """Is set while this node waits to hear from its own relay."""
        self._last_step: Callable[[], ViewStep | None] = lambda: None
        self._enter(view, vote if vote.view == view.number else Vote(view.number))

    def start(self) -> None:
        self._on_view(self.view)
        self._tick()

    @property
    def is_member(self) -> bool:
        return self.view.has(self._me.name, self._me.incarnation)

    @property
    def is_view_known(self) -> bool:
        """A quorum has stored the view, and so no longer needs a node that it leaves out."""
        return self.view.is_quorum(self._answered)

    def health(self) -> Health:
        return Health(self.leases.has_lease, len(self.stalls), self.stalls.worst())

    def forbid_failover(self) -> None:
        """For a node that is about to exit."""
        if self.failover is not None:
            self.failover.is_allowed = False

    def may_commit(self) -> bool:
        """The store of an evicted node may be rescued, so that node must acknowledge no more."""
        return self.failover is None or self.leases.has_lease

    def suspects(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.leases.suspects(), *self.stalls.hung(self.view)]))

    def tick_if_due(self) -> None:
        """For a blocked turn, in which no timer runs."""
        for timer in (self._ticker, self._relay.timer, self._patience):
            if timer.due <= self._effects.clock.now:
                timer.cancel()
                timer.callback()

    def set_stage(self, stage: DrainStage) -> None:
        """`drained` promises that this node will not use its lease while it is draining."""
        if stage != self._stage:
            self._stage = stage
            self._ping()

    def on_caught_up(self, partition: int, learner: str) -> None:
        self._caught_up.add((partition, learner))
        view, me = self.view, self._me.name
        sent = (view.learners[p] for p, copies in enumerate(view.copies) if copies[0] == me)
        rescued = (view.learners[p] for p in view.stranded if me in view.learners[p])
        if len(self._caught_up) == sum(map(len, (*sent, *rescued))):
            self._ping()

    def install(self, view: View) -> None:
        if self.view.number + 1 in view.failovers:
            self._on_overruled(view)
        elif view.number > self.view.number:
            before = self.view
            self._last_step = cache(partial(before.step_to, view))
            self.leases.on_view(view)
            self.stalls.on_view(view)
            self._breaks.on_view(view)
            self._relay.on_view(view)
            self.mandate.on_view(view)
            if self.failover is not None:
                self.failover.on_view(view)
            self._to_echo = {name: at for name, at in self._to_echo.items() if name in view.voters}
            self._enter(view, Vote(view.number))
            if not view.is_failover:  # Of that, every member reads in the directory.
                self._tell(view.relays.served_by(self._me.name), before, view)
            self._on_view(view)
            self._ping()

    def on_decided_step(self, decided: DecidedStep) -> None:
        if (
            decided.view == self.view.number + 1
            and len(decided.step.copies) == self.view.partitions
        ):
            try:
                view = self.view.after(decided.step)
            except ValueError:
                return  # The step is malformed.
            self.install(view)

    def view_update(self, known: int) -> Decided | DecidedStep:
        """The message that brings the current view to a node whose view has the number `known`."""
        if known == self.view.number - 1 and (step := self._last_step()):
            return DecidedStep(self.view.number, step)
        return Decided(self.view.number, self.view)

    def _enter(self, view: View, vote: Vote) -> None:
        self.view = view
        on_stored = partial(self.mandate.on_stored, view)
        self._effects.write([(disk.VIEW, msgpack.encode(view))], then=on_stored)
        breaks = self._breaks.lasting
        self._acceptor = Acceptor(self._effects, self.leases, self.suspects, breaks, view, vote)
        self._proposer = Proposer(self._effects, view, self._propose)
        self._entered_at = self._effects.clock.now
        self._proposed_at = -math.inf
        self._retry_s = self._effects.timing.ping_s / 2
        self._caught_up: set[tuple[int, str]] = set()
        self._requests = ChangeRequests(self._effects, view)
        self._answered: set[str] = set()

    def _tick(self) -> None:
        self._ticker.set(self._effects.timing.ping_s)
        self.leases.on_tick()
        self.stalls.on_tick()
        self._breaks.on_tick()
        view = self.view
        if self._me.name in view.voters:
            if victim := self._breaks.to_evict():
                self.leases.withhold(victim)
            self.mandate.renew()
            if self.failover is not None and self.mandate.is_in_doubt:
                self.failover.look(for_mandate=True)
        self._ping()
        for name in sorted(self._breaks.unanswered.keys() - view.voters.keys()):
            self._effects.send(view.by_name[name].address, Ping(view.number, -math.inf))
        self._start_round_if_due()
        if view.council and not any(map(self.leases.is_answering, view.council)):
            # All the voters that we know of may have been replaced.
            self._effects.send(
                self._effects.random.choice(view.members).address, AskView(view.number)
            )

    def _is_needed(self) -> bool:
        """This node has a stranded partition, and no rescue seems to be coming."""
        waited_s = self._effects.clock.now - self._entered_at
        return (self.failover is None or waited_s > 3 * self._effects.timing.lease_s) and any(
            self._me.name in self.view.copies[partition] for partition in self.view.stranded
        )

    def _ping(self) -> None:
        view, voters = self.view, self.view.voters.values()
        if self.is_member and (relay := view.relays.of(self._me.name)):
            self._effects.send(relay.address, Relayed(view.number, self._pings(voters)))
            self._patience.set_within(PATIENCE_PINGS * self._effects.timing.ping_s)
            self._ping_directly(one for one in voters if one.name in self._breaks.unanswered)
        else:
            self._patience.cancel()
            self._ping_directly(voters)

    def _bypass_relay(self) -> None:
        is_answering = partial(self.leases.is_answering, pings=PATIENCE_PINGS)
        self._ping_directly(one for one in self.view.voters.values() if not is_answering(one.name))

    def _ping_directly(self, voters: Iterable[Member]) -> None:
        for envelope in self._pings(voters):
            self._effects.send(envelope.address, envelope.message)

    def _pings(self, voters: Iterable[Member]) -> list[Envelope]:
        is_apart = self._breaks.is_still_apart and not self._is_needed()
        stays_out = self._stage == "drained" or is_apart
        ping = Ping(
            self.view.number,
            self._effects.clock.now,
            joining=None if self.is_member or stays_out else self._me,
            stage=self._stage,
            caught_up=tuple(sorted(self._caught_up)),
            undecided=self._acceptor.has_accepted,
            stall=self.stalls.own(),
            unreachable=self._breaks.unreachable(),
        )
        hearing = ping if self._me.name in self.view.voters else replace(ping, hears=True)
        may_echo = self.failover is not None and not self.failover.has_begun
        envelopes = []
        for voter in voters:
            sent = hearing if self.leases.is_answering(voter.name) else ping
            if may_echo:
                sent = replace(sent, echo=self._to_echo.get(voter.name, -math.inf))
            envelopes.append(Envelope(self._effects.me, voter.address, sent))
        return envelopes

    def on_relayed(self, sender: Origin, relayed: Relayed) -> None:
        """What is of another view is dropped. Its sender then asks directly, or pings again."""
        view, me = self.view, self._effects.me
        if relayed.is_in_touch:
            self._patience.cancel()
        if onward := [one for one in relayed.envelopes if one.address != me.address]:
            self._relay.hold(sender, onward)
            return
        answers = []
        for envelope in relayed.envelopes:
            origin, message = envelope.sender, envelope.message
            if message.view != view.number:
                continue
            if isinstance(message, Pong):
                self._on_answer(origin, message)
            elif me.name in view.voters and view.has(origin.name, origin.incarnation):
                answers.append(Envelope(me, origin.address, self._answer(origin, message)))
                self._note_requests(origin, message)
        if answers:
            self._effects.send(sender.address, Relayed(view.number, answers))

    def on_ping_of_earlier_view(self, sender: Origin, ping: Ping) -> None:
        """A member in a blocked turn drops the new view. Our mandate must not end for that."""
        if self.failover is not None and self.view.has(sender.name, sender.incarnation):
            self.mandate.on_ping(sender, ping)
            self._effects.send(sender.address, self._pong(ping, None))

    def on_ping(self, sender: Origin, ping: Ping) -> None:
        if self._me.name not in self.view.voters:  # The sender is looking for a break.
            self._effects.send(sender.address, Pong(ping.view, None))
            return
        if self.view.has(sender.name, sender.incarnation):
            self._effects.send(sender.address, self._answer(sender, ping))
        else:
            self.mandate.on_ping(sender, ping)
            if not self._effects.is_backlogged:
                refusal = partial(self._effects.send, sender.address, self._pong(ping, None))
                self._effects.write([], then=refusal)
        self._note_requests(sender, ping)

    def _answer(self, member: Origin, ping: Ping) -> Pong:
        self.mandate.on_ping(member, ping)
        if ping.hears:
            self.leases.on_reachable(member.name)
        self.stalls.on_ping(member.name, ping.stall)
        self._breaks.on_ping(member.name, ping.unreachable)
        is_granted = self.leases.grant(member.name) and self._acceptor.may_grant(member.name)
        return self._pong(ping, ping.asked if is_granted and self.mandate.is_valid else None)

    def _pong(self, ping: Ping, granted: float | None) -> Pong:
        return Pong(ping.view, granted, None if self.failover is None else self._effects.clock.now)

    def _note_requests(self, sender: Origin, ping: Ping) -> None:
        if self._requests.on_ping(sender.name, ping):
            self._start_round_if_due()

    def on_pong(self, sender: Origin, pong: Pong) -> None:
        """It has come directly, and so shows that there is no break."""
        self._breaks.on_pong(sender.name)
        self._on_answer(sender, pong)

    def _on_answer(self, sender: Origin, pong: Pong) -> None:
        if sender.name in self.view.by_name:
            self._answered.add(sender.name)
            until = self.leases.until
            self.leases.on_answer(sender.name, pong.granted if self.is_member else None)
            if pong.sent is not None:
                self._to_echo[sender.name] = pong.sent
            if self.failover is not None and self.leases.until != until:
                self.failover.postpone()

    def on_agreement(self, sender: Origin, message: Agreement) -> None:
        if sender.name not in self.view.voters or self._me.name not in self.view.voters:
            return
        match message:
            case Prepare():
                self._acceptor.on_prepare(sender, message)
            case Accept() if self._can_be_next(message.proposal):
                self._acceptor.on_accept(sender, message)
            case Promise() if message.accepted is None or self._can_be_next(
                message.accepted.proposal
            ):
                self._proposer.on_promise(sender.name, message)
            case Accepted():
                if decided := self._proposer.on_accepted(sender.name, message):
                    self._announce(decided)

    def _can_be_next(self, view: View) -> bool:
        return (view.number, view.partitions) == (self.view.number + 1, self.view.partitions)

    def _announce(self, decided: View) -> None:
        """Each relay tells its own members."""
        view = self.view
        stays = {m.name for m in decided.members if view.has(m.name, m.incarnation)}
        told = (m for m in view.members if m.name not in stays or not decided.relays.of(m.name))
        self._tell(told, view, decided)
        for member in decided.members:
            if member.name not in stays:
                self._effects.send(member.address, Decided(decided.number, decided))
        self.install(decided)

    def _tell(self, members: Iterable[Member], before: View, view: View) -> None:
        """Of these, those that were members `before`."""
        if addresses := [m.address for m in members if before.has(m.name, m.incarnation)]:
            step = before.step_to(view)
            update = DecidedStep(view.number, step) if step else Decided(view.number, view)
            for address in addresses:
                self._effects.send(address, update)

    def _start_round_if_due(self) -> None:
        now = self._effects.clock.now
        if self.view.is_failover and now - self._entered_at < handover_s(self._effects.timing):
            return
        # A stalled voter may be answering pings and nothing else, and none would evict itself.
        unfit = {*self.stalls.stores(), self._breaks.to_evict()}
        answering = sorted(
            filter(self.leases.is_answering, self.view.voters), key=unfit.__contains__
        )
        first = next(iter(answering), None)
        if first != self._me.name or now - self._proposed_at < self._retry_s:
            return
        if self._requests.changes(set(self.suspects())) or self._needs_successor():
            self._proposed_at = now
            # Back off so that slow disks can finish a round, but retry while leases are withheld.
            self._retry_s = min(1.25 * self._retry_s, 1.5 * self._effects.timing.ping_s)
            self._proposer.begin()

    def _needs_successor(self) -> bool:
        """The view has too few voters, or one that grants no leases until the next is decided."""
        return self.view.is_failover or self._requests.is_undecided

    def _propose(self, lost: set[str], breaks: set[Break]) -> View | None:
        changes = self._requests.changes(lost & self.view.by_name.keys())
        changes.hung = changes.lost & self.stalls.stores().keys()
        changes.may_rescue = self.failover is not None
        changes.apart_from = {name: other_ends(name, breaks) for name in changes.lost}
        remaining = len(self.view.members) - len(changes.lost | changes.left) + len(changes.joining)
        if remaining and (changes or self._needs_successor()):
            return next_view(self.view, changes)
        return None
