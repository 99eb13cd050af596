"""Connects a command to the running cluster, or starts temporary nodes for it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from matrix.cli.out_of_time import out_of_time_on_sigterm, out_of_time_on_stop
from matrix.cli.render.terminal import say
from matrix.client import access
from matrix.client.query.jobs import unfinished_jobs
from matrix.client.session import Session
from matrix.client.startup import Startup
from matrix.cluster.bootstrap.shape import Shape
from matrix.cluster.directory import Directory
from matrix.formats.wording import listed, plural
from matrix.model.errors import ClusterError
from matrix.model.requests import CATALOGUE, GetFollowedJobs
from matrix.model.resources import CORES, GPUS, Amount
from matrix.peers import settings_of
from zht.view import View


@contextmanager
def connect_or_start(
    directory: Directory, local_nodes: int | None, cores: int | None, no_pin: bool
) -> Iterator[tuple[Session, list[int]]]:
    """Yields a session, and the unfinished jobs that stay paused if this started the cluster."""
    started: list[list[int]] = []
    shape = Shape(local_nodes, cores, pin=not no_pin)
    startup = Startup(shape, on_started=started.append, say=say)
    with (
        out_of_time_on_sigterm(),
        access.require(directory, startup, on_outlived=_mention_left) as session,
        out_of_time_on_stop(session),
    ):
        given = {"--local-nodes": local_nodes, "--cores": cores, "--no-pin": no_pin}
        if not started and (ignored := [flag for flag, value in given.items() if value]):
            say(
                f"{' and '.join(ignored)} {'are' if ignored[1:] else 'is'} ignored: "
                f"a cluster is already up, with {size_of(session.view)}"
            )
        yield session, started[0] if started else []


def _mention_left(session: Session) -> None:
    """The nodes stay for other jobs, but the batch system ends them with the script."""
    if (pilot := session.pilot) is None or pilot.allocation is None:
        return
    with suppress(ClusterError):
        followed, pilots = session.call(CATALOGUE, GetFollowedJobs()), session.pilots
        if jobs := [
            reader.id
            for reader in unfinished_jobs(session)
            if reader.job.eligibility.admits(pilot, reader.id, pilots)
            # Another `run` of the same script sees to its own job.
            and not (reader.id in followed and reader.job.eligibility.owner == pilot.name)
            and reader.id != session.owns
        ]:
            say(
                f"other jobs were submitted to these nodes, and are unfinished: {listed(jobs)}.\n"
                "They run until this allocation ends, and then stay queued. `matrix wait JOB` in "
                "its script waits for one, and `matrix work` in any allocation continues them."
            )


def mention_paused(jobs: list[int]) -> None:
    if jobs:
        say(f"unfinished jobs stay paused until `matrix up`: {listed(jobs)}")


def size_of(view: View) -> str:
    total = sum((settings_of(member).capacity for member in view.members), Amount())
    size = f"{plural(len(view.members), 'node')}, {plural(total[CORES], 'core')}"
    return f"{size}, {plural(total[GPUS], 'GPU')}" if total[GPUS] else size
