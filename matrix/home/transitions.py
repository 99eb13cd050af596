"""The rules by which the tasks of one chunk change state. Each changes a ChunkState in place.

    transition        from               to          when
    begin_generation  inert              WAITING     the job is committed, or the chunk appended
                      ended, no success  WAITING     it is retried
    make_ready        WAITING            PROCESSING  its parents have succeeded
                                                     or the attempt that it adopted has ended
    make_all_ready    WAITING            PROCESSING  the chunk has no parents, and --after is met
    admit_pipelined   WAITING            PROCESSING  the node that was granted it ahead has ended it
    skip              WAITING            SKIPPED     a parent has not succeeded
    skip_all          WAITING            SKIPPED     --after can no longer be met
    cancel_one        WAITING            CANCELLED   its future is cancelled
    cancel_waiting    WAITING            CANCELLED   a Release carries a cancel that covers it
    finish            PROCESSING         final       its holder sends the generation's first result
    recover           PROCESSING         PROCESSING  no node holds it in the new view
                      PROCESSING         NODE_LOST   it is a poison task, and its node was lost

A PROCESSING task has a holder, and a WAITING task has none unless it is pipelined. So `make_ready`,
`make_all_ready` and `recover` return the task ranges that the caller must grant to a node.
"""

import itertools
import re
from collections.abc import Callable, Container, Iterable, Iterator

from matrix.model.overrides import RetryScope
from matrix.model.records import Cancels, ChunkState, StartedOn, TaskRange
from matrix.model.states import UNFINISHED, Crashes, StateCode

_PROCESSING, _SUCCEEDED = StateCode.PROCESSING.value, StateCode.SUCCEEDED.value
"""Plain ints, which are quicker to look up."""
_PROCESSING_RUN = re.compile(b"%c+" % StateCode.PROCESSING)
_WAITING = re.compile(b"%c" % StateCode.WAITING)


def finish(state: ChunkState, offset: int, generation: int, code: int, attempts: int) -> bool:
    """Keep the first final result of a task's current generation. Returns whether this was it."""
    codes = state.codes
    if offset >= len(codes) or codes[offset] != _PROCESSING:
        return False
    if generation != state.generations.get(offset, 0):
        return False
    codes[offset] = code
    if state.started_on or state.poison:
        state.started_on.pop(offset, None)
        state.poison.discard(offset)
    if code != _SUCCEEDED and attempts:
        state.attempts[offset] = attempts
    elif state.attempts:
        state.attempts.pop(offset, None)
    return True


def begin_generation(state: ChunkState, chunk: int, generation: int, scope: RetryScope) -> None:
    """The tasks that the generation is to run start out waiting."""
    if state.is_inert:
        state.codes = _replaced(state.codes, StateCode.PROCESSING, StateCode.WAITING)
    state.generation = generation
    for offset, code in enumerate(state.codes) if generation > 0 and not state.is_lost else ():
        is_unsuccessful = code not in (StateCode.SUCCEEDED, *UNFINISHED)
        if is_unsuccessful and scope.includes(chunk, offset) and offset not in state.outdated:
            state.codes[offset] = StateCode.WAITING
            state.generations[offset] = generation
            if code != StateCode.SKIPPED and state.spec_id_at(offset) in scope.spec_ids:
                state.spec_ids = state.spec_ids or [state.spec_id] * len(state.codes)
                state.spec_ids[offset] = scope.spec_ids[state.spec_ids[offset]]


def waiting(state: ChunkState) -> list[int]:
    return [match.start() for match in _WAITING.finditer(state.codes)]


def cancel_one(state: ChunkState, offset: int) -> bool:
    """Returns whether the task was waiting, and so has been cancelled."""
    is_waiting = state.codes[offset] == StateCode.WAITING
    if is_waiting:
        state.codes[offset] = StateCode.CANCELLED
    return is_waiting


def cancel_waiting(state: ChunkState, chunk: int, cancels: Cancels, held: Container[int]) -> None:
    """Tasks that may be `held` are left to their holders."""
    for offset in waiting(state) if cancels != Cancels() else ():
        generation = state.generations.get(offset, 0)
        is_covered = cancels.stops_unstarted(chunk, offset, generation)
        if is_covered and offset not in held:
            state.codes[offset] = StateCode.CANCELLED


def admit_pipelined(state: ChunkState, offset: int, parents: Iterable[int]) -> None:
    """Let `finish` take a pipelined call's result, if it rests on these parents' recorded values.

    It does not if a parent's value could not be persisted. The call is then skipped as usual.
    """
    is_met = all(state.codes[parent] == StateCode.SUCCEEDED for parent in parents)
    if is_met and state.codes[offset] == StateCode.WAITING:
        state.codes[offset] = StateCode.PROCESSING


def skip(state: ChunkState, offsets: Iterable[int]) -> None:
    for offset in offsets:
        if state.codes[offset] == StateCode.WAITING:
            state.codes[offset] = StateCode.SKIPPED


def skip_all(state: ChunkState) -> None:
    state.codes = _replaced(state.codes, StateCode.WAITING, StateCode.SKIPPED)


def make_all_ready(state: ChunkState, chunk: int) -> list[TaskRange]:
    # A scratch copy of the codes, in which SUCCEEDED only means "do not grant".
    to_grant = _replaced(
        _replaced(state.codes, StateCode.PROCESSING, StateCode.SUCCEEDED),
        StateCode.WAITING,
        StateCode.PROCESSING,
    )
    state.codes = _replaced(state.codes, StateCode.WAITING, StateCode.PROCESSING)
    return list(_ranges(state, chunk, to_grant, Crashes.NONE))


def make_ready(state: ChunkState, chunk: int, offsets: Iterable[int]) -> list[TaskRange]:
    to_grant = bytearray([StateCode.SUCCEEDED]) * len(state.codes)
    for offset in offsets:
        if state.codes[offset] == StateCode.WAITING:
            state.codes[offset] = to_grant[offset] = StateCode.PROCESSING
    return list(_ranges(state, chunk, to_grant, Crashes.NONE))


def _replaced(codes: bytearray, old: int, new: int) -> bytearray:
    return codes.replace(bytes([old]), bytes([new]))


def recover(
    state: ChunkState,
    chunk: int,
    held: Iterable[TaskRange],
    was_lost: Callable[[StartedOn], bool],
    crashes: Crashes,
) -> list[TaskRange]:
    """Returns the PROCESSING tasks that no node holds.

    A task whose start was recorded on a node that was then lost becomes a poison task. A node runs
    one poison task at a time, so if that node is lost too, the task is to blame and fails.
    """
    to_grant = bytearray(state.codes)
    for tasks in held:
        for offset in range(tasks.start, min(tasks.stop, len(to_grant))):
            if tasks.generation == state.generations.get(offset, 0):
                to_grant[offset] = StateCode.SUCCEEDED
    for offset in [at for at, node in state.started_on.items() if was_lost(node)]:
        del state.started_on[offset]
        if to_grant[offset] != StateCode.PROCESSING:
            continue
        attempts = state.attempts[offset] = state.attempts.get(offset, 1) + 1
        if offset in state.poison:
            finish(state, offset, state.generations.get(offset, 0), StateCode.NODE_LOST, attempts)
            to_grant[offset] = StateCode.NODE_LOST
        else:
            state.poison.add(offset)
    return list(_ranges(state, chunk, to_grant, crashes))


def _ranges(
    state: ChunkState, chunk: int, to_grant: bytearray, crashes: Crashes
) -> Iterator[TaskRange]:
    """The tasks that are PROCESSING in `to_grant`, as ranges of tasks with one history and spec."""

    def history(offset: int) -> tuple[int, int, int, Crashes, int]:
        level = Crashes.POISON if offset in state.poison else crashes
        generation, attempts = state.generations.get(offset, 0), state.attempts.get(offset, 0)
        return generation, attempts, 0, level, state.spec_id_at(offset)

    for run in _PROCESSING_RUN.finditer(to_grant):
        if not (state.generations or state.attempts or state.spec_ids):
            yield TaskRange(chunk, *run.span(), crashes=crashes, spec_id=state.spec_id)
            continue
        for shared, group in itertools.groupby(range(*run.span()), history):
            offsets = list(group)
            yield TaskRange(chunk, offsets[0], offsets[-1] + 1, *shared)
