"""Retires a node, and waits until it is out of the cluster."""

from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from matrix.client.session import NODE_S, Session
from matrix.model.errors import ClusterError
from matrix.model.node_requests import Drain
from zht.view import View

POLL_S = 0.1

DrainEnd = Literal["left", "lost", "may-return", "cancelled"]
"""`may-return`: the node was evicted before it heard the order, and may be alive. `cancelled`: it
is the last node, and so it stays."""


def drain(session: Session, node: str, on_begun: Callable[[], None]) -> DrainEnd:
    has_begun = False
    while (end := _end_in(view := session.view, node)) is None:
        # The order is repeated while the view lacks it: the node may have joined again since.
        if node in view.by_name and not (has_begun and view.by_name[node].draining):
            with suppress(ClusterError):
                session.send(node, Drain(), NODE_S).result()
                if not has_begun:
                    has_begun = True
                    on_begun()
        session.pause(POLL_S)
        session.refresh_view()
    if end == "lost" and not has_begun:
        heartbeat = session.epoch.heartbeat(node)
        if heartbeat is None or heartbeat.may_be_alive:
            return "may-return"
    return end


def _end_in(view: View, node: str) -> DrainEnd | None:
    if member := view.by_name.get(node):
        is_last = all(other.draining for other in view.members if other is not member)
        return "cancelled" if is_last and not member.draining else None
    if any(node in view.copies[partition] for partition in view.stranded):
        return None  # The cluster still needs its store.
    gone = next((one for one in reversed(view.departed) if one.member.name == node), None)
    return "lost" if gone is None or gone.lost else "left"
