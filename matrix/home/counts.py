"""Carries the counts of one partition's chunks to their jobs' homes, in batches."""

from collections.abc import Callable
from functools import partial

from matrix.model.records import ChunkCounts
from matrix.model.requests import PutCounts
from matrix.peers import Peers

PACE_S = 0.1


class CountSender:
    def __init__(self, peers: Peers, on_told: Callable[[int, ChunkCounts], None]) -> None:
        self._peers = peers
        self._on_told = on_told
        self._is_closed = False
        self._untold: dict[int, dict[int, ChunkCounts]] = {}
        """By job and chunk."""
        self._telling: set[int] = set()
        self._pacer = peers.clock.timer(self._send_all)

    def close(self) -> None:
        self._is_closed = True

    def tell(self, job: int, chunk_counts: ChunkCounts, *, is_paced: bool = False) -> None:
        """The tally must be of a committed state."""
        self._untold.setdefault(job, {})[chunk_counts.chunk] = chunk_counts
        if is_paced:
            # On a grid, so that all of this node's partitions share one batch.
            self._pacer.set_within(PACE_S - self._peers.clock.now % PACE_S + 1e-6)
        else:
            self._send(job)

    def _send_all(self) -> None:
        for job in list(self._untold):
            self._send(job)

    def _send(self, job: int) -> None:
        if job in self._untold and job not in self._telling:
            self._telling.add(job)
            request = PutCounts(job, list(self._untold.pop(job).values()))
            self._peers.call(self._peers.home_of(job), request, partial(self._on_answer, request))

    def _on_answer(self, request: PutCounts, _: None) -> None:
        if not self._is_closed:
            self._telling.remove(request.job)
            for chunk_counts in request.all_counts:
                self._on_told(request.job, chunk_counts)
            self._send(request.job)
