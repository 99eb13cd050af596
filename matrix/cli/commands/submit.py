"""`matrix submit`."""

from typing import Any

import click

from matrix.cli.options import common as o
from matrix.cli.options.fill import JobCommand
from matrix.cli.options.job_flags import job_options
from matrix.cli.options.job_spec import JobOptions
from matrix.cli.render.terminal import line, say, show
from matrix.client.queue.submitting import mention_queued, mention_temporary, submitting
from matrix.client.resume.result import say_resumed
from matrix.client.submit.description import submit_described
from matrix.cluster.directory import Directory


@click.command("submit", cls=JobCommand)
@job_options
@o.queue_option
@o.quiet_option
@o.common
def submit_command(
    directory: Directory, as_json: bool, queue: bool, quiet: bool, **given: Any
) -> int:
    """Submit tasks to the cluster that is up, or to the queue, and print the job's id.

    \b
      matrix submit --name sweep --array 1-1000000 ./sim {}
      matrix submit --after sweep ./collect
      matrix submit --queue --file commands.txt; sbatch --array 1-20 --wrap 'matrix work'
      matrix wait last
    """
    options = JobOptions.of(given)
    description = options.describe()
    if options.dry_run:
        from matrix.cli.render.dry_run import dry_run

        dry_run(directory, options, description, as_json=as_json)
        return 0
    with submitting(directory, queue) as session:
        reader, resumed = submit_described(
            session, description, options.earlier_work, say, owns=False
        )
        if options.resume:
            say_resumed(reader, resumed, say, quiet=quiet)
        if as_json:
            from matrix.client.query.rows import job_rows

            show(job_rows(session, [reader]), (), as_json=True)
        else:
            line(str(reader.id))
        mention_temporary(session, reader.id, say)
        mention_queued(session, reader.id, say, quiet=quiet)
    return 0
