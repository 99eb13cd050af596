"""The table of `matrix status`, which shrinks to fit a terminal."""

import os
from collections.abc import Iterator, Sequence
from typing import get_args

from matrix.cli.render.terminal import STDOUT, Row, line
from matrix.formats.tables import aligned
from matrix.formats.wording import abridged, age, printable, shortened
from matrix.model.states import State

PIPED_LETTERS = 100
"""Of a command, where there is no terminal to fit."""
_WANTED_LETTERS, _NAME_LETTERS = 24, 12
_BRIEF = {
    "WAITING": "WAIT",
    "RUNNING": "RUN",
    "SUCCEEDED": "OK",
    "FAILED": "FAIL",
    "CANCELLED": "CANC",
    "SKIPPED": "SKIP",
}

_Columns = dict[str, list[str]]
"""By heading."""


def show_jobs(jobs: Sequence[Row], now: float) -> None:
    if jobs:
        line("\n".join(job_lines(jobs, now, _terminal_width() if os.isatty(STDOUT) else None)))


def _terminal_width() -> int:
    import shutil

    return shutil.get_terminal_size().columns


def job_lines(jobs: Sequence[Row], now: float, width: int | None) -> list[str]:
    """With no `width`, every column is there, so that a script may count them."""
    keys = ("job", "name", "total", *get_args(State))
    columns = {key.upper(): [_text(job[key]) for job in jobs] for key in keys}
    columns["AGE"] = [age(now - at) for job in jobs if isinstance(at := job["submitted"], float)]
    commands = ["COMMAND", *(_text(job["command"]) for job in jobs)]
    wanted = min(_WANTED_LETTERS, max(map(len, commands)))
    for layout in _layouts(columns):
        used = sum(max(map(len, [heading, *cells])) + 2 for heading, cells in layout.items())
        if (room := PIPED_LETTERS if width is None else width - used) >= wanted:
            break
    last = [shortened(command, max(room, len("COMMAND"))) for command in commands]
    return aligned(
        list(zip(*([name, *cells] for name, cells in layout.items()), last, strict=True))
    )


def _layouts(columns: _Columns) -> Iterator[_Columns]:
    """Each is narrower than the one before."""
    yield columns
    states = set(map(str.upper, get_args(State)))
    yield (columns := {k: v for k, v in columns.items() if k not in states or set(v) != {"0"}})
    yield (columns := {_BRIEF.get(heading, heading): cells for heading, cells in columns.items()})
    yield {**columns, "NAME": [abridged(name, _NAME_LETTERS) for name in columns["NAME"]]}


def _text(value: object) -> str:
    return "-" if value is None else printable(str(value)[:1000])
