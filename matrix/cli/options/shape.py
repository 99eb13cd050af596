"""The options that say how many nodes and cores a cluster has, or how many ranks a task."""

from typing import Any

import click

from matrix.cli.options import common as o
from matrix.cli.options import values as v

idle_option = click.option(
    "--idle",
    type=v.POSITIVE_DURATION,
    default="60s",
    show_default=True,
    help="An allocation leaves when it has had nothing to run for this long.",
)
nodes_option = click.option(
    "--local-nodes",
    type=v.whole(1, 1024),
    metavar="N",
    help="Daemons to start on this machine.  [default: 1]",
)
cores_option = click.option(
    "--cores",
    type=v.CORE_COUNT,
    metavar="C",
    help="Cores of each node; may exceed the real count.",
)
pin_option = click.option("--no-pin", is_flag=True, help="Do not pin tasks to their cores.")
shape_options = o.options(nodes_option, cores_option, pin_option)


def ranks_options(ranks_type: click.ParamType[Any]) -> o.Decorator:
    return o.options(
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
