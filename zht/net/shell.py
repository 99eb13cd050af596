"""Drives a state machine with real sockets and a real clock. It has no rules of its own."""

import math
import time
from collections.abc import Callable
from typing import Any

from zht.effects import Output, Received, StateMachine
from zht.keys import Key
from zht.messages import CLIENT_INCARNATION, Message, Origin
from zht.net import wire
from zht.net.loop import Cancellable, EventLoop
from zht.net.transport import Transport, is_address
from zht.view import View

IDLE_S = 30.0
"""How often the connections that were unused since the previous check are closed."""
_MAX_NON_MEMBERS = 64


def now() -> float:
    """The boot clock, which, unlike the monotonic one, runs while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Shell:
    """Feeds in all the events of one turn of the loop, then settles the machine once.

    `before_event` is called before each event, with the seconds since the previous one.
    """

    def __init__(
        self,
        loop: EventLoop,
        key: Key,
        cluster: int,
        before_event: Callable[[float], None] = lambda slept_s: None,
    ) -> None:
        self._loop = loop
        self._cluster = cluster
        self._before_event = before_event
        self.transport = Transport(loop, key, self._on_frame)
        self.machine: StateMachine[Any] | None = None
        self.failure = loop.create_future()
        """Gets the exception that stopped the machine."""
        self.turn_began = math.inf
        """When the turn in progress had its first event."""
        self._woke_at = self._pruned_at = now()
        self._is_in_turn = False
        self._timer: Cancellable | None = None
        self._timer_due = math.inf
        self._followed: View | None = None

    def drive(self, machine: StateMachine[Output], perform: Callable[[Output], None]) -> None:
        """At the end of each turn, `perform` gets the machine's output, and calls `send`."""
        if not self.failure.done():
            self.machine, self._perform, self._me = machine, perform, machine.effects.me

    def send(self, messages: list[tuple[str, Message]]) -> None:
        bundles: dict[str, list[Message]] = {}
        for address, message in messages:
            bundles.setdefault(address, []).append(message)
        for address, bundle in bundles.items():
            for frame in wire.pack(self._cluster, self._me, bundle):
                self.transport.send(address, frame)

    def release(self) -> None:
        """Stop driving the machine. Events are dropped until `drive` is called again."""
        self.machine = None

    def event(self, deliver: Callable[[], object] = lambda: None) -> None:
        """Run something that touches the machine. An exception stops the machine for good."""
        if (machine := self.machine) is None:
            return
        try:
            moment = now()
            if not self._is_in_turn:
                self._is_in_turn, self.turn_began = True, moment
                self._loop.call_soon(self._finish_turn)
            slept_s, self._woke_at = moment - self._woke_at, moment
            self._before_event(slept_s)
            # During `before_event`, another event or a blocked turn may have moved the clock on.
            clock = machine.effects.clock
            clock.advance(moment if moment > clock.now else clock.now)
            deliver()
        except Exception as error:
            self.fail(error)

    def stand_in(self, blocked_s: float) -> None:
        """Give the machine a blocked turn. The `Standby` calls this, on its own thread."""
        if (machine := self.machine) is None:
            return
        received: Received = []

        def on_frame(frame: bytes, route: str) -> None:
            if found := self._unpack(frame, route):
                received.extend((found[0], message) for message in found[1])

        try:
            with self.transport.borrowed(on_frame):
                machine.effects.clock.skip_to(now())
                self._perform(machine.settle_blocked(blocked_s, received))
        except Exception as error:
            self._loop.call_soon_threadsafe(self.fail, error)

    def fail(self, error: BaseException) -> None:
        self.machine = None
        if not self.failure.done():
            self.failure.set_exception(error)

    def stop(self) -> None:
        """As `fail`, with no error."""
        self.machine = None
        if not self.failure.done():
            self.failure.set_result(None)

    def follow(self, view: View) -> None:
        """Close the connections to non-members when the view changes, or there are too many."""
        is_crowded = self.transport.connections > len(view.members) + _MAX_NON_MEMBERS
        if view is not self._followed or is_crowded:
            self._followed = view
            self.transport.keep_only({member.address for member in view.members})

    def close(self, linger_ms: int = 0) -> None:
        self.machine = None
        if self._timer is not None:
            self._timer.cancel()
        self.transport.close(linger_ms)

    def _unpack(self, frame: bytes, route: str) -> tuple[Origin, list[Message]] | None:
        found = wire.unpack(self._cluster, frame)
        if found and not is_address(found[0].address):
            return Origin(found[0].name, CLIENT_INCARNATION, route), found[1]
        return found

    def _on_frame(self, frame: bytes, route: str) -> None:
        if (machine := self.machine) is None or not (found := self._unpack(frame, route)):
            return
        sender, messages = found

        def deliver() -> None:
            for message in messages:
                machine.receive(sender, message)

        self.event(deliver)

    def _finish_turn(self) -> None:
        self._is_in_turn = False
        try:
            if (machine := self.machine) is None:
                return
            self._perform(machine.settle())
            if self._woke_at - self._pruned_at > IDLE_S:
                self._pruned_at = self._woke_at
                self.transport.drop_unused()
            self._set_timer(machine.effects.clock.next_due())
        except Exception as error:
            self.fail(error)
        finally:
            if not self._is_in_turn:
                self.turn_began = math.inf

    def _set_timer(self, due: float) -> None:
        if due < self._timer_due:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_due = due
            # Loops round to the millisecond, and waking early would only mean waking twice.
            self._timer = self._loop.call_later(max(0.0, due - now()) + 0.001, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_due = None, math.inf
        self.event()
