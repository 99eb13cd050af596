"""Drives a state machine in virtual time, as zht's shell does in real time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Generic

from matrix.simulation.fabric.network import Network
from matrix.simulation.fabric.world import World
from zht.effects import Output, Received, StateMachine
from zht.messages import Message, Origin, Relayed

_STANDBY_S = 0.2


class HostClock:
    """A host's own clock, which starts anywhere and runs a little fast or slow."""

    def __init__(self, world: World, drift: float) -> None:
        self._world = world
        self._offset = world.random.uniform(0, 1000)
        self._rate = 1 + world.random.uniform(-drift, drift)

    def now(self) -> float:
        return self._offset + self._world.now * self._rate

    def to_world(self, reading: float) -> float:
        return (reading - self._offset) / self._rate


class SimulatedShell(Generic[Output]):
    def __init__(
        self,
        world: World,
        network: Network,
        clock: HostClock,
        machine: StateMachine[Output],
        perform: Callable[[Output], None],
    ) -> None:
        """At the end of each turn, `perform` gets the machine's output, and calls `send` once."""
        self._world = world
        self._network = network
        self._clock = clock
        self._machine = machine
        self._effects = machine.effects
        self._perform = perform
        self.is_alive = True
        self._while_paused: list[Callable[[], object]] | None = None
        self._while_blocked: Received | None = None
        self._is_in_turn = False
        self._timer_due = math.inf
        self.cpu_s = 0.0
        """All that it has spent."""
        self._unpaid_s = self._busy_until = 0.0
        self._connected_to: set[str] = set()
        self._connected_from: set[str] = set()
        network.receivers[machine.effects.me.address] = self._on_frame

    def event(self, deliver: Callable[[], object] = lambda: None) -> None:
        if self._while_paused is not None:
            self._while_paused.append(partial(self.event, deliver))
        elif self.is_alive:
            if not self._is_in_turn:
                self._is_in_turn = True
                busy_s = max(0.0, self._busy_until - self._world.now)
                self._world.after(busy_s + self._world.costs.turn_s, self._finish_turn)
            self._effects.clock.advance(self._clock.now())
            deliver()

    def send(self, messages: list[tuple[str, Message]]) -> None:
        if messages:
            frames = self._network.send(self._effects.me, messages)
            for address, frame in frames.items():
                self._pay_for(frame, address, self._connected_to)
        self._busy_until, self._unpaid_s = self._world.now + self._unpaid_s, 0.0
        due = self._effects.clock.next_due()
        if due < self._timer_due:
            self._timer_due = due
            delay_s = max(0.0, self._clock.to_world(due) - self._world.now) + 1e-6
            self._world.after(delay_s, partial(self._on_timer, due))

    def spend(self, cpu_s: float) -> None:
        """The next turn cannot end before this one's work is done."""
        self.cpu_s += cpu_s
        self._unpaid_s += cpu_s

    def _pay_for(self, frame: list[Message], address: str, connected: set[str]) -> None:
        costs = self._world.costs
        cpu_s = costs.frame_cpu_s
        for message in frame:
            if type(message) is Relayed:
                cpu_s += len(message.envelopes) * costs.envelope_cpu_s
        if address not in connected:
            connected.add(address)
            cpu_s += costs.connect_cpu_s
        self.spend(cpu_s)

    def pause(self) -> None:
        self._while_blocked = None
        self._while_paused = self._while_paused or []

    def resume(self) -> None:
        self._while_blocked = None
        waiting, self._while_paused = self._while_paused or [], None
        for event in waiting:
            event()

    @property
    def is_blocked(self) -> bool:
        return self._while_blocked is not None

    def block(self) -> None:
        """The next turn waits for the file system until `unblock`, and a standby stands in."""
        if self._while_blocked is None and self._while_paused is None:
            self.pause()
            self._while_blocked = []
            self._stand_in(self._while_blocked, self._clock.now())

    def unblock(self) -> None:
        if self._while_blocked is not None:
            self.resume()

    def _stand_in(self, received: Received, since: float) -> None:
        if received is self._while_blocked and self.is_alive:
            now = self._clock.now()
            self._effects.clock.skip_to(now)
            output = self._machine.settle_blocked(now - since, received[:])
            received.clear()
            self._perform(output)
            self._world.after(_STANDBY_S, partial(self._stand_in, received, since))

    def _on_frame(self, sender: Origin, frame: list[Message]) -> None:
        if self._while_blocked is not None:
            self._while_blocked += ((sender, message) for message in frame)
            return

        def deliver() -> None:
            for message in frame:
                self._machine.receive(sender, message)

        self._pay_for(frame, sender.address, self._connected_from)
        self.event(deliver)

    def _finish_turn(self) -> None:
        if self._while_paused is not None:
            self._while_paused.append(self._finish_turn)
        elif self.is_alive:
            self._is_in_turn = False
            self._perform(self._machine.settle())

    def _on_timer(self, due: float) -> None:
        if due == self._timer_due:
            self._timer_due = math.inf
            self.event()
