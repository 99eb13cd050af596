"""Connects whoever submits or retries a job to the running cluster, or to the queue."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from matrix.client import access
from matrix.client.query.allocations import read_policies
from matrix.client.session import Session
from matrix.client.submit.fit import Supply
from matrix.cluster.diagnosis import Stopped
from matrix.cluster.directory import Directory
from matrix.formats.lines import Say
from matrix.formats.wording import plural
from matrix.model.errors import ClusterError


@contextmanager
def submitting(directory: Directory, queue: bool, flag: str = "--queue") -> Iterator[Session]:
    """End the block with `mention_queued`, which has the policies ask for allocations."""
    if queue or directory.has_policy:
        with _queue_of(directory) as session:
            yield session
        return
    advice = f"Start one with `matrix up`, or add {flag} to leave the job for `matrix work`."
    with ExitStack() as opened:
        try:
            session = opened.enter_context(access.require(directory))
        except access.NoCluster:
            raise ClusterError(f"no cluster is up in {directory.path}. {advice}") from None
        yield session


def _queue_of(directory: Directory) -> AbstractContextManager[Session]:
    from matrix.client.startup import BRIEF

    return access.require(directory, BRIEF, queues=True)


def mention_temporary(session: Session, job: int, say: Say) -> None:
    """Nodes that another command has started end with that command's allocation."""
    pilots = [one.pilot for one in Supply(session).pilots]
    if pilots and all(pilot.is_temporary and pilot.allocation for pilot in pilots):
        say(
            f"job {job} runs on the nodes of a `matrix run` in {pilots[0].allocation}, which may "
            "end first. What is left then stays queued, until `matrix work` or `matrix up`."
        )


def mention_queued(session: Session, job: int, say: Say, *, quiet: bool) -> None:
    if not session.eligibility.is_queued:
        return
    try:
        _mention_queued(session, job, say, quiet=quiet)
    except Stopped:  # The last allocation has ended, and the job is stored all the same.
        with _queue_of(session.directory) as again:
            _mention_queued(again, job, say, quiet=quiet)


def _mention_queued(session: Session, job: int, say: Say, *, quiet: bool) -> None:
    found = []
    if session.directory.has_policy:
        from matrix.client.queue.agent import Agent

        Agent(session).settle()
        found = read_policies(session)
    for trouble in filter(None, (state.trouble(policy.name) for policy, state in found)):
        say(trouble)
    if quiet or (summary := session.poll_summary(job, -1)) is None or summary.is_finished:
        return
    jobs = [one for _, state in found for one in state.jobs]
    if pending := sum(one.is_pending for one in jobs):
        running = sum(one.is_running for one in jobs)
        say(f"job {job} is queued: {plural(pending, 'allocation')} pending, {running} running")
    elif not Supply(session).pilots:
        how = "`matrix alloc resume NAME`" if found else "`matrix work` or `matrix alloc add`"
        say(f"job {job} is queued, and waits for {how}")
