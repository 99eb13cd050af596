"""What a future raises when the fault is not its function's."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor

from matrix.model.errors import ClusterError, InputError
from matrix.model.outcome import Reason


class TaskError(Exception):
    """The task did not run to its own end: it timed out, crashed or could not be started."""

    def __init__(self, message: str, reason: Reason) -> None:
        super().__init__(message, reason)
        self.reason = reason

    def __str__(self) -> str:
        return str(self.args[0])


class DependencyError(Exception):
    """The task did not run, as one that it waited for failed. `__cause__` is that failure."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was raised in a worker. Its own is the original one."""

    @property
    def tb(self) -> str:
        """The text, by the name that the standard pool gives it."""
        return str(self)


class InitializerFailed(BrokenExecutor):
    """A worker raises it in place of making a call. It breaks the executor."""


def broken_pool(reason: str, cause: BaseException | None = None) -> BrokenExecutor:
    """What a broken executor raises: the standard pool's error, which scripts catch by name."""
    from concurrent.futures.process import BrokenProcessPool  # It imports multiprocessing.

    error = BrokenProcessPool(reason)
    error.__cause__ = cause
    return error


@contextlib.contextmanager
def as_standard_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ValueError(str(error)) from None
    except ClusterError as error:
        raise BrokenExecutor(str(error)) from None
