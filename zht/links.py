"""Messages between members, delivered once and in order for as long as the view lasts.

A new view drops whatever is undelivered, so an application rebuilds its soft state in each view.
A peer that stops acknowledging is evicted, which bounds what can pile up for it.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable

from zht.effects import Effects
from zht.messages import Parcel, Receipt
from zht.view import View

WINDOW = 1024
"""How far ahead of a missing parcel a receiver keeps, and a sender resends."""


class _Link:
    def __init__(self) -> None:
        self.sent = 0
        self.unacknowledged: dict[int, tuple[Parcel, float]] = {}
        self.delivered = 0
        self.ahead: dict[int, bytes] = {}


class Links:
    def __init__(self, effects: Effects, view: View, deliver: Callable[[str, bytes], None]) -> None:
        self._effects = effects
        self._deliver = deliver
        self._resender = effects.agenda.alarm(self._resend)
        self._acknowledger = effects.agenda.alarm(self._acknowledge)
        self.on_view(view)

    def on_view(self, view: View) -> None:
        self._view = view
        self._links: defaultdict[str, _Link] = defaultdict(_Link)
        self._owed: dict[str, None] = {}

    def send(self, name: str, body: bytes) -> None:
        link = self._links[name]
        link.sent += 1
        parcel = Parcel(self._view.number, link.sent, body)
        link.unacknowledged[link.sent] = (parcel, self._effects.agenda.now)
        self._effects.send(self._view.by_name[name].address, parcel)
        self._resender.set_within(self._effects.timing.resend_s)

    def hint(self, name: str, body: bytes) -> None:
        """Send once, with no promise of delivery or order."""
        self._effects.send(self._view.by_name[name].address, Parcel(self._view.number, 0, body))

    def on_parcel(self, name: str, parcel: Parcel) -> None:
        if parcel.sequence == 0:
            self._deliver(name, parcel.body)
            return
        link = self._links[name]
        if link.delivered < parcel.sequence <= link.delivered + WINDOW:
            link.ahead[parcel.sequence] = parcel.body
        while link.delivered + 1 in link.ahead:
            link.delivered += 1
            self._deliver(name, link.ahead.pop(link.delivered))
        self._owed[name] = None
        self._acknowledger.set_within(self._effects.timing.resend_s / 4)

    def on_receipt(self, name: str, receipt: Receipt) -> None:
        pending = self._links[name].unacknowledged
        for sequence in list(itertools.takewhile(lambda n: n <= receipt.through, pending)):
            del pending[sequence]

    def _acknowledge(self) -> None:
        for name in self._owed:
            receipt = Receipt(self._view.number, self._links[name].delivered)
            self._effects.send(self._view.by_name[name].address, receipt)
        self._owed.clear()

    def _resend(self) -> None:
        resend_s = self._effects.timing.resend_s
        for name, link in self._links.items():
            for parcel, sent_at in itertools.islice(link.unacknowledged.values(), WINDOW):
                if self._effects.agenda.now - sent_at >= resend_s / 2:
                    self._effects.send(self._view.by_name[name].address, parcel)
                self._resender.set_within(resend_s)
