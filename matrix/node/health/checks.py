"""Excludes this node from a group of tasks that fail here at once, if the node is to blame.

Such a node is the fastest thief, and would fail most of the job. But bad inputs are often
neighbours, and a node holds ranges of neighbours, so failures alone prove nothing. After a streak
of them the node draws two random samples from its queue, runs one, and gives the other to a peer.
No task runs twice.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.model.events import Excluded, HandedOver, spans_of
from matrix.model.peer_messages import Grant
from matrix.model.records import ChunkState, TaskRange
from matrix.model.requests import ExcludeNode, Get
from matrix.model.states import UNFINISHED, NoLane, StateCode
from matrix.node.events import EventLog
from matrix.node.queues.outgoing import OutgoingGrants
from matrix.node.queues.run_queue import RunQueue, Standing
from matrix.node.queues.run_queues import RunQueues
from matrix.peers import Peers

QUICK_S = 10.0
"""A task that lasts longer shows that the node can run it."""
STREAK = 16
"""Quick failures in a row before a check; twice as many after each check that the node passed."""
PASSES = 3
"""The peer may be broken too, so only after this many passed checks are inputs blamed."""
SAMPLE_TASKS, PEER_SUCCESSES = 10, 8
"""A node fails a check if all of its own sample fail, and this many of the peer's succeed. With a
healthy node the chance of that is below 1 in 2,000, whatever the inputs."""
FIRST_POLL_S, POLL_S = 0.005, 0.1
"""The node's cores are idle while it waits for the peer, so it polls often at first."""
PEER_S = 600.0
"""How long a check waits for the peer's results, once the node's own sample has failed."""
GROUPS_KEPT = 1024


@dataclass
class _Failures:
    streak: int = 0
    """Attempts in a row that failed at once."""
    passed_against: list[str] = field(default_factory=list)
    """The peer of each check that this node has passed."""


@dataclass
class _Check:
    peer: str
    theirs: list[TaskRange]
    began: float
    deadline: float
    failures: int = 0
    codes: dict[TaskRange, int] = field(default_factory=dict)
    """How each task of `theirs` has ended."""
    asking: set[int] = field(default_factory=set)
    """The chunks whose state has been requested."""


class HealthChecks:
    """It alone writes `standings`, which has each group for which this node is not HEALTHY."""

    def __init__(
        self,
        peers: Peers,
        events: EventLog,
        queues: RunQueues,
        outgoing: OutgoingGrants,
        standings: dict[int, Standing],
    ) -> None:
        self._peers = peers
        self._events = events
        self._queues = queues
        self._outgoing = outgoing
        self._standings = standings
        self._failures: WeakKeyDictionary[RunQueue, _Failures] = WeakKeyDictionary()
        self._checks: dict[RunQueue, _Check] = {}
        self._poller = peers.clock.timer(self._poll)

    @property
    def avoided_groups(self) -> Iterable[int]:
        return self._standings.keys()

    def is_doubted(self, queue: RunQueue) -> bool:
        """Its tasks are failing, and checks have not yet put that down to their inputs."""
        failures = self._failures.get(queue)
        if failures is None or not failures.streak:
            return False
        return len(failures.passed_against) < PASSES and bool(self._peers.others)

    def on_good_attempt(self, queue: RunQueue, task: TaskRange) -> None:
        """It succeeded, or ran for longer than QUICK_S."""
        if self._failures and (failures := self._failures.get(queue)):
            failures.streak = 0
        if not self._standings:
            return
        if queue in self._checks:
            self._pass(queue)
        elif task.lane == NoLane.SAMPLE and queue.standing is Standing.EXCLUDED:
            # This node has mended, and its success may be about to exclude the only other node.
            del self._standings[queue.group]

    def on_quick_failure(self, queue: RunQueue, task: TaskRange) -> None:
        failures, check = self._failures.setdefault(queue, _Failures()), self._checks.get(queue)
        failures.streak += 1
        if check is None and failures.streak >= STREAK << len(failures.passed_against):
            self._begin(queue, failures)
        elif check and task.lane == NoLane.SAMPLE:
            check.failures += 1
            wait_s = QUICK_S if check.failures < SAMPLE_TASKS else PEER_S
            check.deadline = self._peers.clock.now + wait_s

    def on_view(self) -> None:
        """Checks end, as a sample that was on its way may come back to us as ordinary tasks."""
        for queue in list(self._checks):
            self._pass(queue)
        self._standings.clear()

    def _begin(self, queue: RunQueue, failures: _Failures) -> None:
        peers, demand = self._peers, queue.spec.demand
        able = [
            name
            for name in peers.others
            if demand.need_alone(peers.capacities[name])
            and peers.pilot_of(name).name in queue.placement.takers
        ]
        if queue.need is None or queue.standing is not Standing.HEALTHY or not able:
            return
        if not (drawn := queue.tasks.take_sample(2 * SAMPLE_TASKS, peers.random)):
            return
        peer = peers.random.choice([n for n in able if n not in failures.passed_against] or able)
        samples = [replace(task, lane=NoLane.SAMPLE) for task in drawn]
        ours, theirs = samples[:SAMPLE_TASKS], samples[SAMPLE_TASKS:]
        queue.tasks.add(ours)
        self._outgoing.send(peer, Grant({queue.job: theirs}))
        spans = spans_of(theirs)
        self._events.add(HandedOver(self._events.now, queue.job, spans, peer, "health-check"))
        self._checks[queue] = _Check(peer, theirs, peers.clock.now, peers.clock.now + QUICK_S)
        self._standings[queue.group] = Standing.CHECKING
        self._poller.set_within(FIRST_POLL_S)

    def _poll(self) -> None:
        now = self._peers.clock.now
        for queue, check in list(self._checks.items()):
            codes = list(check.codes.values())
            successes = codes.count(StateCode.SUCCEEDED)
            if check.failures >= SAMPLE_TASKS and successes >= PEER_SUCCESSES:
                self._exclude(queue)
            elif len(codes) - successes > SAMPLE_TASKS - PEER_SUCCESSES or now > check.deadline:
                self._pass(queue)
            else:
                self._ask(queue.job, check)
                self._poller.set_within(min(POLL_S, FIRST_POLL_S + (now - check.began) / 8))

    def _ask(self, job: int, check: _Check) -> None:
        unknown = {task.chunk for task in check.theirs if task not in check.codes}
        for chunk in unknown - check.asking:
            check.asking.add(chunk)
            request, then = Get(keys.state(job, chunk)), partial(_on_state, check, chunk)
            self._peers.call(self._peers.home_of(job, chunk), request, then)

    def _pass(self, queue: RunQueue) -> None:
        failures = self._failures[queue]
        failures.passed_against.append(self._checks.pop(queue).peer)
        failures.streak = 0
        queue.forget_run_time()  # So that it has no backlog before the next result.
        del self._standings[queue.group]

    def _exclude(self, queue: RunQueue) -> None:
        peers, standings = self._peers, self._standings
        self._events.add(Excluded(self._events.now, queue.job, self._checks.pop(queue).peer))
        standings[queue.group] = Standing.EXCLUDED
        self._queues.leave_to_thieves(queue.job, queue.spec_id)
        if len(standings) > GROUPS_KEPT:
            del standings[next(g for g, one in standings.items() if one is Standing.EXCLUDED)]
        [host] = peers.host_names([peers.me])
        peers.call(peers.home_of(queue.job), ExcludeNode(queue.job, peers.me, host), lambda _: None)


def _on_state(check: _Check, chunk: int, stored: bytes | None) -> None:
    check.asking.remove(chunk)
    if stored is not None:
        codes = msgpack.decode(stored, type=ChunkState).codes
        for task in check.theirs:
            if task.chunk == chunk and codes[task.start] not in UNFINISHED:
                check.codes[task] = codes[task.start]
