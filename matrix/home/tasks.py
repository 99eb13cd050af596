"""The rules by which the tasks of one chunk change state."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from matrix.model.records import (
    NODE_LOST,
    PENDING,
    SUCCEEDED,
    SUSPECT,
    ChunkState,
    Lot,
    Mark,
)

_PENDING_RUN = re.compile(b"%c+" % PENDING)


def finish(state: ChunkState, offset: int, generation: int, code: int, attempts: int) -> bool:
    """Keep the first final result of a task's current generation, and say if this is it."""
    if offset >= len(state.codes) or state.codes[offset] != PENDING:
        return False
    if generation != state.generations.get(offset, 0):
        return False
    state.codes[offset] = code
    state.marks.pop(offset, None)
    state.suspects.discard(offset)
    if code == SUCCEEDED or not attempts:
        state.attempts.pop(offset, None)
    else:
        state.attempts[offset] = attempts
    return True


def release(state: ChunkState, chunk: int, generation: int) -> list[Lot]:
    """Enter a generation, and return the tasks that now need a holder."""
    was_inert = state.generation < 0
    state.generation = generation
    wanted = bytearray(state.codes) if was_inert else bytearray([SUCCEEDED]) * len(state.codes)
    if generation > 0 and not state.is_lost:
        for offset, code in enumerate(state.codes):
            if code > SUCCEEDED:
                state.codes[offset] = wanted[offset] = PENDING
                state.generations[offset] = generation
    return list(_lots(state, chunk, wanted, caution=0))


def recover(
    state: ChunkState,
    chunk: int,
    held: Iterable[Lot],
    was_lost: Callable[[Mark], bool],
    caution: int,
) -> list[Lot]:
    """Return the pending tasks that nobody holds.

    One that was started on a node which was then lost becomes a suspect. Suspects run one to a
    node, so if that node is lost too, the task is to blame and fails.
    """
    wanted = bytearray(state.codes)
    for lot in held:
        for offset in range(lot.start, min(lot.stop, len(wanted))):
            if lot.generation == state.generations.get(offset, 0):
                wanted[offset] = SUCCEEDED
    for offset in [offset for offset, mark in state.marks.items() if was_lost(mark)]:
        del state.marks[offset]
        if wanted[offset] != PENDING:
            continue
        attempts = state.attempts[offset] = state.attempts.get(offset, 1) + 1
        if offset in state.suspects:
            finish(state, offset, state.generations.get(offset, 0), NODE_LOST, attempts)
            wanted[offset] = NODE_LOST
        else:
            state.suspects.add(offset)
    return list(_lots(state, chunk, wanted, caution))


def _lots(state: ChunkState, chunk: int, wanted: bytearray, caution: int) -> Iterator[Lot]:
    def history(offset: int) -> tuple[int, int, int, int]:
        level = SUSPECT if offset in state.suspects else caution
        return state.generations.get(offset, 0), state.attempts.get(offset, 0), 0, level

    for run in _PENDING_RUN.finditer(wanted):
        if not (state.generations or state.attempts):
            yield Lot(chunk, *run.span(), caution=caution)
            continue
        for shared, group in itertools.groupby(range(*run.span()), history):
            offsets = list(group)
            yield Lot(chunk, offsets[0], offsets[-1] + 1, *shared)
