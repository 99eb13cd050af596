"""Brings an adopted task the result of the attempt that a superseded job was left to finish.

The task waits for that one as for a parent. Nothing else is stored, so a new home starts again.
"""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from matrix.model.job import CHUNK_TASKS, Adopted
from matrix.model.records import Result
from matrix.model.requests import RESULTS_PER_REQUEST, GetResults, Release
from matrix.model.states import StateCode
from matrix.peers import Peers

Successes = dict[int, Result | None]
"""By the offset of the adopting task. None: the attempt did not succeed, so the task is to run."""


def adopted_in(release: Release, chunk: int) -> dict[int, Adopted]:
    """By offset."""
    return {
        at % CHUNK_TASKS: one for at, one in release.adopted.items() if at // CHUNK_TASKS == chunk
    }


def fetch_successes(
    peers: Peers, ended: Mapping[int, Adopted], then: Callable[[Successes], None]
) -> None:
    """Calls `then` once for each request that it takes."""

    def on_results(offsets: list[int], results: list[Result | None]) -> None:
        then({at: _success(ended[at], one) for at, one in zip(offsets, results, strict=True)})

    by_chunk: dict[tuple[int, int], list[int]] = {}
    for offset, task in ended.items():
        by_chunk.setdefault((task.job, task.chunk), []).append(offset)
    for chunk, offsets in by_chunk.items():
        for start in range(0, len(offsets), RESULTS_PER_REQUEST):
            some = offsets[start : start + RESULTS_PER_REQUEST]
            request = GetResults(*chunk, [ended[at].offset for at in some])
            peers.call(peers.home_of(*chunk), request, partial(on_results, some))


def _success(task: Adopted, result: Result | None) -> Result | None:
    if result is None or result.code != StateCode.SUCCEEDED:
        return None
    return replace(result, origin=(task.job, task.index))
