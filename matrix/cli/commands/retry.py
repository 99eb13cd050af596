"""`matrix retry`."""

import click

from matrix.cli.options import common as o
from matrix.cli.options.limits import limit_options
from matrix.cli.render.pending_reasons import PendingReasons
from matrix.cli.render.summary import mention_held
from matrix.cli.render.terminal import say, show
from matrix.client.query.follow import refuse_paused
from matrix.client.query.jobs import find_job
from matrix.client.query.reader import JobReader
from matrix.client.query.rows import job_rows
from matrix.client.query.selection import select_in
from matrix.client.queue.submitting import mention_queued, submitting
from matrix.client.retry import RetryPlan, plan_retry, retry, retry_skipped
from matrix.client.tables import open_table
from matrix.cluster.directory import Directory
from matrix.formats.wording import plural
from matrix.model.job import Limits
from matrix.model.overrides import NO_LIMITS
from matrix.model.states import StateCode

MAX_RETRIED = 100_000


@click.command("retry")
@o.job_argument()
@o.tasks_argument()
@limit_options
@o.queue_option
@o.common
def retry_command(
    directory: Directory,
    as_json: bool,
    queue: bool,
    job: str,
    tasks: str | None,
    mem: int | None,
    timeout: float | None,
) -> None:
    """Run again what did not succeed. Tasks keep their indexes, and what was skipped follows.

    TASKS is an index, ranges such as 1,5-9, a workflow task's name, or a glob of names.

    \b
      matrix retry last
      matrix retry sweep 17,40-45 --mem 8G
    """
    if queue:  # Otherwise a misspelt --dir would be made.
        with open_table(directory) as table:
            find_job(table, job)
    with submitting(directory, queue) as session:
        reader = find_job(session, job)
        if not session.eligibility.is_queued:
            refuse_paused(session, reader)
        selection = None if tasks is None else select_in(reader, tasks, MAX_RETRIED)
        plan = plan_retry(session, reader, selection, Limits(mem, timeout))
        is_whole = selection is None
        changes_nothing = reader.summary().has_succeeded or not (is_whole or plan.tasks)
        retry(session, reader, plan.request)
        also = f", and {plan.descendants:,} skipped for them" if plan.descendants else ""
        _say_retried(reader, plan.tasks, also)
        _say_left_alone(reader, plan, is_selected=not is_whole)
        if not changes_nothing:
            for later, count in retry_skipped(session, reader.id, whole=is_whole):
                _say_retried(later, count, f", as it had tasks skipped for job {reader.id}")
        if as_json:
            show(job_rows(session, [reader]), (), as_json=True)
        mention_held(reader.job)
        mention_queued(session, reader.id, say, quiet=False)


def _say_retried(reader: JobReader, tasks: int, why: str) -> None:
    say(f"job {reader.id}: retrying {plural(tasks, 'task')}{why}")
    if reason := PendingReasons(reader).of_every_task(StateCode.SKIPPED):
        say(f"job {reader.id} is skipped again, because {reason}. Retry that job instead.")


def _say_left_alone(reader: JobReader, plan: RetryPlan, *, is_selected: bool) -> None:
    job, chosen = plan.request.job, plan.chosen
    if is_selected and chosen["succeeded"]:
        how = "change its call in the script" if reader.job.run else "use --resume --redo"
        say(
            f"left alone: {plural(chosen['succeeded'], 'task')} that succeeded. "
            f"To run such a task again, {how}."
        )
    if is_selected and (unfinished := chosen["ready"] + chosen["waiting"]):
        say(f"left alone: {plural(unfinished, 'task')} that had not ended")
    if is_selected and chosen["skipped"] == plan.tasks > 0:
        say("a skipped task runs only once what it waits for has succeeded")
    if plan.request.limits != NO_LIMITS and (chosen["skipped"] or plan.descendants):
        say(f"the skipped tasks keep their own limits. `matrix update {job}` changes all tasks'.")
