"""`matrix run`, `submit` and `wait`."""

import time
from typing import Any

import click

from matrix.cli import options as o
from matrix.cli.looking import open_table
from matrix.cli.rows import job_rows
from matrix.cli.specs import Described, JobOptions, job_options
from matrix.cli.terminal import line, say, show, write
from matrix.cli.verdict import conclude
from matrix.cli.watching import Watcher
from matrix.client import access, steering
from matrix.client.following import Interest
from matrix.client.queries import JobReader, find_job, read_job
from matrix.client.resuming import Resumption
from matrix.client.session import Session
from matrix.client.submission import Upload, submit
from matrix.cluster.directory import Directory
from matrix.cluster.machine import Shape
from matrix.model.errors import ClusterError

_COMMAND_FOLLOWS = {"allow_interspersed_args": False}
quiet_option = click.option("--quiet", is_flag=True, help="Print only failures.")


def temporary(local_nodes: int | None, cores: int | None, no_pin: bool) -> access.Startup:
    def mention(unfinished: list[int]) -> None:
        if unfinished:
            jobs = ", ".join(map(str, unfinished[-10:]))
            say(f"unfinished jobs stay paused until `matrix up`: {jobs}")

    return access.Startup(Shape(local_nodes or 1, cores, pin=not no_pin), on_started=mention)


@click.command("run", context_settings=_COMMAND_FOLLOWS)
@job_options
@click.option("-k", "--keep-order", is_flag=True, help="Print output in input order.")
@click.option("--tag", is_flag=True, help="Start each line of output with the task's values.")
@quiet_option
@o.shape
@o.common
def run_command(
    directory: Directory,
    as_json: bool,
    keep_order: bool,
    tag: bool,
    quiet: bool,
    local_nodes: int | None,
    cores: int | None,
    no_pin: bool,
    **given: Any,
) -> int:
    """Run tasks, and print their output as they end.

    Uses the cluster that is up, or starts one for as long as it is needed. Options come before the
    command. Several words are executed directly; one word is a bash script.

    \b
      matrix run gzip -9 ::: *.csv
      matrix run 'sort {} | uniq > {.}.out' ::: *.txt
      matrix run --csv samples.csv --cpus 4 ./align {sample} {fastq/.}
      matrix run --file commands.txt --resume
      matrix run --ranks 10 ./mpi_program

    \b
    Placeholders: {} the value, {.} without its extension, {/} base name, {//} directory,
    {/.} base name without extension, {#} index, {1} first list, {column} of --csv.
    """
    options = JobOptions(**given)
    described = options.describe()
    if options.dry_run:
        return _dry_run(described)
    with access.require(directory, temporary(local_nodes, cores, no_pin)) as session:
        began = time.monotonic()
        reader, inherited = _submit(
            session, described, resume=options.resume, owns=True, quiet=quiet
        )
        interest: Interest = "failures" if quiet else "in-order" if keep_order else "as-they-end"
        watcher = Watcher(session, reader, quiet=quiet, tag=tag, as_json=as_json)
        summary = watcher.watch_or_cancel(interest, inherited)
        return conclude(
            reader, summary, directory.output(reader.id), time.monotonic() - began, quiet=quiet
        )


@click.command("submit", context_settings=_COMMAND_FOLLOWS)
@job_options
@quiet_option
@o.common
def submit_command(directory: Directory, as_json: bool, quiet: bool, **given: Any) -> int:
    """Submit tasks to the cluster that is up, and print the job's id.

    \b
      matrix submit --name sweep --array 1-1000000 ./sim {}
      matrix wait sweep
    """
    options = JobOptions(**given)
    described = options.describe()
    if options.dry_run:
        return _dry_run(described)
    with access.require(directory) as session:
        reader, _ = _submit(session, described, resume=options.resume, owns=False, quiet=quiet)
        if as_json:
            show(job_rows(session, [reader]), (), as_json=True)
        else:
            line(str(reader.id))
    return 0


@click.command("wait")
@click.argument("job")
@quiet_option
@o.common
def wait_command(directory: Directory, as_json: bool, quiet: bool, job: str) -> int:
    """Wait for a job to finish. Exits with 0 if every task succeeded."""
    with open_table(directory) as table:
        reader = find_job(table, job)
        summary = reader.summary() if isinstance(table, Session) else reader.recount()
        if not summary.is_finished:
            if not isinstance(table, Session):
                raise ClusterError(
                    f"job {reader.id} is unfinished, and no cluster is up. "
                    "`matrix up` continues it."
                )
            refuse_paused(table, reader)
            summary = Watcher(table, reader, quiet=quiet).watch("nothing", summary.done)
        if as_json:
            show(job_rows(table, [reader]), (), as_json=True)
        return conclude(reader, summary, directory.output(reader.id), None, quiet=quiet)


def refuse_paused(session: Session, reader: JobReader) -> None:
    if reader.id < session.settings.paused_below:
        raise ClusterError(
            f"job {reader.id} is paused on the temporary cluster that is up. When that has "
            "stopped, `matrix up` starts one that runs it."
        )


def _dry_run(described: Described) -> int:
    command = described.spec.command
    for chunk in described.chunks:
        write(b"".join(command.line(index, values) + b"\n" for index, values in chunk.tasks()))
    return 0


def _submit(
    session: Session, described: Described, *, resume: bool, owns: bool, quiet: bool
) -> tuple[JobReader, int]:
    """The job, and how many of its tasks were done before."""
    resumption = Resumption(session, described.spec)
    uploaded: list[int] = []

    def before_commit(upload: Upload) -> None:
        if resume:
            resumption.inherit(upload)
        if owns:
            session.attend(upload.job)
        uploaded.append(upload.job)

    chunks = resumption.note(described.chunks) if resume else described.chunks
    try:
        reader = submit(session, described.spec, chunks, before_commit)
    except KeyboardInterrupt:
        # The commit may have gone through all the same.
        if uploaded and (committed := read_job(session, uploaded[0])):
            steering.cancel(session, committed)
        raise
    if resume and not quiet:
        to_run = reader.summary().total - resumption.inherited
        say(f"{resumption.inherited} already done, {to_run} to run")
    return reader, resumption.inherited


COMMANDS = [run_command, submit_command, wait_command]
