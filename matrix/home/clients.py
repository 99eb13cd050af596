"""Which clients are present. This is not stored: each client repeats it every second."""

import math
from typing import NamedTuple

from matrix.model.requests import ABSENT_S, PRESENCE_S, ClientPresent
from matrix.peers import Peers
from zht.service import Wait

TOPIC = b"presence"


class _Heard(NamedTuple):
    at: float
    presence: ClientPresent


class Clients:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._view = peers.view
        self._hears_since = peers.clock.now if peers.view.number > 1 else -math.inf
        self._heard: dict[str, _Heard] = {}

    @property
    def are_all_known(self) -> bool:
        """A primary that is new, or was deaf, must wait for new reports."""
        since = max(self._hears_since, self._peers.blocked_at)
        return not self._view.is_failover and self._peers.clock.now - since >= 3 * PRESENCE_S

    def on_view(self) -> None:
        """A primary that waits for a lost node, or for a lease, may have to drop requests."""
        before, view = self._view, self._peers.view
        self._view = view
        evicted = (gone.member for gone in view.departed if gone.lost)
        has_lost = any(before.has(member.name, member.incarnation) for member in evicted)
        if has_lost or before.is_failover or before.failovers != view.failovers:
            self._hears_since = self._peers.clock.now

    def add(self, client: str, presence: ClientPresent) -> None:
        self._heard[client] = _Heard(self._peers.clock.now, presence)

    def remove(self, client: str) -> None:
        self._heard.pop(client, None)

    def is_writing(self, client: str) -> bool:
        """By what it last said."""
        return client in self._heard and not self._heard[client].presence.only_watches

    def present(self) -> list[ClientPresent]:
        since = self._peers.clock.now - ABSENT_S
        self._heard = {client: one for client, one in self._heard.items() if one.at > since}
        return [one.presence for one in self._heard.values()]

    def followed_jobs(self) -> list[int] | Wait:
        if not self.are_all_known:
            return Wait(TOPIC)
        return [one.owns for one in self.present() if one.owns is not None]
