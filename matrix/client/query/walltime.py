"""What the end of an allocation means for a job."""

from matrix.client.session import Session
from matrix.model.errors import InputError
from matrix.model.job import JobSpec
from matrix.model.records import Job
from matrix.model.requests import GetStatus
from matrix.model.settings import ClusterSettings


def refuse_overlong(spec: JobSpec, settings: ClusterSettings) -> None:
    """Refuse a timeout beyond the allocation, or the script would resubmit itself for ever."""
    if (walltime := settings.walltime) is None or spec.restartable:
        return
    if (spec.timeout_s or 0) >= walltime.usable_s:
        raise InputError(
            f"a task with a timeout of {spec.timeout_s:.0f}s could never start: the whole "
            f"allocation gives {walltime.usable_s:.0f}s.\nAsk for more time, or shorten --timeout. "
            "If the task continues from its own checkpoints, add --restartable."
        )


def is_out_of_time(session: Session, job: Job) -> bool:
    """Whether the job and those it waits for run nothing, and have no time to start anything."""
    spec, queued = job.spec, []
    for each in {job.id, *spec.after, *spec.after_any, *spec.after_each}:
        statuses = session.ask_nodes(GetStatus(each))
        is_running = any(run.job == each for one in statuses.values() for run in one.running)
        if is_running or statuses.keys() != session.view.by_name.keys():
            return False
        queued += [queue for status in statuses.values() for queue in status.queued]
    return bool(queued) and all(queue.is_out_of_time for queue in queued)
