"""`matrix run` and `submit`."""

import itertools
import os
import time
from collections.abc import Iterable
from typing import Any

import click

from matrix.cli import options as o
from matrix.cli.rows import job_rows
from matrix.cli.specs import Described, JobOptions, job_options
from matrix.cli.temporary import any_cluster, mention_paused
from matrix.cli.terminal import line, listed, say, show, write
from matrix.cli.verdict import conclude
from matrix.cli.watching import Watcher, owning
from matrix.client import access
from matrix.client.following import Interest
from matrix.client.matching import matching
from matrix.client.queries import JobReader
from matrix.client.resuming import Inheritance, inherit
from matrix.client.session import Session
from matrix.client.submission import Upload, submit
from matrix.client.tables import open_table, outliving
from matrix.cluster.directory import Directory

_COMMAND_FOLLOWS = {"allow_interspersed_args": False}
_LINES_PER_WRITE = 256


@click.command("run", context_settings=_COMMAND_FOLLOWS)
@job_options
@click.option("-k", "--keep-order", is_flag=True, help="Print output in input order.")
@click.option("--tag", is_flag=True, help="Start each line of output with the task's values.")
@o.quiet_option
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
      find . -name '*.log' | matrix run --each - gzip
      matrix run --csv samples.csv --cpus 4 ./align {sample} {fastq/.}
      matrix run --file commands.txt --resume
      matrix run --ranks 10 ./mpi_program

    Placeholders: {} the value, {.} without its extension, {/} base name, {//} directory,
    {/.} base name without extension, {#} index, {1} first list, {column} of --csv.
    """
    options = JobOptions(**given)
    described = options.describe()
    if options.dry_run:
        return _dry_run(directory, described, as_json=as_json, resume=options.resume)
    interest: Interest = "in-order" if keep_order else "failures" if quiet else "as-they-end"
    with any_cluster(directory, local_nodes, cores, no_pin) as (session, paused):
        began = time.monotonic()
        submitted, inheritance = _submit(session, described, resume=options.resume, owns=True)
        with outliving(session, submitted) as reader:
            with owning(session, reader):
                if options.resume and not quiet:
                    _announce(reader, inheritance)
                mention_paused([job for job in paused if job not in inheritance.superseded])
                watcher = Watcher(session, reader, quiet=quiet, tag=tag, as_json=as_json)
                summary = watcher.watch(interest, inheritance.tasks)
            seconds = time.monotonic() - began
            return conclude(reader, summary, directory.output(reader.id), seconds, quiet=quiet)


@click.command("submit", context_settings=_COMMAND_FOLLOWS)
@job_options
@o.quiet_option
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
        return _dry_run(directory, described, as_json=as_json, resume=options.resume)
    with access.require(directory) as session:
        reader, inheritance = _submit(session, described, resume=options.resume, owns=False)
        if options.resume and not quiet:
            _announce(reader, inheritance)
        if as_json:
            show(job_rows(session, [reader]), (), as_json=True)
        else:
            line(str(reader.id))
    return 0


def _submit(
    session: Session, described: Described, *, resume: bool, owns: bool
) -> tuple[JobReader, Inheritance]:
    spec, chunks = described
    inheritance = Inheritance(0, [])
    if not resume:
        reader = submit(session, spec, chunks, lambda u: session.attend(u.job if owns else None))
        return reader, inheritance
    with matching(spec) as matcher:

        def before_commit(upload: Upload) -> None:
            nonlocal inheritance
            inheritance = inherit(session, matcher, upload)

        reader = submit(session, spec, matcher.note(chunks), before_commit)
    return reader, inheritance


def _announce(reader: JobReader, inheritance: Inheritance) -> None:
    say(f"{inheritance.tasks} already done, {reader.summary().total - inheritance.tasks} to run")
    if inheritance.superseded:
        say(f"job {reader.id} supersedes unfinished jobs: {listed(inheritance.superseded)}")


def _dry_run(directory: Directory, described: Described, *, as_json: bool, resume: bool) -> int:
    """Starts no cluster and supersedes no job."""
    spec, chunks = described
    if not resume:
        lines = (spec.command.line(*task) for chunk in chunks for task in chunk.tasks())
        _print_commands(lines, as_json=as_json)
        return 0
    with matching(spec) as matcher:
        total = sum(map(len, matcher.note(chunks, keep_lines=True)))
        done = 0
        if directory.founded():
            with open_table(directory) as table:
                done = sum(1 for _ in matcher.match(matcher.earlier_jobs(table)))
        say(f"{done} already done, {total - done} to run")
        _print_commands(matcher.unmatched_lines(), as_json=as_json)
    return 0


def _print_commands(commands: Iterable[bytes], *, as_json: bool) -> None:
    if as_json:
        show(({"command": os.fsdecode(command)} for command in commands), (), as_json=True)
        return
    remaining = iter(commands)
    while some := list(itertools.islice(remaining, _LINES_PER_WRITE)):
        write(b"\n".join(some) + b"\n")
