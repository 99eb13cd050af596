"""`matrix run`."""

from typing import Any

import click

from matrix.cli import own_job
from matrix.cli.options import common as o
from matrix.cli.options.fill import JobCommand
from matrix.cli.options.job_flags import job_options
from matrix.cli.options.job_spec import JobOptions
from matrix.cli.options.shape import shape_options
from matrix.cli.render.follow import JobMonitor
from matrix.cli.render.terminal import say
from matrix.client import access
from matrix.client.query.follow import Interest
from matrix.client.query.reader import JobReader
from matrix.client.resume.result import ResumeResult, say_resumed
from matrix.client.session import Session
from matrix.client.submit.description import submit_described
from matrix.cluster.directory import Directory
from matrix.model.errors import InputError


@click.command("run", cls=JobCommand)
@job_options
@click.option("-k", "--keep-order", is_flag=True, help="Print output in input order.")
@click.option("--tag", is_flag=True, help="Start each line of output with the task's values.")
@click.option("--line-buffer", is_flag=True, help="Print whole lines as they come.")
@o.quiet_option
@shape_options
@o.common
def run_command(
    directory: Directory,
    as_json: bool,
    keep_order: bool,
    tag: bool,
    line_buffer: bool,
    quiet: bool,
    local_nodes: int | None,
    cores: int | None,
    no_pin: bool,
    **given: Any,
) -> int:
    """Run tasks, and print their output as they end.

    Uses the cluster that is up, or starts one for as long as it is needed. In an allocation it uses
    that allocation's nodes; elsewhere, the directory's policies if it has any. Options come before
    the command. Several words are executed directly; one word is a bash script.

    \b
      matrix run gzip -9 ::: *.csv
      matrix run 'sort {} | uniq > {.}.out' ::: *.txt
      find . -name '*.log' | matrix run --each - gzip
      matrix run --csv samples.csv --cpus 4 ./align {sample} {fastq/.}
      matrix run --file commands.txt --resume
      matrix run --resume --inputs {} --outputs {}.gz gzip -kf ::: *.csv
      matrix run --workflow pipeline.toml
      matrix run --ranks 10 ./mpi_program

    Placeholders: {} the value, {.} without its extension, {/} base name, {//} directory,
    {/.} base name without extension, {#} index, {1} first list, {column} of --csv.
    --cpus, --mem, --ranks, --gpus and --timeout take them too.
    """
    if line_buffer and (quiet or as_json):
        raise InputError("--line-buffer prints output, which --quiet and --json leave out.")
    options = JobOptions.of(given)
    description = options.describe()
    if options.dry_run:
        from matrix.cli.render.dry_run import dry_run

        dry_run(directory, options, description, as_json=as_json)
        return 0

    def submit(session: Session) -> tuple[JobReader, ResumeResult]:
        if line_buffer:
            access.refuse_other_release(session, "it has no --line-buffer")
        return submit_described(session, description, options.earlier_work, say, owns=True)

    def announce(reader: JobReader, resumed: ResumeResult) -> None:
        if options.resume:
            say_resumed(reader, resumed, say, quiet=quiet)

    if access.goes_to_queue(directory):
        if ignored := [one for one in o.typed() if one in ("--local-nodes", "--cores", "--no-pin")]:
            say(f"no task runs here, as the directory has a policy. Ignored: {', '.join(ignored)}")
        running = own_job.in_queue(directory, submit, announce)
    else:
        running = own_job.in_cluster(directory, submit, announce, local_nodes, cores, no_pin)
    with running as job:
        unordered: Interest = "failures" if quiet else "as-they-end" if as_json else "output"
        monitor = JobMonitor(
            job.source, job.reader, quiet=quiet, tag=tag, as_json=as_json, line_buffer=line_buffer
        )
        summary = monitor.watch("in-order" if keep_order else unordered, job.resumed.tasks)
        status = job.conclude(summary, quiet=quiet)
        if monitor.has_lost_output:
            say("some output is lost. To run those tasks again, use --resume.")
        return status or int(monitor.has_lost_output)
