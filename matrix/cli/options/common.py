"""Options and arguments that most commands share."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from matrix.cluster.directory import Directory
from matrix.model.errors import ClusterError, InputError

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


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


def find_directory(given: str | None) -> Directory:
    """--dir may stand before the command's name or after it."""
    context = click.get_current_context()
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


def job_argument() -> Decorator:
    return click.argument("job", shell_complete=_complete_job)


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
    callback=lambda _, __, given: find_directory(given),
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
