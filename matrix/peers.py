"""A node's typed access to the rest of the cluster, through zht."""

import math
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from msgspec import msgpack

from matrix.formats.places import Place
from matrix.model.policies import Prospect
from matrix.model.records import StartedOn
from matrix.model.requests import SERVICE, Request, home_of
from matrix.model.resources import Amount
from matrix.model.settings import ClusterSettings, NodeSettings, Pilot
from zht.net.calls import Answer
from zht.view import Member, View

if TYPE_CHECKING:  # Every client imports this module, and has no use for a node's protocols.
    from matrix.model.launcher_messages import Piece
    from matrix.model.peer_messages import PeerMessage
    from zht.replica import Replica

A = TypeVar("A")

SMALL = 32
"""Up to this many nodes, each can afford to deal with all the others."""

BROADCAST_NODES, BROADCAST_S = 256, 0.5
"""A broadcast reaches so many nodes in so much time. All at once, it could cost a lease."""


@lru_cache(maxsize=1 << 14)  # Under a policy, members come and go without end.
def settings_of(member: Member) -> NodeSettings:
    return msgpack.decode(member.info, type=NodeSettings)


def pilot_of(member: Member, cluster: ClusterSettings) -> Pilot:
    return settings_of(member).pilot or cluster.first_pilot


class PilotNodes(NamedTuple):
    pilot: Pilot
    capacities: dict[str, Amount]
    """By node."""


def pilots_in(view: View, cluster: ClusterSettings) -> dict[str, PilotNodes]:
    """By name, the pilots that take work, each with those of its nodes that do."""
    first, found = cluster.first_pilot, dict[str, PilotNodes]()
    for member in view.members:
        if not member.draining:
            pilot = (settings := settings_of(member)).pilot or first
            if pilot.name not in found:
                found[pilot.name] = PilotNodes(pilot, {})
            found[pilot.name].capacities[member.name] = settings.capacity
    return found


def host_name(member: Member) -> str:
    """What users and history know its machine by: in Slurm, the name that --exclude takes."""
    return settings_of(member).slurm_node or member.host


def place_of(member: Member) -> Place:
    return Place(member.name, host_name(member))


def places_in(view: View) -> dict[str, Place]:
    """Of its members and of those that have departed, by name."""
    members = (*(gone.member for gone in view.departed), *view.members)
    return {member.name: place_of(member) for member in members}


@cache
def _decoder(answer: Any) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(answer)


def decode_answer(request: Request[A], body: bytes) -> A:
    answer: A = _decoder(request.answer).decode(body)
    return answer


def _neighbours(ring: list[str], me: str) -> list[str]:
    """All of a small cluster. Otherwise those 1, 2, 4, ... places away: all are log N hops off."""
    if len(ring) <= SMALL or me not in ring:
        return [name for name in ring if name != me]
    here, steps = ring.index(me), [1 << power for power in range((len(ring) - 1).bit_length())]
    places = ((here + side * step) % len(ring) for step in steps for side in (1, -1))
    return [ring[place] for place in dict.fromkeys(places)]


class Peers:
    def __init__(
        self, replica: "Replica", cluster: ClusterSettings, pilot: Pilot, unix_time: float
    ) -> None:
        self._replica = replica
        self.cluster = cluster
        self.pilot = pilot
        """This node's."""
        self.prospects: tuple[Prospect, ...] = ()
        """What the policies can get, as of the latest survey."""
        self.clock = replica.effects.clock
        self._boot_time = unix_time - self.clock.now
        self.random = replica.effects.random
        self.me = replica.effects.me.name
        self.started_on = StartedOn(cluster.epoch, self.me, replica.effects.me.incarnation)
        self.messages_sent = 0
        self.has_keeper = cluster.keeper is not None
        self._host_names: dict[str, str] = {}
        self._cpu_models: dict[str, str] = {}
        self._broadcaster = self.clock.timer(self._go_on_broadcasting)
        self.on_view()

    def on_view(self) -> None:
        self.view = self._replica.view
        self._broadcasts: list[tuple[PeerMessage, int]] = []
        """Each with the value of `_reached` at which all have it. A new view voids them."""
        self._reached = 0
        """How far the broadcasts have come, going round and round the members."""
        # The names of departed members stay: a multi-node task may end after one of its nodes left.
        self._host_names.update((m.name, host_name(m)) for m in self.view.members)
        self._cpu_models.update((m.name, settings_of(m).cpu_model) for m in self.view.members)
        self.capacities = {
            m.name: settings_of(m).capacity for m in self.view.members if not m.draining
        }
        """The capacity of each member that takes new work."""
        self.pilots = pilots_in(self.view, self.cluster)
        ours = self.pilots.get(self.pilot.name)
        self.own_capacities = ours.capacities if ours else {}
        """The part of `capacities` that is this node's pilot."""
        self.others = [name for name in self.capacities if name != self.me]
        self.neighbours = _neighbours(list(self.capacities), self.me)
        """The nodes that this one steals from."""
        self.coordinator = next(iter(self.view.voters))
        """The node that gathers what every node would otherwise tell every other."""
        self.is_large = len(self.capacities) > SMALL

    def on_prospects(self, prospects: tuple[Prospect, ...]) -> None:
        self.prospects = prospects

    def on_keeper_exit(self) -> None:
        self.has_keeper = False

    @property
    def is_disk_full(self) -> bool:
        return self._replica.effects.space_error is not None

    @property
    def blocked_at(self) -> float:
        """When this node last dropped messages because it was waiting for its file system."""
        return self._replica.effects.blocked_at

    @property
    def unix_time(self) -> float:
        """The cluster's time."""
        return self._boot_time + self.clock.now

    def home_of(self, job: int, chunk: int = 0) -> int:
        return home_of(job, chunk, self.view.partitions)

    def pilot_of(self, name: str) -> Pilot:
        return pilot_of(self.view.by_name[name], self.cluster)

    def capacity_of(self, name: str) -> Amount:
        return settings_of(self.view.by_name[name]).capacity

    def piece_on(self, name: str, ranks: int) -> "Piece":
        from matrix.model.launcher_messages import Piece

        settings = settings_of(self.view.by_name[name])
        return Piece(name, settings.listen, ranks, settings.slurm_node)

    def host_names(self, names: Iterable[str]) -> tuple[str, ...]:
        """The `host_name` of each of these present or former members."""
        return tuple([self._host_names[name] for name in names])

    def cpu_model(self, names: Iterable[str]) -> str:
        """The CPU model that these present or former members share. Empty if they differ."""
        models = {self._cpu_models[name] for name in names}
        return models.pop() if len(models) == 1 else ""

    def send(self, name: str, message: "PeerMessage") -> None:
        self.messages_sent += 1
        body = msgpack.encode(message)
        if message.delivery == "hint":
            self._replica.links.hint(name, body)
        else:
            self._replica.links.send(name, body, lasting=message.delivery == "lasting")

    def broadcast(self, message: "PeerMessage") -> None:
        """In a large cluster it takes seconds, and a `send` may overtake it. No broadcast does."""
        members = self.view.members
        if len(members) <= BROADCAST_NODES or message.delivery == "lasting":  # That is a stop.
            for member in members:
                self.send(member.name, message)
        else:
            self._broadcasts.append((message, self._reached + len(members)))
            if not self._broadcaster.is_set:
                self._go_on_broadcasting()

    def _go_on_broadcasting(self) -> None:
        members, start = self.view.members, self._reached
        self._reached += BROADCAST_NODES
        for message, end in self._broadcasts:
            for at in range(start, min(self._reached, end)):
                self.send(members[at % len(members)].name, message)
        if self._broadcasts:
            self._broadcaster.set(BROADCAST_S)
        self._broadcasts = [one for one in self._broadcasts if one[1] > self._reached]

    def call(self, partition: int, request: Request[A], then: Callable[[A], None]) -> None:
        """The request is resent until it is answered, or until this node is evicted."""

        def on_answer(answer: Answer) -> None:
            if isinstance(answer, Exception):
                raise answer  # A node asks for nothing that may be refused: this is our bug.
            then(decode_answer(request, answer))

        body = msgpack.encode(request)
        caller = self._replica.caller
        caller.call(partition, SERVICE, body, on_answer, timeout_s=math.inf, once=request.once)
