"""The parts of a node that its schedulers share."""

from collections.abc import Callable

from matrix.model.resources import CORES
from matrix.model.settings import NodeSettings
from matrix.peers import Peers
from matrix.scheduling.complete import CompleteQueue
from matrix.scheduling.launchers import Launchers
from matrix.scheduling.ledger import Ledger
from matrix.scheduling.permits import Permits
from matrix.scheduling.runs import Runs
from matrix.scheduling.shares import Shares


class Context:
    def __init__(self, peers: Peers, node: NodeSettings, free_port: Callable[[], int]) -> None:
        self.peers = peers
        self.free_port = free_port
        self.ledger = Ledger(node)
        self.launchers = Launchers(peers.agenda, node.capacity[CORES])
        self.complete = CompleteQueue(peers)
        self.shares = Shares(peers, node.capacity, self.complete)
        self.runs = Runs(peers, self.shares, self.complete)
        self.permits = Permits(peers, node.capacity, self.shares)
        self.is_accepting = False
        """The node may start tasks: it has a lease, and is neither draining nor stopping."""
