"""Options that several commands share, and the types of their values."""

import functools
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from matrix.cluster.directory import Directory
from matrix.formats.units import parse_duration, parse_gpu_amount, parse_size
from matrix.model.errors import ClusterError, InputError
from matrix.model.resources import CORES, GPUS, MEMORY, Memory, is_auto

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

MAX_COUNT = 2**31 - 1


class Parsed(click.ParamType[Any]):
    """The type of an option whose text is converted by a function that may raise InputError."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except InputError as error:
            self.fail(str(error), param, ctx)


def whole(low: int, high: int = MAX_COUNT) -> Parsed:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[-+]?[0-9]{1,30}", text.strip()):
            raise InputError(f"{text!r} is not a whole number.")
        if not low <= (number := int(text)) <= high:
            raise InputError(f"it is at least {low}." if number < low else f"it is at most {high}.")
        return number

    return Parsed("N", parse)


def _positive(parse: Callable[[str], float], limit: float) -> Callable[[str], float]:
    def parse_positive(text: str) -> float:
        if not 0 < (value := parse(text)) < limit:
            raise InputError(f"{text!r} is {'too large' if value else 'zero'}.")
        return value

    return parse_positive


def in_seconds(most: float = math.inf) -> Parsed:
    """A duration that may lack its unit, for an option whose name says that it is in seconds."""

    def parse(text: str) -> float:
        is_bare = re.fullmatch(r"[0-9]*\.?[0-9]+", text) is not None
        if (value := parse_duration(text + "s" * is_bare)) > most:
            raise InputError(f"it is at most {most:,.0f} seconds.")
        return value

    return Parsed("seconds", parse)


def _parse_resource(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"([A-Za-z][\w.-]*)=([1-9][0-9]{0,8})", text.strip())
    if match is None:
        raise InputError(f"{text!r} is not NAME=N, as in licence=2.")
    if (name := match[1].lower()) in (CORES, MEMORY, GPUS):
        raise InputError(f"{name} has an option of its own.")
    return name, int(match[2])


_parse_size = _positive(parse_size, 2**60)


def _parse_task_memory(text: str) -> Memory:
    return "auto" if is_auto(text) else int(_parse_size(text))


def _parse_new_limit(text: str) -> float:
    if is_auto(text):
        raise InputError(
            "a job gets `auto` only as it is submitted. Give a size, as in 8G, or submit the job "
            "again with --resume --mem auto."
        )
    return _parse_size(text)


POSITIVE, COUNT = whole(1), whole(0)
DURATION = Parsed("duration", parse_duration)
POSITIVE_DURATION = Parsed("duration", _positive(parse_duration, 1e9))
SIZE = Parsed("size", _parse_size)
TASK_MEMORY = Parsed("size", _parse_task_memory)
NEW_LIMIT = Parsed("size", _parse_new_limit)
GPU_AMOUNT = Parsed("N", parse_gpu_amount)
RESOURCE = Parsed("NAME=N", _parse_resource)


def options(*decorators: Decorator) -> Decorator:
    return lambda function: functools.reduce(lambda f, add: add(f), reversed(decorators), function)


def typed() -> list[str]:
    """Returns the options that were given on the command line, each by its first name."""
    context = click.get_current_context()
    return [
        option.opts[0]
        for option in context.command.params
        if context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
    ]


def _find_directory(context: click.Context, _: click.Parameter, given: str | None) -> Directory:
    """--dir may stand before the command's name or after it."""
    try:
        return Directory.find(given or context.find_root().params.get("directory"))
    except FileNotFoundError:
        raise deleted_directory() from None


def deleted_directory() -> InputError:
    return InputError("the working directory has been deleted. Change to one that exists.")


def _complete_job(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    from matrix.client.query.jobs import job_names
    from matrix.client.tables import open_table

    try:
        with open_table(context.params["directory"]) as table:
            names = job_names(table)
    except (ClusterError, OSError):
        return []
    choices = {"last", *map(str, names), *filter(None, names.values())}
    if parameter.name == "jobs" and (before := start[: start.rfind(",") + 1]):
        choices |= {before + choice for choice in choices}
    return sorted(choice for choice in choices if choice.startswith(start))


def job_argument(*, required: bool = True) -> Decorator:
    return click.argument("job", required=required, shell_complete=_complete_job)


def jobs_argument(*, required: bool = True) -> Decorator:
    """One job, or several with commas between them."""
    return click.argument("jobs", required=required, shell_complete=_complete_job)


def tasks_argument(*, required: bool = False) -> Decorator:
    return click.argument("tasks", required=required)


dir_option = click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False),
    metavar="DIR",
    callback=_find_directory,
    help="The cluster directory.  [default: $MATRIX_DIR, or ./.matrix]",
)
common = options(
    dir_option,
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line."),
)
quiet_option = click.option("--quiet", is_flag=True, help="Print only failures.")
stderr_option = click.option(
    "--stderr", is_flag=True, help="Standard error instead of standard output."
)
queue_option = click.option(
    "--queue",
    is_flag=True,
    help="Store it even with no cluster up, for `matrix work` or a policy. Nothing runs here.",
)
idle_option = click.option(
    "--idle",
    type=POSITIVE_DURATION,
    default="60s",
    show_default=True,
    help="An allocation leaves when it has had nothing to run for this long.",
)

nodes_option = click.option(
    "--local-nodes",
    type=whole(1, 1024),
    metavar="N",
    help="Daemons to start on this machine.  [default: 1]",
)
cores_option = click.option(
    "--cores",
    type=whole(1, 65536),
    metavar="C",
    help="Cores of each node; may exceed the real count.",
)
pin_option = click.option("--no-pin", is_flag=True, help="Do not pin tasks to their cores.")
shape = options(nodes_option, cores_option, pin_option)


def ranks_options(ranks_type: click.ParamType[Any]) -> Decorator:
    return options(
        click.option(
            "--ranks", type=ranks_type, metavar="N", help="Ranks, wherever cores are free."
        ),
        click.option(
            "--launch",
            type=click.Choice(["rank", "node", "once"]),
            help="Start the command per rank, per node, or once with a host file.  "
            "[default: rank; once for mpirun, mpiexec and srun]",
        ),
    )


ranks = ranks_options(POSITIVE)


def html_option(text: str) -> Decorator:
    file = click.Path(dir_okay=False, readable=False, writable=True, path_type=Path)
    return click.option("--html", type=file, metavar="FILE", help=text)


def check_writable(html: Path | None, source: Path | None = None) -> None:
    """Refuses a bad `--html` before the work, which may be long. `source` is the input file."""
    if html is None:
        return
    if os.path.exists(html):
        if source is not None and os.path.isfile(source) and html.samefile(source):
            raise InputError(f"--html would overwrite the input, {source}.")
    elif not os.access(html.parent, os.W_OK):
        raise InputError(f"cannot write {html}: its directory is missing or read-only.")
