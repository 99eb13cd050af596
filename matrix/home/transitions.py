"""The rules by which the tasks of one chunk change state."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from matrix.model.records import (
    CANCELLED,
    NODE_LOST,
    PENDING,
    SKIPPED,
    SUCCEEDED,
    SUSPECT,
    TRUSTED,
    UNFINISHED,
    WAITING,
    Cancels,
    ChunkState,
    Lot,
    Mark,
)

_PENDING_RUN = re.compile(b"%c+" % PENDING)
_WAITING = re.compile(b"%c" % WAITING)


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


def enter(state: ChunkState, generation: int) -> None:
    """Begin a generation. The tasks that it is to run start out waiting."""
    if state.generation < 0:
        state.codes = _replaced(state.codes, PENDING, WAITING)
    state.generation = generation
    if generation > 0 and not state.is_lost:
        for offset, code in enumerate(state.codes):
            if code not in (SUCCEEDED, *UNFINISHED):
                state.codes[offset] = WAITING
                state.generations[offset] = generation


def waiting(state: ChunkState) -> list[int]:
    return [match.start() for match in _WAITING.finditer(state.codes)]


def cancel_waiting(state: ChunkState, chunk: int, cancels: Cancels) -> None:
    for offset in waiting(state) if cancels != Cancels() else ():
        generation = state.generations.get(offset, 0)
        if generation <= cancels.queued or cancels.stops(chunk, offset, generation):
            state.codes[offset] = CANCELLED


def skip_all(state: ChunkState) -> None:
    state.codes = _replaced(state.codes, WAITING, SKIPPED)


def free_all(state: ChunkState, chunk: int) -> list[Lot]:
    """Returns the tasks that now need a holder, as does `free`."""
    wanted = _replaced(_replaced(state.codes, PENDING, SUCCEEDED), WAITING, PENDING)
    state.codes = _replaced(state.codes, WAITING, PENDING)
    return list(_lots(state, chunk, wanted, TRUSTED))


def free(state: ChunkState, chunk: int, ready: Iterable[int], doomed: Iterable[int]) -> list[Lot]:
    wanted = bytearray([SUCCEEDED]) * len(state.codes)
    for offset in doomed:
        if state.codes[offset] == WAITING:
            state.codes[offset] = SKIPPED
    for offset in ready:
        if state.codes[offset] == WAITING:
            state.codes[offset] = wanted[offset] = PENDING
    return list(_lots(state, chunk, wanted, TRUSTED))


def _replaced(codes: bytearray, old: int, new: int) -> bytearray:
    return codes.replace(bytes([old]), bytes([new]))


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
            yield Lot(chunk, *run.span(), caution=caution, kind=state.kind)
            continue
        for shared, group in itertools.groupby(range(*run.span()), history):
            offsets = list(group)
            yield Lot(chunk, offsets[0], offsets[-1] + 1, *shared, state.kind)
