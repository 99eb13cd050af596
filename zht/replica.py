"""One node of the table, as a state machine: composes the protocols and routes their messages."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from random import Random

from msgspec import Struct, msgpack

from zht import disk
from zht.directory import Errand
from zht.effects import Effects, Received, Timing
from zht.errors import Refused
from zht.membership.protocol import Membership
from zht.messages import (
    CLIENT_INCARNATION,
    HEALTH,
    Accept,
    Accepted,
    AskView,
    Decided,
    DecidedStep,
    GetPosition,
    LinkAck,
    LinkMessage,
    Message,
    Origin,
    Ping,
    Pong,
    PositionReply,
    Prepare,
    Promise,
    Relayed,
    Replicate,
    Replicated,
    Replication,
    Reply,
    Request,
)
from zht.net.calls import Caller
from zht.net.links import Links
from zht.replication.backup import Backups
from zht.replication.primary import Primary
from zht.replication.rescue import Rescue
from zht.replication.service_host import ServiceHost
from zht.service import HostedApplication, Service
from zht.table import TABLE, TableService
from zht.view import Departure, Member, View

MAX_BUFFERED = 4096


class Ready(Struct, frozen=True):
    """All that a replica asks of its shell at the end of a turn."""

    messages: list[tuple[str, Message]]
    """To send, each to its address."""
    writes: list[disk.Write] | None
    """To store and sync as one batch, after which the shell calls `effects.on_synced`."""
    view: View
    departure: Departure | None
    """Set if a view has left this incarnation out. The shell stops driving it."""
    errands: Sequence[Errand] = ()


class Replica:
    """A shell calls `receive`, `effects.on_synced` and `effects.clock.advance`, then `settle`.

    `view` is the first view, or, for a node that joins, any view that lists a live member.
    `born_at` is given if the members share a directory: a time before anyone knew of `me`.
    """

    def __init__(
        self,
        me: Member,
        store: disk.StoreReader,
        view: View,
        now: float,
        random: Random,
        timing: Timing,
        born_at: float | None = None,
    ) -> None:
        self.effects = Effects(Origin(me.name, me.incarnation, me.address), now, random, timing)
        self.membership = Membership(
            self.effects, store, me, view, self._on_view, self.on_overruled, born_at
        )
        self.caller = Caller(self.effects, self.view)
        self.links = Links(self.effects, self.view, self._on_link_message)
        self._services: dict[int, Service] = {TABLE: TableService()}
        self._application: HostedApplication | None = None
        self.departure: Departure | None = None
        """Set once a view has left this incarnation out. The replica then does nothing more."""
        self._pending_departure: Departure | None = None
        """Set when this node has left in good order. It votes on until a quorum has that view."""
        self._lingering = self.effects.clock.timer(self._stop_lingering)
        self._overruling: View | None = None
        self._rescue: Rescue | None = None
        self._me = me
        self._store = store
        self._is_serving = False
        self._stored_partitions = set(range(self.view.partitions))
        self._hosts: dict[int, ServiceHost] = {}
        self._to_flush: dict[int, None] = {}
        self._buffered: deque[tuple[Origin, Message]] = deque(maxlen=MAX_BUFFERED)
        """Messages for a later view or an unopened partition. Senders resend any that overflow."""

    @property
    def view(self) -> View:
        return self.membership.view

    def start(
        self, application: HostedApplication | None = None, services: Mapping[int, Service] = {}
    ) -> None:
        """The first event. `services` run on each partition's primary, beside the table."""
        self._application = application
        self._services.update(services)
        self.membership.start()

    def settle(self) -> Ready:
        """Finish reacting to the latest events."""
        outgoing: list[tuple[str, Message]] = []
        while self.departure is None:
            if self._application is not None and self._is_serving:
                self._application.act()
            flushing, self._to_flush = self._to_flush, {}
            for partition in flushing:
                if partition in self._hosts:
                    self._hosts[partition].flush()
            looped = False
            for address, message in self.effects.take_messages():
                if address == self._me.address:
                    looped = True
                    self.receive(self.effects.me, message)
                else:
                    outgoing.append((address, message))
            if not (looped or flushing):
                break
        self.effects.settled_at = self.effects.clock.now
        writes, errands = self.effects.take_writes(), self.effects.take_errands()
        return Ready(outgoing, writes, self._overruling or self.view, self.departure, errands)

    def on_overruled(self, latest: View) -> None:
        """We have acted on a void view, so the next incarnation must start from `latest`."""
        self._overruling, self.departure = latest, Departure(self._me, lost=True)

    def settle_blocked(self, blocked_s: float, received: Received) -> Ready:
        """Handle pings and questions about health, which need no store. Senders repeat the rest."""
        effects, outgoing = self.effects, []
        interrupted = effects.take_messages()
        effects.blocked_s, effects.blocked_at = blocked_s, effects.clock.now
        if self.departure is None:
            self.membership.tick_if_due()
        while True:
            for sender, message in received:
                if isinstance(message, Ping | Pong | Relayed) or _asks_health(message):
                    self.receive(sender, message)
            sent = effects.take_messages()
            outgoing += [one for one in sent if one[0] != self._me.address]
            received = [(effects.me, message) for to, message in sent if to == self._me.address]
            if not received:
                break
        for address, message in interrupted:
            effects.send(address, message)
        effects.blocked_s = None
        return Ready(outgoing, None, self.view, None)

    def receive(self, sender: Origin, message: Message) -> None:
        if self.departure is not None:
            return
        view = self.view
        if isinstance(message, Reply):
            self.caller.on_reply(message)
        elif isinstance(message, Decided):
            if message.decided.partitions == view.partitions:
                self.membership.install(message.decided)
        elif isinstance(message, DecidedStep):
            self.membership.on_decided_step(message)
        elif isinstance(message, Relayed):
            self._on_answers(partial(self.membership.on_relayed, sender, message))
        elif message.view > view.number:
            self._buffered.append((sender, message))
        elif isinstance(message, Request):
            self._on_request(sender, message)
        elif isinstance(message, LinkMessage | LinkAck):
            if self._is_serving and view.has(sender.name, sender.incarnation):
                self.links.receive(sender.name, message)
        elif message.view == view.number:
            self._on_message_of_this_view(sender, message)
        elif isinstance(message, Ping | AskView):
            if isinstance(message, Ping):
                self.membership.on_ping_of_earlier_view(sender, message)
            self._send_view(sender, message.view)

    def _on_message_of_this_view(self, sender: Origin, message: Message) -> None:
        match message:
            case Ping():
                self.membership.on_ping(sender, message)
            case Pong():
                self._on_answers(partial(self.membership.on_pong, sender, message))
            case _ if self.effects.is_backlogged:
                pass  # Each of the rest would wait for the disk, and its sender repeats it.
            case Prepare() | Promise() | Accept() | Accepted():
                self.membership.on_agreement(sender, message)
            case GetPosition() | PositionReply() | Replicate() | Replicated():
                self._on_replication(sender, message)

    def _on_answers(self, take_in: Callable[[], None]) -> None:
        """The voters' answers may have brought a lease, or be all that a leaving node awaits."""
        could_commit = self.membership.may_commit()
        take_in()
        if self.membership.may_commit() and not could_commit:
            self._to_flush.update(dict.fromkeys(self._hosts))
        # The others may need this node's vote to learn that the view was decided.
        if self._pending_departure is not None and self.membership.is_view_known:
            self.departure = self._pending_departure

    def _on_replication(self, sender: Origin, message: Replication) -> None:
        are_members = self._is_serving and self.view.has(sender.name, sender.incarnation)
        if not are_members or message.partition not in self._stored_partitions:
            return
        host = self._hosts.get(message.partition)
        from_primary = self.view.copies[message.partition][0] == sender.name
        match message:
            case GetPosition() if from_primary:
                self._backups.on_get_position(sender, message)
            case Replicate() if from_primary:
                self._backups.on_replicate(sender, message)
            case PositionReply() if host is not None:
                host.primary.on_position(sender.name, message)
            case Replicated() if host is not None:
                host.primary.on_replicated(sender.name, message)

    def _on_request(self, sender: Origin, request: Request) -> None:
        if request.view < self.view.number:
            self._send_view(sender, request.view)
        if self._is_fenced(sender):
            return
        if request.partition is None:
            self._on_node_request(sender, request)
        elif request.partition in self._hosts:
            self._hosts[request.partition].on_request(sender, request)
        elif request.partition in self._stored_partitions and self._is_primary(request.partition):
            self._buffered.append((sender, request))

    def _is_fenced(self, sender: Origin) -> bool:
        """Others have taken over the work of an evicted node, so it must no longer write."""
        is_node = sender.incarnation > CLIENT_INCARNATION
        return is_node and not self.view.has(sender.name, sender.incarnation)

    def _on_node_request(self, sender: Origin, request: Request) -> None:
        answer = partial(Reply, request.view, (sender.name, sender.incarnation), request.id)
        if request.service == HEALTH:
            self.effects.send(sender.address, answer(msgpack.encode(self.membership.health())))
        elif self._application is not None:
            try:
                self.effects.send(
                    sender.address, answer(self._application.on_node_request(request.body))
                )
            except Refused as refusal:
                self.effects.send(sender.address, answer(b"", str(refusal)))

    def _on_link_message(self, sender: str, body: bytes) -> None:
        if self._application is not None:
            self._application.on_message(sender, body)

    def _send_view(self, sender: Origin, known: int) -> None:
        if sender.incarnation == CLIENT_INCARNATION:
            self.effects.send(sender.address, Decided(self.view.number, self.view))
        else:
            self.effects.send(sender.address, self.membership.view_update(known))

    def _is_primary(self, partition: int) -> bool:
        return self._is_serving and self.view.copies[partition][0] == self._me.name

    def _on_view(self, view: View) -> None:
        me = self._me
        if self._rescue is not None and not self._rescue.follow(view):
            self._rescue = None
        if not self.membership.is_member:
            self._on_view_without_me(view)
            return
        self._is_serving = True
        self._backups = Backups(self.effects, self._store)
        self.links.on_view(view)
        self.caller.on_view(view)
        for partition in [p for p in self._hosts if not self._is_primary(p)]:
            self._hosts.pop(partition).close()
        for host in self._hosts.values():
            host.primary.on_view(view)
        stored = {p for p in range(view.partitions) if view.holds(me.name, p)}
        self.effects.write(
            [
                disk.Clear(disk.partition_prefix(p))
                for p in sorted(self._stored_partitions - stored)
            ],
            # What we stored as a backup must be readable before we serve it as the primary.
            then=partial(self._open_partitions, view),
        )
        self._stored_partitions = stored
        if self._application is not None:
            self._application.on_view(view)
        self._receive_buffered()

    def _on_view_without_me(self, view: View) -> None:
        me = (self._me.name, self._me.incarnation)
        gone = next((d for d in view.departed if (d.member.name, d.member.incarnation) == me), None)
        if gone is not None and not gone.lost:
            self._pending_departure = gone
            self.membership.forbid_failover()
            self._lingering.set_within(self.effects.timing.lease_s)
        elif gone is not None or self._is_serving:
            self.departure = gone or Departure(self._me, lost=True)
        self._is_serving = False
        while self._hosts:
            self._hosts.popitem()[1].close()

    def _stop_lingering(self) -> None:
        """No quorum answers. If there is a directory, any survivors will find the view there."""
        if self.membership.mandate.is_view_stored:
            self.departure = self._pending_departure
        else:
            self._lingering.set(self.effects.timing.lease_s)

    def _open_partitions(self, view: View) -> None:
        if view is not self.view:
            return
        for partition in sorted(self._stored_partitions):
            if self._is_primary(partition) and partition not in self._hosts:
                primary = Primary(
                    self.effects,
                    self._store,
                    partition,
                    self._flush_soon,
                    self.membership.on_caught_up,
                    self.membership.may_commit,
                )
                primary.on_view(view)
                self._hosts[partition] = ServiceHost(self.effects, primary, self._services)
                self._hosts[partition].open()
        if view.stranded and self._rescue is None:
            self._rescue = Rescue(self.effects, self.membership)
        self._receive_buffered()

    def _flush_soon(self, partition: int) -> None:
        self._to_flush[partition] = None

    def _receive_buffered(self) -> None:
        buffered = list(self._buffered)
        self._buffered.clear()
        for sender, message in buffered:
            self.receive(sender, message)


def _asks_health(message: Message) -> bool:
    return isinstance(message, Request) and message.partition is None and message.service == HEALTH
