"""How a durable job's record changes when its script runs again."""

from msgspec.structs import replace

from matrix.model.overrides import Change, RetryScope
from matrix.model.records import Eligibility, Job

_NO_LIMIT = (1 << 31) - 1


def reopened(job: Job, wanted: Job) -> Job:
    """`wanted` is the record that the script would have committed."""
    assert job.run is not None
    assert wanted.run is not None
    owner = wanted.eligibility.owner
    eligibility = wanted.eligibility | Eligibility(helpers=(owner,) if owner else ())
    again = replace(
        job,
        run=wanted.run,
        open_in_epoch=wanted.open_in_epoch,
        eligibility=job.eligibility | eligibility,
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
