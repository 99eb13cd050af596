"""`matrix replay`: runs a recorded workflow, or a model of an application, as real load."""

import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import click
from msgspec.structs import asdict, replace

from matrix.cli.interrupt import cancel_on_interrupt
from matrix.cli.options import common as o
from matrix.cli.options import values as v
from matrix.cli.options import workload_files
from matrix.cli.options.shape import (
    shape_options,
)
from matrix.cli.render.follow import JobMonitor
from matrix.cli.render.summary import print_summary
from matrix.cli.render.terminal import say, show
from matrix.cli.temporary import connect_or_start, mention_paused
from matrix.client.query.reader import JobReader
from matrix.client.session import Session
from matrix.client.submit.fit import Supply
from matrix.client.submit.submission import NamedSpec, Upload, submit
from matrix.client.tables import reopening_reader
from matrix.cluster.directory import Directory
from matrix.formats.chunking import chunk_indexes
from matrix.formats.elastisim.formulas import MissingArgument
from matrix.formats.wfformat import read_wfformat
from matrix.formats.wording import plural
from matrix.model.errors import InputError
from matrix.model.job import Chunk, JobSpec
from matrix.model.resources import CORES
from matrix.planning.timed import TimedJob
from matrix.replay.job import job_spec, rank_totals
from matrix.replay.plan import RankTotals, ReplayPlan

MAX_RANKS = 1_000_000


def _parse_argument(text: str) -> tuple[str, float | str]:
    if not (match := re.fullmatch(r"(\w+) *= *([ -~]+)", text)):
        raise InputError(f"{text!r} is not NAME=VALUE, as in flops=8e12.")
    is_number = re.fullmatch(r"-?[0-9]{0,99}\.?[0-9]{1,99}([eE][-+]?[0-9]{1,2})?", match[2])
    return match[1], float(match[2]) if is_number else match[2]


def _check(plan: ReplayPlan) -> None:
    """Reports the model's mistakes and skipped tasks here, before any rank starts."""
    try:
        skipped = plan.program().skipped
    except MissingArgument as error:
        raise InputError(f"{error}\nGive it with --argument NAME=VALUE.") from None
    if skipped:
        count = plural(len(skipped), "task")
        say(f"GPU tasks are simulated only. Skipping {count}, the first at {skipped[0].where}")


@click.command("replay")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--ranks", type=v.whole(1, MAX_RANKS), metavar="N", help="Each stands for a node of the model."
)
@click.option("--ranks-per-node", type=v.POSITIVE, metavar="N", help="So many on each node.")
@click.option(
    "--scale",
    type=workload_files.SCALE,
    default="1",
    help="Multiplies all run times, flops, bytes and delays.",
)
@click.option(
    "--argument",
    "arguments",
    type=v.Parsed("NAME=VALUE", _parse_argument),
    multiple=True,
    help="A variable of the model's formulas.",
)
@click.option(
    "--pfs",
    type=click.Path(exists=True, file_okay=False, writable=True),
    default=".",
    metavar="DIR",
    help="Where pfs_read and pfs_write go.  [default: here]",
)
@shape_options
@o.common
def replay_command(
    file: Path,
    ranks: int | None,
    ranks_per_node: int | None,
    scale: float,
    arguments: tuple[tuple[str, float | str], ...],
    pfs: str,
    directory: Directory,
    as_json: bool,
    local_nodes: int | None,
    cores: int | None,
    no_pin: bool,
) -> int:
    """Run a recorded workflow, or a model of an application.

    A workflow in WfFormat runs as sleeps, with its dependencies. An ElastiSim application model
    does real computing, traffic and file I/O; only `matrix simulate` covers its GPU tasks. Uses
    the cluster that is up, or starts one.

    \b
      matrix replay montage.json --scale 0.1
      matrix replay model.json --ranks 8 --scale 1e-4 --argument flops=8e12
    """
    if workload_files.is_workflow(file, if_piped=ranks is None):
        workload_files.refuse_options(
            "a workflow", "--ranks", "--ranks-per-node", "--argument", "--pfs"
        )
        job = TimedJob.of_workflow(read_wfformat(str(file)), scale)
        replay = partial(_replay_workflow, job)
    else:
        if ranks is None:
            raise InputError(
                f"{file} is not a workflow in WfFormat, and an application model needs --ranks N."
            )
        if not file.is_file():
            raise InputError(f"{file} must be a regular file, because every rank reads it.")
        plan = ReplayPlan(os.fsencode(file), os.fsencode(pfs), ranks, scale, dict(arguments))
        _check(plan)
        replay = partial(_replay_model, job_spec(plan, ranks_per_node))
    with connect_or_start(directory, local_nodes, cores, no_pin) as (session, paused):
        mention_paused(paused)
        return replay(session, as_json=as_json)


def _replay_workflow(job: TimedJob, session: Session, *, as_json: bool) -> int:
    first_names = {task.spec_id: task.name for task in reversed(job.tasks)}
    specs = [
        NamedSpec(
            replace(spec, name="replay", environment=dict(os.environb)),
            f"task {first_names[spec_id]!r}",
        )
        for spec_id, spec in enumerate(job.specs)
    ]
    cores = [capacity[CORES] for capacity in Supply(session).capacities()]

    def on_success(reader: JobReader, seconds: float) -> None:
        workload_files.show_figures(job, cores, seconds, {"job": reader.id}, as_json=as_json)

    return _run(session, specs[0].spec, job.chunks(), specs, on_success, quiet=as_json)


def _replay_model(spec: JobSpec, session: Session, *, as_json: bool) -> int:
    def on_success(reader: JobReader, _: float) -> None:
        ranks = rank_totals(reader, session.directory.output(reader.id))
        show(map(asdict, ranks), RankTotals.__struct_fields__, as_json=as_json)

    return _run(session, spec, chunk_indexes([range(1, 2)]), (), on_success, quiet=as_json)


def _run(
    session: Session,
    spec: JobSpec,
    chunks: Iterable[Chunk],
    specs: Sequence[NamedSpec],
    on_success: Callable[[JobReader, float], None],
    *,
    quiet: bool,
) -> int:
    """Runs the job and returns the exit status.

    `on_success` is given the seconds since the job's commit, which is when tasks may first start.
    """
    began = 0.0

    def before_commit(upload: Upload) -> None:
        nonlocal began
        session.announce_presence(upload.job)
        began = time.perf_counter()

    with reopening_reader(session, submit(session, spec, chunks, before_commit, specs)) as reader:
        with cancel_on_interrupt(session, reader):
            summary = JobMonitor(session, reader, quiet=quiet).watch("nothing")
        seconds = time.perf_counter() - began
        if summary.has_succeeded:
            on_success(reader, seconds)
        return print_summary(
            reader, summary, session.directory.output(reader.id), seconds, quiet=quiet
        )
