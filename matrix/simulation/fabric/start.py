"""When each daemon of a new epoch begins to run, if a start is to cost what a real one does."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from matrix.cluster.bootstrap.start import start_order
from matrix.daemon.handshake import SLOWEST_POLL_S
from matrix.simulation.fabric.world import Costs
from zht.view import View


@dataclass(frozen=True)
class StartCosts:
    """Seconds of CPU."""

    daemon_s: float
    """To load a daemon and its launcher. All hosts do so at once."""
    host_s: float
    """The starter's, for one host's whole handshake."""
    store_s: float
    """The starter's, to seed a store that has partitions."""
    member_s: float
    """A daemon's for each member of its first view, which it decodes and installs."""


def start_times(
    view: View, start: StartCosts, costs: Costs, random: Random
) -> Iterator[tuple[str, float]]:
    """By name, from when the starter spawns the daemons.

    The daemons begin as far apart as they can: all of a host's handshake is charged as it is sent
    the view, and it finds that only at its next poll, as under a batch system.
    """
    members, stores = len(view.members), len({name for names in view.copies for name in names})
    # A start that seeds places the partitions twice.
    now = start.daemon_s + stores * start.store_s + 2 * members * costs.placement_cpu_s
    for names in start_order(view):
        answered = now
        for name in (name for name in view.by_name if name in names):
            now += start.host_s
            received = now + random.uniform(0, SLOWEST_POLL_S)
            answered = max(answered, received)
            yield name, received + members * start.member_s
        now = answered
