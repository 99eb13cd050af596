"""The options by which `update` and `retry` give tasks other limits."""

import click

from matrix.cli.options import common as o
from matrix.cli.options import values as v

limit_options = o.options(
    click.option("--mem", type=v.NEW_LIMIT, help="The new memory per rank, as in 8G."),
    click.option("--timeout", type=v.POSITIVE_DURATION, help="The new time per attempt, as in 2h."),
)
