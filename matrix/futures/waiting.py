"""A task that waits for other tasks lends its cores to its node meanwhile."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from matrix.launcher.workers import loan

_NOTHING = nullcontext()


def waiting(timeout_s: float | None = None) -> AbstractContextManager[None]:
    """Around a wait for futures. Outside a worker it does nothing, nor with a timeout of 0.

    It ends when the task has its cores again, or when the timeout is over.
    """
    if loan.current is None or (timeout_s is not None and timeout_s <= 0):
        return _NOTHING
    from matrix.futures.lender import lender_of

    return lender_of(loan.current).waiting(timeout_s)


def watch(has_unfinished: Callable[[], object]) -> Callable[[], None]:
    """For each executor: notices the waits that `waiting` does not. Returns what ends the watch."""
    if loan.current is None:
        return lambda: None
    from matrix.futures.lender import lender_of

    return lender_of(loan.current).watch(has_unfinished)
