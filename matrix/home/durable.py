"""How a durable job's record changes when its script runs again."""

from collections.abc import Mapping

from msgspec.structs import replace

from matrix.model.overrides import Change, RetryScope
from matrix.model.records import Eligibility, Job
from matrix.model.settings import NO_EARLIER_JOB
from matrix.peers import PilotNodes

_NO_LIMIT = (1 << 31) - 1


def reopened(job: Job, wanted: Job, pilots: Mapping[str, PilotNodes]) -> Job:
    """`wanted` is the record that the script would have committed."""
    assert job.run is not None
    assert wanted.run is not None
    eligibility = job.eligibility | wanted.eligibility
    again = replace(
        job,
        run=wanted.run,
        open_in_epoch=wanted.open_in_epoch,
        eligibility=eligibility | _helpers(eligibility, wanted, pilots),
        is_widened=True,
    )
    if max(job.cancels.job, job.cancels.queued) >= job.generation:
        # That cancel must not cover the calls to come. This generation revives nothing.
        scope = RetryScope(only={})
        again = replace(
            again, generation=job.generation + 1, retry_scope=scope, has_every_attempt=False
        )
    if wanted.run.max_running != job.run.max_running:
        change = Change(max_running=wanted.run.max_running or _NO_LIMIT)
        again = replace(again, overrides=job.overrides.changed(change))
    return again


def _helpers(known: Eligibility, wanted: Job, pilots: Mapping[str, PilotNodes]) -> Eligibility:
    """The pilots that would take the job if it were new. A temporary one pauses earlier jobs."""
    names = (
        name
        for name, (pilot, _) in pilots.items()
        if wanted.eligibility.admits(pilot, NO_EARLIER_JOB - 1, pilots)
        and not known.admits(pilot, wanted.id, pilots)
    )
    return Eligibility(helpers=(*names, *filter(None, [wanted.eligibility.owner])))
