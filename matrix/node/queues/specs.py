"""Fetches the specs of run queues. In a large cluster a node's relay asks for it, once for many.

Otherwise every node would connect to a new job's home within the same second or two. A relay
keeps no answer, and gives each node one that it asked for after that node did. So, as with a
request of its own, a node learns of every cancel either from the answer or from a broadcast.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from matrix.model.peer_messages import FetchSpec, SpecFetched
from matrix.model.requests import GetSpec, SpecAndCancels
from matrix.peers import Peers

OnSpec = Callable[[SpecAndCancels | None], None]


class _Asker(NamedTuple):
    node: str
    id: int
    view: int
    """In any later one it has asked again, or is another incarnation with ids of its own."""


class SpecFetcher:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._ids = itertools.count()
        self._asked: dict[int, tuple[int, int, OnSpec]] = {}
        """What this node awaits from its relay."""
        self._next: dict[tuple[int, int], list[_Asker]] = {}
        """On a relay, for each spec that it is fetching: the nodes that have asked since."""

    def fetch(self, job: int, spec_id: int, then: OnSpec) -> None:
        peers = self._peers
        if relay := peers.view.relays.of(peers.me):
            self._asked[number := next(self._ids)] = job, spec_id, then
            peers.send(relay.name, FetchSpec(number, job, spec_id))
        else:
            peers.call(peers.home_of(job), GetSpec(job, spec_id), then)

    def on_view(self) -> None:
        """It voids the messages that are under way."""
        asked, self._asked = self._asked, {}
        for arguments in asked.values():
            self.fetch(*arguments)

    def on_fetched(self, fetched: SpecFetched) -> None:
        if asked := self._asked.pop(fetched.id, None):
            asked[-1](fetched.answer)

    # On a relay.

    def on_fetch(self, node: str, fetch: FetchSpec) -> None:
        asker = _Asker(node, fetch.id, self._peers.view.number)
        if (key := (fetch.job, fetch.spec_id)) in self._next:
            self._next[key].append(asker)
        else:
            self._fetch_for(key, [asker])

    def _fetch_for(self, key: tuple[int, int], askers: list[_Asker]) -> None:
        self._next[key] = []
        then = partial(self._pass_on, key, askers)
        self._peers.call(self._peers.home_of(key[0]), GetSpec(*key), then)

    def _pass_on(
        self, key: tuple[int, int], askers: list[_Asker], answer: SpecAndCancels | None
    ) -> None:
        for node, number, view in askers:
            if view == self._peers.view.number:
                self._peers.send(node, SpecFetched(number, answer))
        if later := self._next.pop(key):
            self._fetch_for(key, later)
