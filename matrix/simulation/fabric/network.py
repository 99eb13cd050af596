"""A network that may lose, delay, duplicate and block messages."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from matrix.simulation.fabric.links import NodeLinks
from matrix.simulation.fabric.world import World
from zht.messages import Message, Origin

Receiver = Callable[[Origin, list[Message]], None]


@dataclass(frozen=True)
class NetworkFaults:
    """The chance of each fault, for each frame."""

    loss: float = 0.0
    duplication: float = 0.0
    delay: float = 0.0
    max_delay_s: float = 0.0


class Network:
    def __init__(self, world: World) -> None:
        self._world = world
        self.receivers: dict[str, Receiver] = {}
        self.links = NodeLinks(world)
        self.faults = NetworkFaults()
        self.delayed_until = 0.0
        """When the last frame that a fault has delayed arrives."""
        self.blocked: set[tuple[str, str]] = set()
        """From one address to another."""
        self.trigger: tuple[type[Message], Callable[[str], None]] | None = None
        """Is called once, with the next sender of such a message, just before it is sent."""
        self.tap: Callable[[Origin, list[tuple[str, Message]]], None] = lambda sender, sent: None

    def send(self, sender: Origin, messages: list[tuple[str, Message]]) -> dict[str, list[Message]]:
        """Returns the frames, by address."""
        self.tap(sender, messages)
        frames: dict[str, list[Message]] = {}
        for address, message in messages:
            if self.trigger and isinstance(message, self.trigger[0]):
                (_, callback), self.trigger = self.trigger, None
                callback(sender.name)
            frames.setdefault(address, []).append(message)
        world, faults = self._world, self.faults
        chance = world.random.random
        for address, frame in frames.items():
            if (sender.address, address) in self.blocked or chance() < faults.loss:
                continue
            for _ in range(2 if chance() < faults.duplication else 1):
                delay_s = world.about(world.costs.message_s)
                if chance() < faults.delay:
                    delay_s += faults.max_delay_s * chance() ** 3
                    self.delayed_until = max(self.delayed_until, world.now + delay_s)
                world.after(delay_s, partial(self._deliver, sender, address, frame))
        return frames

    def _deliver(self, sender: Origin, address: str, frame: list[Message]) -> None:
        if receiver := self.receivers.get(address):
            receiver(sender, frame)
