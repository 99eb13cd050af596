"""Cancels a command's own job when the command cannot go on."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from matrix.cli.render.summary import can_resume
from matrix.cli.render.terminal import OutputFailed, say
from matrix.client.query.follow import await_end
from matrix.client.query.reader import JobReader
from matrix.client.session import Session
from matrix.model.errors import ClusterError
from matrix.model.requests import Cancel, PollSummary

FULL_DISK_S = 5.0
"""How long a `run` that cannot write its output waits for each answer of the cluster."""


@contextmanager
def cancel_on_interrupt(
    connection: Session | Callable[[], AbstractContextManager[Session]], reader: JobReader
) -> Iterator[None]:
    """Cancels the job on Ctrl-C, and when its output can no longer be written."""

    def connect() -> AbstractContextManager[Session]:
        return nullcontext(connection) if isinstance(connection, Session) else connection()

    try:
        yield
    except OutputFailed as failure:
        from matrix.client import control

        with connect() as session:
            if failure.exit_code == 128 + signal.SIGPIPE:
                control.cancel(session, reader)
            else:
                _give_up(session, reader)
        raise
    except KeyboardInterrupt:
        from matrix.client import control

        with connect() as session:
            control.order_cancel(session, reader)
            say(f"cancelling job {reader.id}; Ctrl-C again leaves its tasks to stop by themselves")
            summary = await_end(session, reader)
        advice = "; --resume runs the rest" if can_resume() else ""
        say(f"{summary.succeeded:,} of {summary.total:,} succeeded{advice}")
        raise


def _give_up(session: Session, reader: JobReader) -> None:
    """Cancel a job whose output cannot be written. The same full disk may pause the cluster."""
    job, home = reader.id, session.home_of(reader.id)
    advice = "; --resume runs the others, and prints only theirs" if can_resume() else ""
    say(
        f"what was printed is incomplete, so job {job} is being cancelled.\n"
        f"`matrix logs {job}` prints the whole output of the tasks that have ended{advice}."
    )
    deadline = time.monotonic() + reader.job.spec.grace_s + FULL_DISK_S
    with suppress(ClusterError):
        session.send(home, Cancel(job), FULL_DISK_S).result()
        version = -1
        while time.monotonic() < deadline:
            summary = session.send(home, PollSummary(job, version), FULL_DISK_S).result()
            if summary is None or summary.is_finished:
                return
            version = summary.version
    say(
        f"the cluster has not confirmed that job {job} has ended: its disk may be full too.\n"
        f"When there is space, `matrix cancel {job}` makes sure of it."
    )
