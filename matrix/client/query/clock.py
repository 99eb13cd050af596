"""The cluster's time, for a client whose own clock may show another."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from matrix.client.session import NODE_S, Deadline, Session
from matrix.daemon.clock import NOTEWORTHY_S, ClusterClock, measure_lead
from matrix.formats.wording import offset
from matrix.model.errors import ClusterError
from matrix.model.node_requests import GetStatus, NodeStatus


def time_of(status: NodeStatus) -> float:
    """When the node answered. For a node of the first release, this host's clock must do."""
    return ClusterClock.of_wall_clock().now if status.time is None else status.time


def read_clock(session: Session) -> ClusterClock:
    """From the first node that answers. If this host's wall clock is right, it is exactly that."""

    def ask(node: str) -> float:
        return time_of(session.send(node, GetStatus(), NODE_S).result())

    own, deadline, turns = ClusterClock.of_wall_clock(), Deadline(session), itertools.count()
    while True:
        members = session.view.members
        node = members[next(turns) % len(members)].name
        with suppress(ClusterError):
            return ClusterClock(measure_lead(partial(ask, node), own.boot_time))
        deadline.check()


def boot_time_to_join(session: Session, say: Callable[[str], None]) -> float:
    """The `NodeSettings.boot_time` of a node that joins on this host."""
    boot_time = read_clock(session).boot_time
    if abs(error_s := ClusterClock.of_wall_clock().boot_time - boot_time) > NOTEWORTHY_S:
        say(f"this host's clock is {offset(error_s)}, so the node goes by the cluster's time.")
    return boot_time
