"""Options that several commands share, and the types of their values."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click

from matrix.cluster.directory import Directory
from matrix.formats.units import parse_duration, parse_size
from matrix.model.errors import InputError
from matrix.model.resources import CORES, GPUS, MEMORY

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

MAX_COUNT = 2**31 - 1
POSITIVE = click.IntRange(1, MAX_COUNT)
COUNT = click.IntRange(0, MAX_COUNT)
INDEX = click.IntRange(0)


class Parsed(click.ParamType[Any]):
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except InputError as error:
            self.fail(str(error), param, ctx)


def _positive(parse: Callable[[str], float], limit: float) -> Callable[[str], float]:
    def parse_positive(text: str) -> float:
        if not 0 < (value := parse(text)) < limit:
            raise InputError(f"{text!r} is {'too large' if value else 'zero'}.")
        return value

    return parse_positive


def _parse_resource(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"([A-Za-z][\w.-]*)=([1-9][0-9]{0,8})", text.strip())
    if match is None:
        raise InputError(f"{text!r} is not NAME=N, as in licence=2.")
    if (name := match[1].lower()) in (CORES, MEMORY, GPUS):
        raise InputError(f"{name} has an option of its own.")
    return name, int(match[2])


DURATION = Parsed("duration", parse_duration)
POSITIVE_DURATION = Parsed("duration", _positive(parse_duration, 1e9))
SIZE = Parsed("size", _positive(parse_size, 2**60))
RESOURCE = Parsed("NAME=N", _parse_resource)


def options(*decorators: Decorator) -> Decorator:
    return lambda function: functools.reduce(lambda f, add: add(f), reversed(decorators), function)


def dir_option(*, expose_value: bool = True) -> Decorator:
    def find(context: click.Context, _: click.Parameter, given: str | None) -> Directory:
        """It may stand before the command's name or after it."""
        context.meta["dir"] = given or context.meta.get("dir")
        return Directory.find(context.meta["dir"])

    return click.option(
        "--dir",
        "directory",
        type=click.Path(file_okay=False),
        metavar="DIR",
        callback=find,
        expose_value=expose_value,
        help="The cluster directory.  [default: $MATRIX_DIR, or ./.matrix]",
    )


common = options(
    dir_option(),
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line."),
)

nodes_option = click.option(
    "--local-nodes",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Daemons to start on this machine.  [default: 1]",
)
cores_option = click.option(
    "--cores",
    type=click.IntRange(1, 65536),
    metavar="C",
    help="Cores of each node; may exceed the real count.",
)
pin_option = click.option("--no-pin", is_flag=True, help="Do not pin tasks to their cores.")
shape = options(nodes_option, cores_option, pin_option)

ranks = options(
    click.option("--ranks", type=POSITIVE, metavar="N", help="Ranks, wherever cores are free."),
    click.option(
        "--launch",
        type=click.Choice(["rank", "node", "once"]),
        help="Start the command per rank, per node, or once with a host file.  "
        "[default: rank; once for mpirun and mpiexec]",
    ),
)
