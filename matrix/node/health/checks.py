"""Sets this node aside for a job whose tasks fail here at once, if the node is to blame.

Such a node is the hungriest thief, and would fail most of the job. But bad inputs come in runs, and
a node holds runs, so failures alone prove nothing. After a streak of them the node draws two random
samples from its queue, runs one, and gives a peer the other. No task runs twice.
"""

from dataclasses import dataclass, field
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.model.peer_messages import Grant
from matrix.model.records import ChunkState, TaskRange
from matrix.model.requests import ExcludeNode, Get
from matrix.model.states import UNFINISHED, NoLane, StateCode
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.peers import Peers

QUICK_S = 10.0
"""A task that lasts longer shows that the node can run it."""
STREAK = 16
"""Quick failures in a row before a trial; twice as many after each acquittal."""
APPEALS = 3
"""The peer may be broken too, so it takes this many acquittals to clear a node."""
SAMPLE_TASKS, PROOF = 10, 8
"""Guilty: all of its own sample fail, and this many of the peer's succeed. With a healthy node the
chance of that is below 1 in 2,000, whatever the inputs."""
POLL_S = 0.1
VERDICT_S = 600.0


@dataclass
class _Trial:
    peer: str
    theirs: list[TaskRange]
    deadline: float
    failures: int = 0
    codes: dict[TaskRange, int] = field(default_factory=dict)
    asking: set[int] = field(default_factory=set)


class Trials:
    def __init__(self, peers: Peers, shares: RunQueues) -> None:
        self._peers = peers
        self._shares = shares
        self._trials: dict[RunQueue, _Trial] = {}
        self._poller = peers.clock.timer(self._poll)

    def is_doubted(self, share: RunQueue) -> bool:
        """Its tasks are failing, and no trial has yet put that down to their inputs."""
        return share.streak > 0 and len(share.acquitted_by) < APPEALS and bool(self._peers.others)

    def on_finished(
        self, share: RunQueue, task_range: TaskRange, *, has_failed: bool, seconds: float
    ) -> None:
        trial = self._trials.get(share)
        if not has_failed or seconds > QUICK_S:
            share.streak = 0
            if trial:
                self._close(share)
            elif task_range.lane == NoLane.SAMPLE and self._shares.held.get(share.group):
                # It has mended, and may be about to convict the last node that was not set aside.
                self._shares.release(share.group)
            return
        share.streak += 1
        if trial is None and share.streak >= STREAK << len(share.acquitted_by):
            self._open(share)
        elif trial and task_range.lane == NoLane.SAMPLE:
            trial.failures += 1
            wait_s = QUICK_S if trial.failures < SAMPLE_TASKS else VERDICT_S
            trial.deadline = self._peers.clock.now + wait_s

    def on_view(self) -> None:
        """A sample that was on its way may come back to us as ordinary tasks."""
        for share in list(self._trials):
            self._close(share)

    def _open(self, share: RunQueue) -> None:
        peers, demand = self._peers, share.spec.demand
        able = [name for name in peers.others if demand.need_alone(peers.capacities[name])]
        if share.need is None or share.is_held or not able:
            return
        if not (drawn := share.queue.take_sample(2 * SAMPLE_TASKS, peers.random)):
            return
        peer = peers.random.choice(
            [name for name in able if name not in share.acquitted_by] or able
        )
        samples = [replace(task_range, lane=NoLane.SAMPLE) for task_range in drawn]
        share.queue.add(samples[:SAMPLE_TASKS])
        peers.send(peer, Grant({share.job: samples[SAMPLE_TASKS:]}))
        self._trials[share] = _Trial(peer, samples[SAMPLE_TASKS:], peers.clock.now + QUICK_S)
        self._shares.hold(share)
        self._poller.set_within(POLL_S)

    def _poll(self) -> None:
        now = self._peers.clock.now
        for share, trial in list(self._trials.items()):
            codes = list(trial.codes.values())
            successes = codes.count(StateCode.SUCCEEDED)
            if trial.failures >= SAMPLE_TASKS and successes >= PROOF:
                del self._trials[share]
                self._shares.set_aside(share.group)
                [host] = self._peers.host_names([self._peers.me])
                request = ExcludeNode(share.job, self._peers.me, host)
                self._peers.call(self._peers.home_of(share.job), request, lambda _: None)
            elif len(codes) - successes > SAMPLE_TASKS - PROOF or now > trial.deadline:
                self._close(share)
            else:
                self._ask(share.job, trial)
                self._poller.set_within(POLL_S)

    def _ask(self, job: int, trial: _Trial) -> None:
        for chunk in {
            task_range.chunk for task_range in trial.theirs if task_range not in trial.codes
        } - trial.asking:
            trial.asking.add(chunk)
            request, then = Get(keys.state(job, chunk)), partial(_on_state, trial, chunk)
            self._peers.call(self._peers.home_of(job, chunk), request, then)

    def _close(self, share: RunQueue) -> None:
        share.acquitted_by.append(self._trials.pop(share).peer)
        share.streak, share.mean_s = 0, None  # No backlog before the next result.
        self._shares.release(share.group)


def _on_state(trial: _Trial, chunk: int, stored: bytes | None) -> None:
    trial.asking.remove(chunk)
    if stored is not None:
        codes = msgpack.decode(stored, type=ChunkState).codes
        for task_range in trial.theirs:
            if task_range.chunk == chunk and codes[task_range.start] not in UNFINISHED:
                trial.codes[task_range] = codes[task_range.start]
