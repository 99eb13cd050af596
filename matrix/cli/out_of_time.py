"""Exit status 4: the allocation is ending, and tasks remain."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from matrix.client import access
from matrix.client.session import Session
from matrix.cluster.batch.detect import allocation_name
from matrix.model.errors import ClusterError, OutOfTime
from matrix.model.requests import GetStatus

WAY_ON = "Finished work is kept: `matrix run --resume` or `matrix up` continues the rest."
ENDING = f"the allocation is ending, and tasks remain.\n{WAY_ON}"


class _Terminated(BaseException):
    """Like KeyboardInterrupt it may land anywhere, and must pass every handler of errors."""


@contextmanager
def terminable() -> Iterator[None]:
    """In an allocation, SIGTERM announces its end, and must leave the job as it is."""

    def on_signal(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # srun and the batch script may both send it.
        raise _Terminated

    before = signal.getsignal(signal.SIGTERM)
    if allocation_name():
        signal.signal(signal.SIGTERM, on_signal)
    try:
        yield
    except _Terminated:
        raise OutOfTime(ENDING) from None
    finally:
        if signal.getsignal(signal.SIGTERM) is on_signal:
            signal.signal(signal.SIGTERM, before)


@contextmanager
def until_cut_off(session: Session) -> Iterator[None]:
    """Tells a cluster that was cut off from one that failed, or was stopped with `matrix down`."""
    try:
        yield
    except (OutOfTime, _Terminated):
        _stop_if_unused(session)
        raise
    except ClusterError as error:
        if session.epoch.was_cut_off():
            why = "the allocation is ending" if session.settings.allocation else "it got SIGTERM"
            raise OutOfTime(
                f"the cluster has stopped, as {why}, and tasks remain.\n{WAY_ON}"
            ) from error
        raise


def _stop_if_unused(session: Session) -> None:
    """A batch system kills what outlives the script, and may give tasks no time to save."""
    if session.settings.is_temporary:
        with suppress(ClusterError):
            statuses = session.ask_nodes(GetStatus()).values()
            jobs = {run.job for status in statuses for run in status.running}
            if jobs <= {session.owns}:
                session.epoch.mark_cut_off()
                access.stop(session.directory)
