"""A task that waits for other tasks lends its cores to its node meanwhile."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Around a wait for futures. Outside a worker it does nothing."""
    yield


def watch(has_unfinished: Callable[[], object]) -> Callable[[], None]:
    """For each executor: notices the waits that `waiting` does not. Returns what ends the watch."""
    return lambda: None
