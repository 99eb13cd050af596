"""Changes the options of a job's tasks that have not started, and holds or releases them."""

from collections.abc import Iterable
from contextlib import suppress

from matrix.client.access import refuse_other_release
from matrix.client.query.reader import JobReader
from matrix.client.session import Deadline, Session
from matrix.client.submit.fit import Supply
from matrix.model.errors import ClusterError
from matrix.model.job import JobSpec, Limits
from matrix.model.launcher_messages import BACKLOG_S
from matrix.model.overrides import NO_LIMITS, Change
from matrix.model.requests import Override, PollOverrides


def override(session: Session, reader: JobReader, change: Change) -> None:
    """Returns when no task can start any more without the change."""
    refuse_other_release(session, "a job cannot be changed or held")
    if change.limits != NO_LIMITS:
        specs = map(reader.job.overrides.limits.applied_to, reader.specs())
        refuse_misfit(session, reader, specs, change.limits)
    home, deadline = session.home_of(reader.id), Deadline(session)
    session.call(home, Override(reader.id, change))
    while not session.call(home, PollOverrides(reader.id)):
        deadline.check()
    if change.is_held is not False and not session.settings.is_brief:
        session.pause(BACKLOG_S)  # Launchers start or return what they have already been given.


def refuse_misfit(
    session: Session, reader: JobReader, specs: Iterable[JobSpec], limits: Limits
) -> None:
    """Raises InputError if the new limits would leave a task with no node to run on."""
    supply = Supply(session, reader.job.eligibility | session.eligibility)
    with suppress(ClusterError):  # No node is here to judge by.
        for spec in specs:
            supply.refuse_misfit(limits.applied_to(spec))
