"""The rules by which the tasks of one chunk change state."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from matrix.model.records import Cancels, ChunkState, StartedOn, TaskRange
from matrix.model.states import UNFINISHED, Crashes, StateCode

_PENDING_RUN = re.compile(b"%c+" % StateCode.PENDING)
_WAITING = re.compile(b"%c" % StateCode.WAITING)


def finish(state: ChunkState, offset: int, generation: int, code: int, attempts: int) -> bool:
    """Keep the first final result of a task's current generation, and say if this is it."""
    if offset >= len(state.codes) or state.codes[offset] != StateCode.PENDING:
        return False
    if generation != state.generations.get(offset, 0):
        return False
    state.codes[offset] = code
    state.started_on.pop(offset, None)
    state.poison.discard(offset)
    if code == StateCode.SUCCEEDED or not attempts:
        state.attempts.pop(offset, None)
    else:
        state.attempts[offset] = attempts
    return True


def enter(state: ChunkState, generation: int) -> None:
    """Begin a generation. The tasks that it is to run start out waiting."""
    if state.generation < 0:
        state.codes = _replaced(state.codes, StateCode.PENDING, StateCode.WAITING)
    state.generation = generation
    if generation > 0 and not state.is_lost:
        for offset, code in enumerate(state.codes):
            if code not in (StateCode.SUCCEEDED, *UNFINISHED):
                state.codes[offset] = StateCode.WAITING
                state.generations[offset] = generation


def waiting(state: ChunkState) -> list[int]:
    return [match.start() for match in _WAITING.finditer(state.codes)]


def cancel_waiting(state: ChunkState, chunk: int, cancels: Cancels) -> None:
    for offset in waiting(state) if cancels != Cancels() else ():
        generation = state.generations.get(offset, 0)
        if generation <= cancels.queued or cancels.stops(chunk, offset, generation):
            state.codes[offset] = StateCode.CANCELLED


def skip_all(state: ChunkState) -> None:
    state.codes = _replaced(state.codes, StateCode.WAITING, StateCode.SKIPPED)


def free_all(state: ChunkState, chunk: int) -> list[TaskRange]:
    """Returns the tasks that now need a holder, as does `free`."""
    wanted = _replaced(
        _replaced(state.codes, StateCode.PENDING, StateCode.SUCCEEDED),
        StateCode.WAITING,
        StateCode.PENDING,
    )
    state.codes = _replaced(state.codes, StateCode.WAITING, StateCode.PENDING)
    return list(_ranges(state, chunk, wanted, Crashes.NONE))


def free(
    state: ChunkState, chunk: int, ready: Iterable[int], doomed: Iterable[int]
) -> list[TaskRange]:
    wanted = bytearray([StateCode.SUCCEEDED]) * len(state.codes)
    for offset in doomed:
        if state.codes[offset] == StateCode.WAITING:
            state.codes[offset] = StateCode.SKIPPED
    for offset in ready:
        if state.codes[offset] == StateCode.WAITING:
            state.codes[offset] = wanted[offset] = StateCode.PENDING
    return list(_ranges(state, chunk, wanted, Crashes.NONE))


def _replaced(codes: bytearray, old: int, new: int) -> bytearray:
    return codes.replace(bytes([old]), bytes([new]))


def recover(
    state: ChunkState,
    chunk: int,
    held: Iterable[TaskRange],
    was_lost: Callable[[StartedOn], bool],
    crashes: Crashes,
) -> list[TaskRange]:
    """Return the pending tasks that nobody holds.

    One that was started on a node which was then lost becomes a suspect. Suspects run one to a
    node, so if that node is lost too, the task is to blame and fails.
    """
    wanted = bytearray(state.codes)
    for task_range in held:
        for offset in range(task_range.start, min(task_range.stop, len(wanted))):
            if task_range.generation == state.generations.get(offset, 0):
                wanted[offset] = StateCode.SUCCEEDED
    for offset in [
        offset for offset, started_on in state.started_on.items() if was_lost(started_on)
    ]:
        del state.started_on[offset]
        if wanted[offset] != StateCode.PENDING:
            continue
        attempts = state.attempts[offset] = state.attempts.get(offset, 1) + 1
        if offset in state.poison:
            finish(state, offset, state.generations.get(offset, 0), StateCode.NODE_LOST, attempts)
            wanted[offset] = StateCode.NODE_LOST
        else:
            state.poison.add(offset)
    return list(_ranges(state, chunk, wanted, crashes))


def _ranges(
    state: ChunkState, chunk: int, wanted: bytearray, crashes: Crashes
) -> Iterator[TaskRange]:
    def history(offset: int) -> tuple[int, int, int, Crashes]:
        level = Crashes.POISON if offset in state.poison else crashes
        return state.generations.get(offset, 0), state.attempts.get(offset, 0), 0, level

    for run in _PENDING_RUN.finditer(wanted):
        if not (state.generations or state.attempts):
            yield TaskRange(chunk, *run.span(), crashes=crashes, spec_id=state.spec_id)
            continue
        for shared, group in itertools.groupby(range(*run.span()), history):
            offsets = list(group)
            yield TaskRange(chunk, offsets[0], offsets[-1] + 1, *shared, state.spec_id)
