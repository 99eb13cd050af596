"""`--html`, which `report`, `plan` and `simulate` share."""

import os
from pathlib import Path

import click

from matrix.cli.options.common import Decorator
from matrix.model.errors import InputError


def html_option(text: str) -> Decorator:
    file = click.Path(dir_okay=False, readable=False, writable=True, path_type=Path)
    return click.option("--html", type=file, metavar="FILE", help=text)


def check_writable(html: Path | None, source: Path | None = None) -> None:
    """Before the work, which may be long. `source` is the file that the command reads."""
    if html is None:
        return
    if os.path.exists(html):
        if source is not None and os.path.isfile(source) and html.samefile(source):
            raise InputError(f"--html would overwrite the input, {source}.")
    elif not os.access(html.parent, os.W_OK):
        raise InputError(f"cannot write {html}: its directory is missing or read-only.")
