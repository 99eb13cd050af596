"""The bandwidth of the network. Messages are small and ignore it; files take their time."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from matrix.simulation.fabric.world import World

Purpose = Literal["read", "persist", "repair"]
_Link = tuple[str, Literal["out", "in"]]


@dataclass(eq=False)
class _Flow:
    links: list[_Link]
    left: float
    since: float
    then: Callable[[], None]
    rate: float = 0.0


class NodeLinks:
    """Each node has one link each way, which its transfers share equally.

    A transfer goes at the lesser of its two shares.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._flows: defaultdict[_Link, list[_Flow]] = defaultdict(list)
        self.moved: Counter[Purpose] = Counter()
        """Bytes."""

    def carry(
        self,
        source: str | None,
        target: str | None,
        size: int,
        purpose: Purpose,
        then: Callable[[], None],
    ) -> None:
        """None stands for the file server, whose own link is never the slower."""
        self.moved[purpose] += size
        links: list[_Link] = [(source, "out")] if source else []
        links += [(target, "in")] if target else []
        flow = _Flow(links, size, self._world.now, then)
        for link in links:
            self._flows[link].append(flow)
        self._share(links)

    def _share(self, links: list[_Link]) -> None:
        world = self._world
        for flow in (flow for link in links for flow in self._flows[link]):
            rate = world.costs.link_bytes_s / max(len(self._flows[link]) for link in flow.links)
            if rate != flow.rate:
                flow.left = max(0.0, flow.left - flow.rate * (world.now - flow.since))
                flow.rate, flow.since = rate, world.now
                world.after(flow.left / rate, partial(self._finish, flow, rate, flow.since))

    def _finish(self, flow: _Flow, rate: float, since: float) -> None:
        """Does nothing if the flow's rate has changed since this was planned."""
        if (flow.rate, flow.since) == (rate, since):
            flow.rate = 0.0
            for link in flow.links:
                self._flows[link].remove(flow)
            self._share(flow.links)
            self._world.after(2 * self._world.costs.message_s, flow.then)
