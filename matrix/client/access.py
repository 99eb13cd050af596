"""Finds, starts and stops the cluster of a directory."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from matrix.client.session import NODE_S, Session, Stopped
from matrix.cluster.directory import POLL_S, STARTER, Directory, is_alive, living
from matrix.cluster.founding import Contended, found
from matrix.cluster.local import START_S, start_daemons
from matrix.cluster.machine import Shape
from matrix.daemon.epoch import Epoch
from matrix.model.errors import ClusterError
from matrix.model.requests import Inspect, Stop
from matrix.model.settings import ClusterSettings

STOP_S = 120.0


@dataclass(frozen=True)
class Startup:
    """How to start a cluster if none is up."""

    shape: Shape = field(default_factory=Shape)
    settings: ClusterSettings = field(default_factory=lambda: ClusterSettings(is_temporary=True))
    accept_loss: bool = False
    on_started: Callable[[list[int]], None] = lambda unfinished_jobs: None


@contextmanager
def attend(directory: Directory, startup: Startup | None = None) -> Iterator[Session | None]:
    """A session, or None if the cluster is down and there is no `startup`."""
    session = _attend(directory, startup)
    if session is None:
        yield None
        return
    with session:
        try:
            yield session
        finally:
            if session.leave():
                await_stop(session.epoch)


@contextmanager
def require(directory: Directory, startup: Startup | None = None) -> Iterator[Session]:
    with attend(directory, startup) as session:
        if session is None:
            raise ClusterError(f"no cluster is up in {directory.path}. Start one with `matrix up`.")
        yield session


def _attend(directory: Directory, startup: Startup | None) -> Session | None:
    """Goes round again when it meets a cluster that is starting or stopping."""
    deadline = time.monotonic() + START_S
    has_started = False
    while time.monotonic() < deadline:
        epoch = next(iter(directory.epochs()), None)
        if epoch is not None and (session := connect(directory, epoch)):
            try:
                session.attend()
                if has_started:
                    _await_leases(session)
            except BaseException as error:
                session.close()
                if not isinstance(error, Stopped):
                    raise
                await_stop(epoch)
            else:
                return session
        elif epoch is not None and STARTER in living(epoch) and is_alive(epoch):
            time.sleep(POLL_S)
        elif startup is None:
            return None
        elif has_started:
            raise ClusterError(
                f"the cluster stopped as it started: see the logs in {epoch and epoch.path}"
            )
        else:
            has_started = _start(directory, epoch, startup)
    raise ClusterError(f"the cluster in {directory.path} is taking too long to start")


def connect(directory: Directory, epoch: Epoch) -> Session | None:
    """None if the epoch has no running daemon, yet or any more."""
    alive = living(epoch)
    if not alive or (view := epoch.view()) is None:
        return None
    session = Session(directory, epoch, view)
    if any(beat.is_local for beat in alive.values()) or session.ask_nodes(Inspect(), NODE_S / 2):
        return session
    if is_alive(epoch):
        return session
    session.close()
    return None


def _start(directory: Directory, after: Epoch | None, startup: Startup) -> bool:
    nodes = startup.shape.divide()
    try:
        with found(
            directory, after, len(nodes), startup.settings, accept_loss=startup.accept_loss
        ) as founding:
            start_daemons(founding, nodes)
    except Contended:
        return False
    startup.on_started(founding.unfinished)
    return True


def _await_leases(session: Session) -> None:
    deadline = time.monotonic() + START_S
    while time.monotonic() < deadline:
        statuses = session.ask_nodes(Inspect())
        if sum(status.has_lease for status in statuses.values()) == len(session.view.members):
            return
        if not living(session.epoch):
            raise Stopped
        time.sleep(POLL_S)
    raise session.unreachable()


def stop(directory: Directory) -> bool:
    """Stop the cluster, and say whether one was up."""
    epoch = next(iter(directory.epochs()), None)
    if epoch is None or (session := connect(directory, epoch)) is None:
        return False
    with session:
        epoch.stop_file.touch()
        session.ask_nodes(Stop())
    await_stop(epoch)
    return True


def await_stop(epoch: Epoch) -> None:
    deadline = time.monotonic() + STOP_S
    while is_alive(epoch):
        if time.monotonic() > deadline:
            left = ", ".join(f"pid {beat.pid} on {beat.host}" for beat in living(epoch).values())
            raise ClusterError(f"these daemons have not stopped: {left}")
        time.sleep(POLL_S / 4)
    # A daemon says that it has stopped just before its process exits.
    deadline = time.monotonic() + 1.0
    daemons = [beat for name, beat in epoch.beats().items() if name != STARTER]
    while any(beat.process_exists for beat in daemons) and time.monotonic() < deadline:
        time.sleep(POLL_S / 4)
