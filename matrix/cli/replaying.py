"""`matrix replay`: runs a model of an application as real load."""

import os
import re
import time
from pathlib import Path

import click
from msgspec.structs import asdict

from matrix.cli import options as o
from matrix.cli import whatif
from matrix.cli.temporary import any_cluster, mention_paused
from matrix.cli.terminal import say, show
from matrix.cli.verdict import conclude
from matrix.cli.watching import Watcher, owning
from matrix.client.submission import submit
from matrix.client.tables import outliving
from matrix.cluster.directory import Directory
from matrix.formats.chunking import chunk_indexes
from matrix.formats.elastisim.formulas import MissingArgument
from matrix.formats.wfformat import read_wfformat
from matrix.formats.wording import plural
from matrix.model.errors import InputError
from matrix.planning.timed import TimedJob
from matrix.replay.job import job_spec, tallies
from matrix.replay.plan import Plan, Tally

MAX_RANKS = 1_000_000


def _parse_argument(text: str) -> tuple[str, float | str]:
    if not (match := re.fullmatch(r"(\w+) *= *([ -~]+)", text)):
        raise InputError(f"{text!r} is not NAME=VALUE, as in flops=8e12.")
    is_number = re.fullmatch(r"-?[0-9]{0,99}\.?[0-9]{1,99}([eE][-+]?[0-9]{1,2})?", match[2])
    return match[1], float(match[2]) if is_number else match[2]


def _check(plan: Plan) -> None:
    """Before any rank starts."""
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
    "--ranks", type=o.whole(1, MAX_RANKS), metavar="N", help="Each stands for a node of the model."
)
@click.option("--ranks-per-node", type=o.POSITIVE, metavar="N", help="So many on each node.")
@click.option(
    "--scale",
    type=whatif.SCALE,
    default="1",
    help="Multiplies all run times, flops, bytes and delays.",
)
@click.option(
    "--argument",
    "arguments",
    type=o.Parsed("NAME=VALUE", _parse_argument),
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
@o.shape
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
    """Run a recorded workflow or a model of an application, on the cluster or a temporary one.

    A workflow in WfFormat runs as sleeps, with its dependencies. An ElastiSim application model
    does real computing, traffic and file I/O; only `matrix simulate` covers its GPU tasks.

    \b
      matrix replay montage.json --scale 0.1
      matrix replay model.json --ranks 8 --scale 1e-4 --argument flops=8e12
    """
    if whatif.is_workflow(file):
        whatif.refuse_options("a workflow", "ranks", "ranks_per_node", "arguments", "pfs")
        job = TimedJob.of_workflow(read_wfformat(str(file)), scale)
        with any_cluster(directory, local_nodes, cores, no_pin) as (session, paused):
            mention_paused(paused)
            return whatif.replay(job, session, as_json=as_json)
    if ranks is None:
        raise InputError("an application model needs --ranks N.")
    if file.exists() and not file.is_file():
        raise InputError(f"{file} must be a regular file, because every rank reads it.")
    plan = Plan(os.fsencode(file), os.fsencode(pfs), ranks, scale, dict(arguments))
    _check(plan)
    with any_cluster(directory, local_nodes, cores, no_pin) as (session, paused):
        mention_paused(paused)
        began = time.monotonic()
        submitted = submit(
            session,
            job_spec(plan, ranks_per_node),
            chunk_indexes([range(1, 2)]),
            lambda upload: session.attend(upload.job),
        )
        with outliving(session, submitted) as reader:
            with owning(session, reader):
                summary = Watcher(session, reader, quiet=as_json).watch("nothing")
            blobs = directory.output(reader.id)
            if summary.succeeded:
                show(map(asdict, tallies(reader, blobs)), Tally.__struct_fields__, as_json=as_json)
            return conclude(reader, summary, blobs, time.monotonic() - began, quiet=as_json)
