"""`matrix run`."""

import time
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from matrix.cli.options import common as o
from matrix.cli.options.fill import JobCommand
from matrix.cli.options.job_flags import job_options
from matrix.cli.options.job_spec import JobOptions
from matrix.cli.render.follow import JobMonitor, cancel_on_interrupt
from matrix.cli.render.summary import print_summary
from matrix.cli.render.terminal import say
from matrix.cli.temporary import connect_or_start, mention_paused
from matrix.client import access
from matrix.client.query.follow import Interest
from matrix.client.query.reader import JobReader
from matrix.client.queue.submitting import mention_temporary
from matrix.client.resume.result import ResumeResult, say_resumed
from matrix.client.session import Session
from matrix.client.submit.description import JobDescription, submit_described
from matrix.client.tables import reopening_reader
from matrix.cluster.directory import Directory
from matrix.model.errors import InputError

if TYPE_CHECKING:
    from matrix.client.queue.watch import QueueWatch


class _Printing(NamedTuple):
    as_json: bool
    keep_order: bool
    tag: bool
    quiet: bool
    line_buffer: bool


@click.command("run", cls=JobCommand)
@job_options
@click.option("-k", "--keep-order", is_flag=True, help="Print output in input order.")
@click.option("--tag", is_flag=True, help="Start each line of output with the task's values.")
@click.option("--line-buffer", is_flag=True, help="Print whole lines as they come.")
@o.quiet_option
@o.shape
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
    printing = _Printing(as_json, keep_order, tag, quiet, line_buffer)
    if access.goes_to_queue(directory):
        return _run_in_queue(directory, options, description, printing)
    with connect_or_start(directory, local_nodes, cores, no_pin) as (session, paused):
        if line_buffer:
            access.refuse_other_release(session, "it has no --line-buffer")
        began = time.monotonic()
        submitted, resumed = submit_described(
            session, description, options.earlier_work, say, owns=True
        )
        session.only_watch()
        with reopening_reader(session, submitted) as reader, ExitStack() as while_running:
            while_running.enter_context(cancel_on_interrupt(session, reader))
            if options.resume:
                say_resumed(reader, resumed, say, quiet=quiet)
            mention_paused([job for job in paused if job not in resumed.superseded])
            if session.pilot is None:
                mention_temporary(session, reader.id, say)
            return _follow(session, reader, resumed, printing, while_running, began)


def _run_in_queue(
    directory: Directory, options: JobOptions, description: JobDescription, printing: _Printing
) -> int:
    from matrix.client.queue.agent import writing
    from matrix.client.queue.watch import QueueWatch

    if ignored := [flag for flag in o.typed() if flag in ("--local-nodes", "--cores", "--no-pin")]:
        say(f"no task runs here, as the directory has a policy. Ignored: {', '.join(ignored)}")
    with ExitStack() as while_running:
        with writing(directory, queues=True) as session:
            began = time.monotonic()
            submitted, resumed = submit_described(
                session, description, options.earlier_work, say, owns=True
            )
            while_running.enter_context(cancel_on_interrupt(partial(writing, directory), submitted))
            if options.resume:
                say_resumed(submitted, resumed, say, quiet=printing.quiet)
        with QueueWatch(directory, owns=submitted.id) as watch:
            reader = JobReader(watch, submitted.job)
            return _follow(watch, reader, resumed, printing, while_running, began)


def _follow(
    source: "Session | QueueWatch",
    reader: JobReader,
    resumed: ResumeResult,
    printing: _Printing,
    while_running: ExitStack,
    began: float,
) -> int:
    as_json, keep_order, tag, quiet, line_buffer = printing
    unordered: Interest = "failures" if quiet else "as-they-end" if as_json else "output"
    monitor = JobMonitor(
        source, reader, quiet=quiet, tag=tag, as_json=as_json, line_buffer=line_buffer
    )
    summary = monitor.watch("in-order" if keep_order else unordered, resumed.tasks)
    while_running.close()
    seconds, output_dir = time.monotonic() - began, source.directory.output(reader.id)
    status = print_summary(reader, summary, output_dir, seconds, quiet=quiet)
    if monitor.has_lost_output:
        say("some output is lost. To run those tasks again, use --resume.")
    return status or int(monitor.has_lost_output)
