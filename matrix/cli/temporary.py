"""The cluster for a command that starts one if none is up."""

from collections.abc import Iterator
from contextlib import contextmanager

from matrix.cli.out_of_time import terminable, until_cut_off
from matrix.cli.render.terminal import listed, say
from matrix.client import access
from matrix.client.session import Session
from matrix.cluster.bootstrap.shape import Shape
from matrix.cluster.directory import Directory
from matrix.formats.wording import plural
from matrix.model.resources import CORES, GPUS, Amount
from matrix.peers import settings_of
from zht.view import View


@contextmanager
def any_cluster(
    directory: Directory, local_nodes: int | None, cores: int | None, no_pin: bool
) -> Iterator[tuple[Session, list[int]]]:
    """A session, and the unfinished jobs that are paused if the cluster was started for it."""
    started: list[list[int]] = []
    shape = Shape(local_nodes, cores, pin=not no_pin)
    startup = access.Startup(shape, on_started=started.append, say=say)
    with terminable(), access.require(directory, startup) as session, until_cut_off(session):
        given = {"--local-nodes": local_nodes, "--cores": cores, "--no-pin": no_pin}
        if not started and (ignored := [flag for flag, value in given.items() if value]):
            say(
                f"{' and '.join(ignored)} {'are' if ignored[1:] else 'is'} ignored: "
                f"a cluster is already up, with {size_of(session.view)}"
            )
        yield session, started[0] if started else []


def mention_paused(jobs: list[int]) -> None:
    if jobs:
        say(f"unfinished jobs stay paused until `matrix up`: {listed(jobs)}")


def size_of(view: View) -> str:
    total = sum((settings_of(member).capacity for member in view.members), Amount())
    size = f"{plural(len(view.members), 'node')}, {plural(total[CORES], 'core')}"
    return f"{size}, {plural(total[GPUS], 'GPU')}" if total[GPUS] else size
