"""A client as a state machine: it calls the cluster without being part of it.

It is apart from `connection`, which has the thread and sockets, so that the simulator can run it.
"""

from collections.abc import Callable, Sequence
from random import Random

from zht.effects import Effects, Received, Timing
from zht.messages import Decided, Message, Origin, Reply
from zht.net.calls import Caller
from zht.view import View


class ClientMachine:
    def __init__(
        self,
        name: str,
        now: float,
        random: Random,
        view: View | None,
        seeds: Sequence[str] = (),
        address: str = "",
        before_sending: Callable[[Caller], None] = lambda caller: None,
    ) -> None:
        """`before_sending` runs at the end of each turn, and may add calls to that turn."""
        self.effects = Effects(Origin(name, 0, address), now, random, Timing())
        self.caller = Caller(self.effects, view, seeds)
        self._before_sending = before_sending

    def receive(self, sender: Origin, message: Message) -> None:
        if isinstance(message, Reply):
            self.caller.on_reply(message)
        elif isinstance(message, Decided):
            self.caller.on_view(message.decided)

    def settle(self) -> list[tuple[str, Message]]:
        self._before_sending(self.caller)
        return self.effects.take_messages()

    def settle_blocked(self, blocked_s: float, received: Received) -> list[tuple[str, Message]]:
        return []  # A client has no lease to keep.
