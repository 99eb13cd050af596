"""The parts of a node that its schedulers share."""

from collections.abc import Callable

from matrix.model.resources import CORES
from matrix.model.settings import NodeSettings
from matrix.node.attempts.attempts import Runs
from matrix.node.health.checks import Trials
from matrix.node.local.launchers import Launchers
from matrix.node.local.slots import SlotAllocator
from matrix.node.queues.complete import CompleteQueue
from matrix.node.queues.permits import Permits
from matrix.node.queues.run_queues import RunQueues
from matrix.peers import Peers


class Context:
    def __init__(self, peers: Peers, node: NodeSettings, free_port: Callable[[], int]) -> None:
        self.peers = peers
        self.free_port = free_port
        self.ledger = SlotAllocator(node)
        self.launchers = Launchers(peers.clock, node.capacity[CORES])
        self.complete = CompleteQueue(peers)
        self.shares = RunQueues(peers, node.capacity, self.complete)
        self.trials = Trials(peers, self.shares)
        self.runs = Runs(peers, self.shares, self.complete, self.trials)
        self.permits = Permits(peers, self.ledger, self.shares)
        self.may_launch = False
        """The node has a lease, and is not stopping."""
        self.is_accepting = False
        """It also takes on new tasks: it is not draining, and has room for their results."""
        self.starvation = peers.clock.timer(lambda: None)
        """Set for a while after the system refused a launcher a process or a descriptor."""
