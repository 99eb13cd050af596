"""The types of options' values. The readers of units load only once such an option is given."""

import math
import re
from collections.abc import Callable
from typing import Any

import click

from matrix.model.errors import InputError
from matrix.model.resources import CORES, GPUS, MEMORY, Memory, is_auto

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


def _seconds(text: str) -> float:
    from matrix.formats.units import parse_duration

    return parse_duration(text)


def _bytes(text: str) -> int:
    from matrix.formats.units import parse_size

    return parse_size(text)


def _cpus(text: str) -> object:
    from matrix.formats.units import parse_cpus

    return parse_cpus(text)


def _gpus(text: str) -> object:
    from matrix.formats.units import parse_gpu_amount

    return parse_gpu_amount(text)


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
        if (value := _seconds(text + "s" * is_bare)) > most:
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


_parse_size = _positive(_bytes, 2**60)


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
DURATION = Parsed("duration", _seconds)
POSITIVE_DURATION = Parsed("duration", _positive(_seconds, 1e9))
SIZE = Parsed("size", _parse_size)
TASK_MEMORY = Parsed("size", _parse_task_memory)
NEW_LIMIT = Parsed("size", _parse_new_limit)
CPUS = Parsed("N", _cpus)
GPU_AMOUNT = Parsed("N", _gpus)
RESOURCE = Parsed("NAME=N", _parse_resource)
CORE_COUNT, GPU_COUNT = whole(1, 65536), whole(0, 1024)
"""Of one node."""
