"""The end of a `--fill` window: running tasks are cut off, and the job is held."""

import math

from matrix.model.requests import CloseWindow
from matrix.node.attempts.attempts import Attempts
from matrix.node.queues.run_queues import RunQueues
from matrix.peers import Peers


class Windows:
    def __init__(self, peers: Peers, queues: RunQueues, attempts: Attempts) -> None:
        self._peers = peers
        self._queues = queues
        self._attempts = attempts
        self._open: set[int] = set()
        self._reported: set[int] = set()
        self._wake = peers.clock.timer(lambda: None)

    def act(self) -> None:
        peers, filled = self._peers, self._queues.filled
        were_open, self._open = self._open, set()
        for job, fill in filled.items():
            if (left_s := fill.until - peers.unix_time) == math.inf:
                continue
            if left_s > 0:
                self._open.add(job)
                self._wake.set_within(left_s + 1e-3)
            elif job not in self._reported and any(one.tasks for one in self._queues.of_job(job)):
                self._reported.add(job)
                peers.call(peers.home_of(job), CloseWindow(job), lambda _: None)
        self._reported &= filled.keys()
        # A node whose clock is ahead of ours may have had the window closed.
        if closed := were_open - self._open:
            for attempt in list(self._attempts):
                if attempt.queue.job in closed:
                    attempt.kill("window")
