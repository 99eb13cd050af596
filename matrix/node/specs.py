"""In a large cluster, nodes fetch specs through their relays, which ask once for many.

Otherwise every node would connect to a new job's home within the same second or two. A relay
keeps no answer, and gives each node one that it asked for after that node did. So, as with a
request of its own, a node learns of every cancel either from the answer or from a broadcast.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from matrix.model.peer_messages import FetchSpec, SpecFetched
from matrix.model.requests import GetSpec, Request, SpecAndCancels
from matrix.model.settings import ClusterSettings, Pilot
from matrix.peers import A, Peers
from zht.replica import Replica


class _Asker(NamedTuple):
    node: str
    id: int
    view: int
    """In any later one it has asked again, or is another incarnation with ids of its own."""


class SpecSharingPeers(Peers):
    def __init__(
        self, replica: Replica, cluster: ClusterSettings, pilot: Pilot, unix_time: float
    ) -> None:
        self._ids = itertools.count()
        self._asked: dict[int, tuple[GetSpec, Callable[[Any], None]]] = {}
        """What this node awaits from its relay."""
        self._next: dict[tuple[int, int], list[_Asker]] = {}
        """On a relay, for each spec that it is fetching: the nodes that have asked since."""
        super().__init__(replica, cluster, pilot, unix_time)

    def call(self, partition: int, request: Request[A], then: Callable[[A], None]) -> None:
        if isinstance(request, GetSpec) and (relay := self.view.relays.of(self.me)):
            self._asked[number := next(self._ids)] = request, then
            self.send(relay.name, FetchSpec(number, request.job, request.spec_id))
        else:
            super().call(partition, request, then)

    def on_view(self) -> None:
        """It voids the messages that are under way."""
        super().on_view()
        asked, self._asked = self._asked, {}
        for request, then in asked.values():
            self.call(self.home_of(request.job), request, then)

    def on_spec_fetched(self, fetched: SpecFetched) -> None:
        if asked := self._asked.pop(fetched.id, None):
            asked[1](fetched.answer)

    def on_fetch_spec(self, node: str, fetch: FetchSpec) -> None:
        asker = _Asker(node, fetch.id, self.view.number)
        if (key := (fetch.job, fetch.spec_id)) in self._next:
            self._next[key].append(asker)
        else:
            self._fetch(key, [asker])

    def _fetch(self, key: tuple[int, int], askers: list[_Asker]) -> None:
        self._next[key] = []
        super().call(self.home_of(key[0]), GetSpec(*key), partial(self._pass_on, key, askers))

    def _pass_on(
        self, key: tuple[int, int], askers: list[_Asker], answer: SpecAndCancels | None
    ) -> None:
        for node, number, view in askers:
            if view == self.view.number:
                self.send(node, SpecFetched(number, answer))
        if later := self._next.pop(key):
            self._fetch(key, later)
