"""Exit status 4: the allocation is ending, and tasks remain."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from matrix.client.query.walltime import ALLOCATION_ENDING, HOW_TO_CONTINUE, advised
from matrix.client.session import Session
from matrix.cluster.batch.detect import allocation_name
from matrix.model.errors import ClusterError, OutOfTime
from matrix.model.node_requests import GetStatus


class _Terminated(BaseException):
    """Raised on SIGTERM. Like KeyboardInterrupt it can land anywhere, so it is no Exception."""


@contextmanager
def out_of_time_on_sigterm(advice: str = HOW_TO_CONTINUE) -> Iterator[None]:
    """In an allocation, turns SIGTERM into OutOfTime, which leaves the job uncancelled.

    SIGTERM is how a batch system announces that the allocation is ending.
    """

    def on_signal(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # srun and the batch script may both send it.
        raise _Terminated

    before = signal.getsignal(signal.SIGTERM)
    if allocation_name():
        signal.signal(signal.SIGTERM, on_signal)
    try:
        yield
    except _Terminated:
        raise OutOfTime(advised(ALLOCATION_ENDING, advice)) from None
    finally:
        if signal.getsignal(signal.SIGTERM) is on_signal:
            signal.signal(signal.SIGTERM, before)


@contextmanager
def out_of_time_on_stop(session: Session, advice: str = HOW_TO_CONTINUE) -> Iterator[None]:
    """Raises OutOfTime in place of ClusterError if a signal or the walltime stopped the cluster.

    A cluster that failed, or was stopped with `matrix down`, still gives ClusterError.
    """
    try:
        yield
    except (OutOfTime, _Terminated):
        _stop_if_unused(session)
        raise
    except ClusterError as error:
        if session.epoch.was_cut_off():
            is_batch = any(one.pilot.allocation for one in session.pilots.values())
            why = "the allocation is ending" if is_batch else "it got SIGTERM"
            raise OutOfTime(
                advised(f"the cluster has stopped, as {why}, and tasks remain.", advice)
            ) from error
        raise


def _stop_if_unused(session: Session) -> None:
    """Ends our temporary pilot if it runs no job but ours.

    A batch system kills whatever outlives the script, and may give tasks no time to save.
    """
    if (pilot := session.pilot) is None or not pilot.is_temporary:
        return
    from matrix.client import shutdown, stopping

    with suppress(ClusterError):
        nodes = session.nodes_of(pilot) & session.view.by_name.keys()
        statuses = session.ask_nodes(GetStatus(), nodes=nodes).values()
        if {run.job for status in statuses for run in status.running} <= {session.owns}:
            if session.has_our_format:
                stopping.retire(session, pilot)
            else:
                session.epoch.mark_cut_off()
                shutdown.stop(session.directory)
