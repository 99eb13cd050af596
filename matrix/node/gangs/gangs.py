"""Resource stealing on the node that holds multi-node tasks: its searches, and its gangs."""

import itertools

from matrix.model.peer_messages import (
    ClaimReady,
    Load,
    Offer,
    PieceEnded,
    PieceStarted,
    PieceToPiece,
    ToHolder,
)
from matrix.node.attempts.attempts import Attempts
from matrix.node.gangs.gang import Gang
from matrix.node.gangs.search import CoreSearch, Reserved
from matrix.node.queues.permits import Permits
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.node.state import NodeState
from matrix.peers import Peers

MAX_SEARCHES = 8


class Gangs:
    """Keeps one search going for each of the first few run queues of multi-node tasks."""

    def __init__(
        self,
        peers: Peers,
        state: NodeState,
        queues: RunQueues,
        permits: Permits,
        attempts: Attempts,
    ) -> None:
        self._peers = peers
        self._state = state
        self._queues = queues
        self._permits = permits
        self._attempts = attempts
        self._numbers = itertools.count(1)
        self._gangs: dict[int, Gang] = {}
        self._searches: dict[RunQueue, CoreSearch] = {}
        self._members = peers.view.members
        self.free_cores: dict[str, int] = {}
        """As last heard, in any exchange with each node."""
        self.backoffs = 0

    def claimed_for(self, queue: RunQueue) -> list[str]:
        """The nodes on which the queue's next task has a claim."""
        return list(self._searches[queue].claims) if queue in self._searches else []

    def on_view(self) -> None:
        before, self._members = self._members, self._peers.view.members
        gone = [m.name for m in before if not self._peers.view.has(m.name, m.incarnation)]
        for name in gone:
            self.free_cores.pop(name, None)
            for search in self._searches.values():
                search.on_departure(name)
        for gang in list(self._gangs.values()):
            gang.on_departures([name for name in gone if name in gang.nodes])

    def on_load(self, sender: str, load: Load) -> None:
        self.free_cores[sender] = load.free_cores

    def on_message(self, sender: str, message: ToHolder | PieceToPiece) -> None:
        gang = self._gangs.get(message.gang)
        search = next((s for s in self._searches.values() if s.gang == message.gang), None)
        match message:
            case Offer() if search:
                search.on_offer(sender, message)
            case ClaimReady() if search:
                search.on_claim_ready(sender)
            case PieceStarted() if gang:
                gang.on_started(message)
            case PieceEnded() if gang:
                gang.on_piece_ended(message)
            case PieceToPiece() if gang:
                gang.on_forwarded(message)

    def act(self) -> None:
        ready = self._queues.ready
        if not (self._searches or any(queue.is_multi_node for queue in ready)):
            return
        wanting = (
            queue
            for queue in ready
            if queue.is_multi_node
            and queue.unplaceable_since is None
            and self._permits.startable(queue) > 0
        )
        heads = {
            queue: tasks
            for queue in itertools.islice(wanting, MAX_SEARCHES if self._state.is_accepting else 0)
            if (tasks := self._attempts.next_range(queue))
            and self._queues.inputs(queue, tasks.chunk)
        }
        for queue, search in list(self._searches.items()):
            if queue not in heads or search.spec is not queue.spec:
                self._searches.pop(queue).close()
        for queue, tasks in heads.items():
            if queue not in self._searches:
                number = next(self._numbers)
                self._searches[queue] = CoreSearch(self._peers, self, number, queue, tasks)

    # What a search reports.

    def on_round_ended(self, free_cores: dict[str, int]) -> None:
        self.free_cores.update(free_cores)

    def on_backoff(self, queue: RunQueue) -> None:
        self.backoffs += 1
        queue.add_effort(backoffs=1)

    def on_found(self, queue: RunQueue, reserved: Reserved) -> None:
        is_current = self._searches.pop(queue).spec is queue.spec
        is_permitted = is_current and self._permits.startable(queue) > 0
        parts = self._peers, self._state, self._queues, self._attempts
        gang = self._gangs[reserved.gang] = Gang(*parts, queue, reserved, self._on_released)
        if is_permitted:
            gang.start_next()
        else:
            gang.release()

    def _on_released(self, gang: Gang) -> None:
        del self._gangs[gang.number]
        for name in gang.nodes:
            self.free_cores.pop(name, None)
