"""A client as a state machine: it calls the cluster without being part of it."""

from collections.abc import Callable, Sequence
from random import Random

from zht.effects import Effects, Timing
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
    ) -> None:
        self.effects = Effects(Origin(name, 0, address), now, random, Timing())
        self.caller = Caller(self.effects, view, seeds)
        self.before_sending: Callable[[], None] = lambda: None

    def receive(self, sender: Origin, message: Message) -> None:
        if isinstance(message, Reply):
            self.caller.on_reply(message)
        elif isinstance(message, Decided):
            self.caller.on_view(message.decided)

    def settle(self) -> list[tuple[str, Message]]:
        self.before_sending()
        return self.effects.take_messages()
