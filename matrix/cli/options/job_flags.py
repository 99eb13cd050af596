"""The options of `run` and `submit`, as they are typed. `job_spec` turns them into a job."""

from typing import TYPE_CHECKING, get_args

import click

from matrix.cli.options import common as o
from matrix.cli.options import values as v
from matrix.cli.options.by_row import ByRow
from matrix.cli.options.fill import fill_option
from matrix.cli.options.shape import (
    ranks_options,
)
from matrix.model.errors import InputError
from matrix.model.job import Distribution, Order, checked_kind

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


def _only_one(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> str | None:
    if len(given) > 1:
        raise InputError(f"{option.opts[0]} is given twice, and a job has one. Join the two.")
    return given[0] if given else None


def _source(flag: str, metavar: str, text: str) -> o.Decorator:
    """An option that names a source of tasks, and is refused if it is given twice.

    Click would keep only the last value, and silently drop the tasks of the others.
    """
    return click.option(
        flag, type=_PATH, multiple=True, callback=_only_one, metavar=metavar, help=text
    )


def _complete_file(_: click.Context, __: click.Parameter, typed: str) -> list["CompletionItem"]:
    from click.shell_completion import CompletionItem

    return [CompletionItem(typed, type="file")]


_PATH = click.Path(readable=False)
job_options = o.options(
    click.argument(
        "words",
        nargs=-1,
        type=click.UNPROCESSED,
        metavar="[COMMAND] [::: VALUES]...",
        shell_complete=_complete_file,
    ),
    click.option(
        "--each",
        multiple=True,
        type=_PATH,
        metavar="FILE",
        help="A task per line; - is standard input.",
    ),
    click.option("-0", "--null", is_flag=True, help="Lines end in NUL."),
    _source("--file", "FILE", "A shell command per line."),
    _source("--array", "RANGES", "A task per index, as in 1,3,5-99:2%4."),
    _source("--csv", "FILE", "A task per row; {column} by header."),
    click.option("--sep", metavar="CHAR|space", help="What separates the cells of --csv."),
    click.option("--header", metavar="LINE|none", help="The line that names the columns of --csv."),
    _source("--files", "DIR_OR_GLOB", "A task per regular file."),
    _source("--workflow", "FILE", "Named tasks with dependencies, in TOML."),
    _source("--script", "FILE", "A Slurm batch script; the words after it are its arguments."),
    click.option("--allow-empty", is_flag=True, help="No tasks is no error."),
    click.option("--resume", is_flag=True, help="Skip tasks that have succeeded before."),
    click.option(
        "--inputs",
        multiple=True,
        metavar="PATTERN",
        help="A file, directory or glob that a task reads; --resume reruns it if that changes.",
    ),
    click.option(
        "--outputs",
        multiple=True,
        metavar="PATTERN",
        help="One that it must write; --resume reruns it if that is gone.",
    ),
    click.option(
        "--redo",
        multiple=True,
        metavar="TASKS",
        help="With --resume: run these again, and their descendants; as in 1,5-9 or 'align-*'.",
    ),
    click.option(
        "-c",
        "--cpus",
        type=ByRow(v.CPUS),
        metavar="N|MIN-MAX",
        help="Cores on one node, per rank; of a range, MATRIX chooses.",
    ),
    ranks_options(ByRow(v.POSITIVE)),
    click.option("--ranks-per-node", type=v.POSITIVE, metavar="N", help="With --ranks or --nodes."),
    click.option("--nodes", type=v.POSITIVE, metavar="N", help="Whole nodes."),
    click.option(
        "--mem",
        type=ByRow(v.TASK_MEMORY),
        help="Memory per rank, as in 4G; enforced. Or `auto`, to reserve what history predicts.",
    ),
    click.option(
        "--gpus",
        type=ByRow(v.GPU_AMOUNT),
        metavar="N",
        help="GPUs per node, or a share of one, as in 0.25.",
    ),
    click.option("--resource", type=v.RESOURCE, multiple=True, help="A named resource, per node."),
    click.option("--timeout", type=ByRow(v.POSITIVE_DURATION), help="Per attempt, as in 90s."),
    click.option("--grace", type=v.DURATION, help="Between SIGTERM and SIGKILL.  [default: 10s]"),
    click.option("--retries", type=v.COUNT, default=0, metavar="N", help="Extra attempts."),
    click.option("--restartable", is_flag=True, help="Start however little time the node has."),
    fill_option,
    click.option(
        "--order",
        type=click.Choice(get_args(Order)),
        help="Which tasks start first: size is the largest input, longest is by history.",
    ),
    click.option(
        "--distribution",
        type=click.Choice(get_args(Distribution)),
        default="steal",
        show_default=True,
        help="How tasks reach the cores.",
    ),
    click.option(
        "--batch", type=v.POSITIVE, metavar="N", help="Tasks per message, for --distribution self."
    ),
    click.option(
        "--kind",
        type=v.Parsed("NAME", checked_kind),
        help="The name under which history and `report` keep these tasks.",
    ),
    click.option(
        "--feature",
        multiple=True,
        metavar="NAME=PATTERN",
        help="A number that run time depends on, as in events={events}.",
    ),
    click.option(
        "-j",
        "--jobs",
        type=v.POSITIVE,
        metavar="N",
        help="At most N tasks at once, across the cluster.",
    ),
    click.option(
        "--priority",
        type=v.whole(-v.MAX_COUNT),
        default=0,
        metavar="N",
        help="Higher runs first.",
    ),
    click.option(
        "--max-fails", type=v.POSITIVE, metavar="N", help="Start no more tasks after N have failed."
    ),
    click.option("--name", metavar="NAME", help="Stands for the job's id."),
    click.option(
        "--after", multiple=True, metavar="JOB", help="When all its tasks have succeeded."
    ),
    click.option(
        "--after-any", multiple=True, metavar="JOB", help="When all its tasks have ended."
    ),
    click.option("--after-each", multiple=True, metavar="JOB", help="Task i after its task i."),
    click.option("--cwd", metavar="PATTERN", help="Each task's directory."),
    click.option("--env", multiple=True, metavar="NAME=PATTERN", help="A variable for each task."),
    click.option("--stdout", metavar="PATTERN", help="A file per task, or none."),
    click.option("--stderr", metavar="PATTERN", help="A file per task, or none."),
    click.option("--append", is_flag=True, help="Add to the files of --stdout and --stderr."),
    click.option("--no-pipefail", is_flag=True, help="A pipeline's status is its last command's."),
    click.option("--dry-run", is_flag=True, help="Print the commands and run nothing."),
    click.option("--why", is_flag=True, help="With --dry-run --resume: why each task would run."),
)
