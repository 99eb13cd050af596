"""The options of the commands that start nodes: `up`, `work` and `node`."""

from pathlib import Path

import click

from matrix.cli.options import common as o
from matrix.cli.options import values as v
from matrix.cli.options.shape import (
    cores_option,
    pin_option,
)
from matrix.cluster.bootstrap.shape import Shape
from matrix.model.errors import InputError
from matrix.model.settings import ClusterSettings

node_options = o.options(
    cores_option,
    click.option("--mem", type=v.SIZE, help="Memory of each node."),
    click.option("--gpus", type=v.GPU_COUNT, metavar="G", help="GPUs of each node."),
    click.option(
        "--resource", type=v.RESOURCE, multiple=True, help="A named resource of each node."
    ),
    pin_option,
    click.option(
        "--listen",
        metavar="WHERE",
        help="The IPv4 address, interface or network on which nodes listen.  "
        "[default: loopback on one machine, and elsewhere an address that works]",
    ),
)


def shape_of(
    cores: int | None,
    mem: int | None,
    gpus: int | None,
    resource: tuple[tuple[str, int], ...],
    no_pin: bool,
    listen: str | None,
) -> Shape:
    if listen in ("*", "0.0.0.0"):
        raise InputError("--listen takes the one address at which other nodes reach this host.")
    return Shape(None, cores, mem, gpus, dict(resource), not no_pin, listen)


life_options = o.options(
    click.option(
        "--margin",
        type=v.DURATION,
        help="Leave this long before the allocation ends.  "
        "[default: 60s, or a quarter of it if less]",
    ),
    click.option(
        "--stores",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="DIR",
        help="Keep each running node's store in this directory of its own disk.",
    ),
    click.option(
        "--lease",
        type=v.POSITIVE_DURATION,
        default="5s",
        show_default=True,
        help="How long a node may go unheard.",
    ),
)


def settings_from(lease: float, stores: Path | None) -> ClusterSettings:
    if lease < 0.5:
        raise InputError("--lease must be at least 0.5s.")
    return ClusterSettings(lease_s=lease, stores=str(stores.absolute()) if stores else None)


def ignored_on_joining() -> list[str]:
    """The typed options that only the start of a cluster can set."""
    whole = ("--lease", "--stores", "--neighbours", "--triples", "--accept-loss")
    return [flag for flag in o.typed() if flag in whole]
