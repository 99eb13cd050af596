"""The options by which `update` and `retry` give tasks other limits."""

import click

from matrix.cli.options import common as o

limit_options = o.options(
    click.option("--mem", type=o.NEW_LIMIT, help="The new memory per rank, as in 8G."),
    click.option("--timeout", type=o.POSITIVE_DURATION, help="The new time per attempt, as in 2h."),
)
