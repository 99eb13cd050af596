"""Carries the counts of one partition's chunks to their jobs' homes, in batches."""

from collections.abc import Callable
from functools import partial

from matrix.model.records import ChunkCounts
from matrix.model.requests import PutCounts
from matrix.peers import Peers

PACE_S = 0.1
MAX_RATE = 400
"""A job's home hears from so many nodes a second. Beyond 40 primaries, that sets the pace."""


class CountSender:
    def __init__(self, peers: Peers, on_delivered: Callable[[int, ChunkCounts], None]) -> None:
        self._peers = peers
        self._on_delivered = on_delivered
        self._is_closed = False
        self._unsent: dict[int, dict[int, ChunkCounts]] = {}
        """By job and chunk."""
        self._in_flight: set[int] = set()
        """Jobs with an unanswered PutCounts. Each has at most one."""
        self._timer = peers.clock.timer(self._flush_all)

    def close(self) -> None:
        self._is_closed = True

    def send(self, job: int, counts: ChunkCounts, *, is_paced: bool = False) -> None:
        """`counts` must be of a committed state. Paced counts wait for others."""
        self._unsent.setdefault(job, {})[counts.chunk] = counts
        if is_paced:
            pace_s = max(PACE_S, len(self._peers.view.primaries) / MAX_RATE)
            # At a multiple of the pace, so that all of this node's partitions share one batch.
            self._timer.set_within(pace_s - self._peers.clock.now % pace_s + 1e-6)
        else:
            self._flush(job)

    def _flush_all(self) -> None:
        for job in list(self._unsent):
            self._flush(job)

    def _flush(self, job: int) -> None:
        if job in self._unsent and job not in self._in_flight:
            self._in_flight.add(job)
            request = PutCounts(job, list(self._unsent.pop(job).values()))
            self._peers.call(self._peers.home_of(job), request, partial(self._on_answer, request))

    def _on_answer(self, request: PutCounts, _: None) -> None:
        if not self._is_closed:
            self._in_flight.remove(request.job)
            for counts in request.counts:
                self._on_delivered(request.job, counts)
            self._flush(request.job)
