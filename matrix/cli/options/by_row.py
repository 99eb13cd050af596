"""Options that take their value from each task's row, as in `--mem {mem}`."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import click

from matrix.client.submit.size_classes import SpecTable
from matrix.client.submit.submission import NamedSpec
from matrix.formats.chunking import with_specs
from matrix.model.errors import InputError
from matrix.model.job import MAX_ORDERED_TASKS, Chunk, JobSpec, Limits
from matrix.model.pattern import Pattern

Settings = Mapping[str, Any]
"""Values of options, by their names in `JobOptions`."""


class Unfilled(NamedTuple):
    """An option's value that has a placeholder."""

    text: str


class ByRow(click.ParamType[Any]):
    """The type of an option that takes a placeholder too."""

    def __init__(self, filled: click.ParamType[Any]) -> None:
        self.name, self.filled = filled.name, filled

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return Unfilled(value) if "{" in str(value) else self.filled.convert(value, param, ctx)


def converter() -> Callable[[str, object], Any]:
    """Returns a function that reads an option's value just as the command line does."""
    types = {one.name: one.type for one in click.get_current_context().command.params}

    @lru_cache(maxsize=1024, typed=True)
    def convert(key: str, value: object) -> Any:
        wanted = types[key]
        try:
            return (wanted.filled if isinstance(wanted, ByRow) else wanted).convert(
                value, None, None
            )
        except click.BadParameter as error:
            raise InputError(f"{key}: {error.message}") from None

    return convert


def add_task(
    table: SpecTable, key: object, settings: Settings, make: Callable[[], NamedSpec]
) -> tuple[int, Limits | None]:
    """As `SpecTable.add`, for tasks with equal keys whose specs differ only in these settings."""
    others = tuple(one for one in settings.items() if one[0] not in ("mem", "timeout"))
    is_auto = settings.get("mem") == "auto"
    limits = Limits(None if is_auto else settings.get("mem"), settings.get("timeout"))
    return table.add((key, others, is_auto), limits, make)


def with_own_resources(
    chunks: Iterable[Chunk],
    patterns: Mapping[str, Pattern],
    make: Callable[[Settings], JobSpec],
    name_of: Callable[[int], str],
) -> tuple[list[Chunk], list[NamedSpec]]:
    """Reads all the chunks, and gives each task the spec that its row asks for."""
    table, convert = SpecTable(), converter()

    def add(index: int, values: list[bytes]) -> tuple[int, Limits | None]:
        try:
            settings = {
                key: convert(key, os.fsdecode(pattern.fill(index, values)))
                for key, pattern in patterns.items()
            }
            return add_task(
                table, None, settings, lambda: NamedSpec(make(settings), name_of(index))
            )
        except InputError as error:
            raise InputError(f"{name_of(index)}: {error}") from None

    done, count = [], 0
    for chunk in chunks:
        if (count := count + len(chunk)) > MAX_ORDERED_TASKS:
            raise InputError(
                f"with resources for each task, a job holds at most {MAX_ORDERED_TASKS:,} tasks.\n"
                "Split it into several jobs."
            )
        done.append(with_specs(chunk, [add(*task) for task in chunk.tasks()]))
    return done, table.specs
