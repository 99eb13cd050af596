"""Keeps this node in the current view, and moves the cluster on to the next.

Every node pings every voter, of which there are a few however large the cluster. Pings renew
leases, and carry what each node wants changed, so any voter can propose the next view; the first
voter that is answering, and is not stalled, does. Two proposers at once cost time, never safety.
"""

import math
from collections.abc import Callable
from functools import cache, partial

from msgspec import msgpack
from msgspec.structs import replace

from zht import disk
from zht.effects import Effects
from zht.membership.leases import Leases
from zht.membership.paxos import Acceptor, Proposer, Vote
from zht.membership.placement import ViewChanges, next_view
from zht.membership.stalls import Stalls
from zht.messages import (
    Accept,
    Accepted,
    Agreement,
    AskView,
    Decided,
    DecidedStep,
    DrainStage,
    Health,
    Origin,
    Ping,
    Pong,
    Prepare,
    Promise,
)
from zht.view import Member, View, ViewStep

MAX_JOINING = 4096


class Membership:
    def __init__(
        self,
        effects: Effects,
        store: disk.StoreReader,
        me: Member,
        view: View,
        on_view: Callable[[View], None],
    ) -> None:
        self._effects = effects
        self._me = me
        self._on_view = on_view
        self._stage: DrainStage = "up"
        if stored := store.get(disk.VIEW):
            view = max(view, msgpack.decode(stored, type=View), key=lambda view: view.number)
        vote = msgpack.decode(stored, type=Vote) if (stored := store.get(disk.VOTE)) else Vote(0)
        self.leases = Leases(effects, view)
        self.stalls = Stalls(effects)
        self._ticker = effects.clock.timer(self._tick)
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
        has_lease = self._effects.clock.now < self.leases.until
        return Health(has_lease, len(self.stalls), self.stalls.worst())

    def suspects(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.leases.suspects(), *self.stalls.hung(self.view)]))

    def tick_if_due(self) -> None:
        """For a blocked turn, in which no timer runs."""
        if self._ticker.due <= self._effects.clock.now:
            self._tick()

    def set_stage(self, stage: DrainStage) -> None:
        """`drained` promises that this node will never use its lease again."""
        if stage != self._stage:
            self._stage = stage
            self._ping()

    def on_caught_up(self, partition: int, learner: str) -> None:
        self._caught_up.add((partition, learner))
        mine = (p for p, copies in enumerate(self.view.copies) if copies[0] == self._me.name)
        if len(self._caught_up) == sum(len(self.view.learners[p]) for p in mine):
            self._ping()

    def install(self, view: View) -> None:
        if view.number > self.view.number:
            self._last_step = cache(partial(self.view.step_to, view))
            self.leases.on_view(view)
            self.stalls.on_view(view)
            self._enter(view, Vote(view.number))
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
        self._effects.write([(disk.VIEW, msgpack.encode(view))])
        self._acceptor = Acceptor(self._effects, self.leases, self.suspects, view, vote)
        self._proposer = Proposer(self._effects, view, self._propose)
        self._entered_at = self._effects.clock.now
        self._proposed_at = -math.inf
        self._retry_s = self._effects.timing.ping_s / 2
        self._caught_up: set[tuple[int, str]] = set()
        self._change_requests: dict[str, Ping] = {}
        """Each member's latest Ping that asked something of the next view."""
        self._joining: dict[str, Member] = {}
        self._answered: set[str] = set()

    def _tick(self) -> None:
        self._ticker.set(self._effects.timing.ping_s)
        self.leases.on_tick()
        self.stalls.on_tick()
        self._ping()
        self._start_round_if_due()
        view = self.view
        if view.council and not any(map(self.leases.is_answering, view.council)):
            # All the voters that we know of may have been replaced.
            self._effects.send(
                self._effects.random.choice(view.members).address, AskView(view.number)
            )

    def _ping(self) -> None:
        ping = Ping(
            self.view.number,
            self._effects.clock.now,
            joining=None if self.is_member or self._stage == "drained" else self._me,
            stage=self._stage,
            caught_up=tuple(sorted(self._caught_up)),
            undecided=self._acceptor.has_accepted,
            stall=self.stalls.own(),
        )
        hearing = ping if self._me.name in self.view.voters else replace(ping, hears=True)
        for name, voter in self.view.voters.items():
            self._effects.send(voter.address, hearing if self.leases.is_answering(name) else ping)

    def on_ping(self, sender: Origin, ping: Ping) -> None:
        if self.view.has(sender.name, sender.incarnation):
            if ping.hears:
                self.leases.on_reachable(sender.name)
            self.stalls.on_ping(sender.name, ping.stall)
            is_granted = self.leases.grant(sender.name) and self._acceptor.may_grant(sender.name)
            self._effects.send(sender.address, Pong(ping.view, ping.asked if is_granted else None))
        elif not self._effects.is_backlogged:
            refusal = partial(self._effects.send, sender.address, Pong(ping.view, None))
            self._effects.write([], then=refusal)
        if ping.joining and ping.joining.name == sender.name and len(self._joining) < MAX_JOINING:
            known = self._joining.get(sender.name) or self.view.by_name.get(sender.name)
            if known is None or known.incarnation < ping.joining.incarnation:
                self._joining[sender.name] = ping.joining
        wants_change = ping.stage != "up" or ping.caught_up or ping.undecided
        if wants_change and sender.name in self.view.by_name:
            self._change_requests[sender.name] = ping
        if wants_change or ping.joining is not None:
            self._start_round_if_due()

    def on_pong(self, sender: Origin, pong: Pong) -> None:
        if sender.name in self.view.by_name:
            self._answered.add(sender.name)
            self.leases.on_answer(sender.name, pong.granted if self.is_member else None)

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
        whole, step = Decided(decided.number, decided), self.view.step_to(decided)
        for member in self.view.members:
            self._effects.send(member.address, DecidedStep(decided.number, step) if step else whole)
        for member in decided.members:
            if not self.view.has(member.name, member.incarnation):
                self._effects.send(member.address, whole)
        self.install(decided)

    def _start_round_if_due(self) -> None:
        now = self._effects.clock.now
        # A stalled voter may be answering pings and nothing else.
        stalled = self.stalls.stores()
        answering = sorted(
            filter(self.leases.is_answering, self.view.voters), key=stalled.__contains__
        )
        first = next(iter(answering), None)
        if first != self._me.name or now - self._proposed_at < self._retry_s:
            return
        if self._changes(set(self.suspects())) or self._is_undecided():
            self._proposed_at = now
            # Back off so that slow disks can finish a round, but retry while leases are withheld.
            self._retry_s = min(1.25 * self._retry_s, 1.5 * self._effects.timing.ping_s)
            self._proposer.begin()

    def _is_undecided(self) -> bool:
        """Some voter has accepted a proposal, and grants no leases until a view is decided."""
        return any(ping.undecided for ping in self._change_requests.values())

    def _propose(self, lost: set[str]) -> View | None:
        changes = self._changes(lost & self.view.by_name.keys())
        remaining = len(self.view.members) - len(changes.lost | changes.left) + len(changes.joining)
        if remaining and (changes or self._is_undecided()):
            return next_view(self.view, changes)
        return None

    def _changes(self, lost: set[str]) -> ViewChanges:
        view = self.view
        changes = ViewChanges(lost=lost, hung=lost & self.stalls.stores().keys())
        changes.joining = [
            member
            for name, member in self._joining.items()
            if name in lost or name not in view.by_name
        ]
        # The evicted node with a partition's only copy may know no other member to come back to.
        may_leave = all(map(view.primary, range(view.partitions)))
        for name, ping in self._change_requests.items():
            changes.caught_up.update(ping.caught_up)
            if ping.stage == "up" or name in lost:
                continue
            if not view.by_name[name].draining:
                changes.draining.add(name)
            elif (
                may_leave
                and ping.stage == "drained"
                and not any(name in names for names in view.copies)
            ):
                changes.left.add(name)
        # A new view restarts unfinished transfers, so stragglers get some time.
        is_early = self._effects.clock.now - self._entered_at < 2 * self._effects.timing.lease_s
        if is_early and not lost and len(changes.caught_up) < sum(map(len, view.learners)):
            changes.caught_up.clear()
        return changes
