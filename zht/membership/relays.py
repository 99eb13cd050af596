"""Carries the pings of a large cluster to its voters, and the answers back, in few frames.

A relay holds what it gets for a moment, and then sends one frame to each address. It changes and
decides nothing, so to leases and mandates it is only a slower network.

A member pings the voters directly if its relay is silent, or is not *in touch* with a quorum. It
does not when answers are merely late: all members would, and the voters would fall behind for good.
"""

from zht.effects import Effects
from zht.messages import Envelope, Origin, Ping, Relayed
from zht.view import View

HOLD_PINGS = 0.04
"""An answer is held twice. Later than a tenth of a ping, it would put off a failover."""
PATIENCE_PINGS = 0.4
"""How long a member waits for its relay."""
_IN_TOUCH_PINGS = 1.5


class Relay:
    """Any node forwards what it is sent, as the sender's view may be ahead of its own."""

    def __init__(self, effects: Effects, view: View) -> None:
        self._effects = effects
        self._view = view
        self._held: dict[str, list[Envelope]] = {}
        """By address."""
        self._heard_at: dict[str, float] = {}
        """For each voter, when it last sent answers."""
        self.timer = effects.clock.timer(self._flush)

    def on_view(self, view: View) -> None:
        self._view = view
        self._heard_at = {name: at for name, at in self._heard_at.items() if name in view.voters}

    def hold(self, sender: Origin, envelopes: list[Envelope]) -> None:
        if sender.name in self._view.voters:
            self._heard_at[sender.name] = self._effects.clock.now
        for envelope in envelopes:
            # A member that has missed a view gets no answer, and so asks the voters themselves.
            if envelope.message.view >= self._view.number:
                self._held.setdefault(envelope.address, []).append(envelope)
        self._flush_soon()

    def _flush_soon(self) -> None:
        if self._held:
            self.timer.set_within(HOLD_PINGS * self._effects.timing.ping_s)

    def _flush(self) -> None:
        view = self._view
        since = self._effects.clock.now - _IN_TOUCH_PINGS * self._effects.timing.ping_s
        is_in_touch = view.is_quorum([name for name, at in self._heard_at.items() if at > since])
        held, self._held = self._held, {}
        for address, envelopes in held.items():
            self._effects.send(address, Relayed(view.number, envelopes, is_in_touch))
            for envelope in envelopes:
                if isinstance(envelope.message, Ping):  # Its sender hears from us next time.
                    self._held.setdefault(envelope.sender.address, [])
        self._flush_soon()
