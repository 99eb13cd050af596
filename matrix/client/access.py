"""Finds, starts or joins the cluster of a directory.

Most commands find it up and leave it so. What starts or stops nodes is imported where it is used.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from matrix.client.session import Session
from matrix.cluster.batch.detect import allocation_name
from matrix.cluster.diagnosis import Stopped, with_logged_errors
from matrix.cluster.directory import Directory
from matrix.cluster.liveness import POLL_S, START_S, Heartbeats, Patience, living, stays_silent
from matrix.daemon.epoch import Epoch
from matrix.model.errors import ClusterError
from matrix.model.records import Eligibility
from matrix.model.settings import Pilot
from zht.view import View

if TYPE_CHECKING:
    from matrix.client.startup import Startup


class NoCluster(ClusterError):
    """None is up, and the caller starts none."""


def goes_to_queue(directory: Directory) -> bool:
    """Whether a `run` or an executor leaves its tasks to the policies, and starts no cores."""
    has_own_nodes = allocation_name() is not None and not _is_in_task()
    return not has_own_nodes and directory.has_policy


@contextmanager
def open_session(
    directory: Directory,
    startup: "Startup | None" = None,
    *,
    read_only: bool = True,
    on_outlived: Callable[[Session], None] = lambda session: None,
) -> Iterator[Session | None]:
    """Yields a session, or None if the cluster is down and there is no `startup`.

    A temporary pilot stays until the block ends. If it stays even then, `on_outlived` is called.
    """
    session = _open(directory, startup, read_only=read_only and startup is None)
    if session is None:
        yield None
        return
    with session:
        try:
            yield session
        finally:
            if answer := session.leave():
                from matrix.client.shutdown import see_off

                see_off(session, is_last=answer is True)
            elif session.pilot and session.pilot.is_temporary:
                on_outlived(session)


@contextmanager
def require(
    directory: Directory,
    startup: "Startup | None" = None,
    *,
    queues: bool = False,
    on_outlived: Callable[[Session], None] = lambda session: None,
) -> Iterator[Session]:
    """As `open_session`, for a caller that changes jobs. Raises NoCluster if none is up.

    With `queues`, its jobs wait for nodes that can run them, and none that it starts does.
    """
    with open_session(directory, startup, read_only=False, on_outlived=on_outlived) as session:
        if session is None:
            raise NoCluster(f"no cluster is up in {directory.path}. Start one with `matrix up`.")
        if queues:
            refuse_other_release(session, "nothing can be queued in it")
            is_anchor = startup is not None and startup.is_anchor
            helpers = (session.pilot.name,) if session.pilot and is_anchor else ()
            session.eligibility = Eligibility(is_queued=True, helpers=helpers)
        elif session.has_our_format and (pilot := session.pilot):
            brings_nodes = startup is not None and startup.has_cores and not _is_in_task()
            if pilot.allocation and (pilot.is_temporary or brings_nodes):
                session.eligibility = Eligibility(owner=pilot.name)
        yield session


def refuse_other_release(session: Session, so: str) -> None:
    """Its daemons would drop fields of our records."""
    if not session.has_our_format:
        raise ClusterError(
            f"the cluster in {session.directory.path} was started by another release, so {so}. "
            "Run `matrix down`, and then `matrix up`."
        )


def is_in_task_of(directory: Directory) -> bool:
    return _is_in_task() and Directory.find().path == directory.path


def _is_in_task() -> bool:
    return "MATRIX_NODE" in os.environ


def _open(directory: Directory, startup: "Startup | None", *, read_only: bool) -> Session | None:
    """Tries again for as long as it finds a cluster that is starting or stopping."""
    patience = Patience(START_S)
    ours: Epoch | None = None
    accept_loss = startup is not None and startup.accept_loss
    while not patience.has_run_out():
        epoch = directory.newest()
        session = _connect_to_voter(directory, epoch) if epoch else None
        # A pass reads the heartbeats only once, as the bootstrap may finish while it decides.
        seen = living(epoch) if epoch and not session else {}
        view = epoch.view() if epoch and seen else None
        if epoch and view:
            session = _connect(directory, epoch, view, seen, accept_loss)
        if epoch and session:
            with ExitStack() as on_failure:
                on_failure.callback(session.close)
                if _enter(session, startup, read_only=read_only, is_ours=epoch == ours):
                    on_failure.pop_all()
                    return session
        elif epoch and not view and not stays_silent(epoch, seen):
            time.sleep(POLL_S)
        elif epoch != directory.newest():
            continue  # The epoch looked dead because the next epoch had deleted it.
        elif startup is None:
            return None
        elif epoch and epoch == ours and not _has_stopped_cleanly(epoch):
            raise ClusterError(with_logged_errors("the cluster stopped as it started.", epoch))
        else:
            from matrix.client.own_nodes import start_cluster

            if ours := start_cluster(directory, epoch, seen, startup):
                patience = Patience(START_S)
    raise ClusterError(f"the cluster in {directory.path} is taking too long to start")


def connect(directory: Directory, epoch: Epoch) -> Session | None:
    """A session that keeps no cluster up. None if the epoch has no running daemon."""
    if session := _connect_to_voter(directory, epoch):
        return session
    seen = living(epoch)
    view = epoch.view() if seen else None
    return _connect(directory, epoch, view, seen) if view else None


def _connect_to_voter(directory: Directory, epoch: Epoch) -> Session | None:
    """The usual case, which reads one heartbeat and not every node's. None proves nothing."""
    if (view := epoch.view()) is None:
        return None
    heartbeats = filter(None, map(epoch.heartbeat, view.voters))
    if (alive := next((one for one in heartbeats if one.may_be_alive), None)) is None:
        return None
    with ExitStack() as on_failure:
        session = on_failure.enter_context(Session(directory, epoch, view))
        if not (alive.is_local or session.hears_from(view.voters)):
            return None
        _accept(session, view)
        on_failure.pop_all()
        return session


def _connect(
    directory: Directory, epoch: Epoch, view: View, seen: Heartbeats, accept_loss: bool = False
) -> Session | None:
    with ExitStack() as on_failure:
        session = on_failure.enter_context(Session(directory, epoch, view))
        is_local = any(heartbeat.is_local for heartbeat in seen.values())
        if not (is_local or session.hears_from(view.by_name)):
            if epoch.private_parts():
                _refuse_copy(session)  # It would fetch the original's parts, and delete them.
            # Nodes whose file system hangs write no heartbeats, so one lost answer is no proof.
            is_silent = stays_silent(epoch, seen, accept_loss=accept_loss)
            if is_silent and not (living(epoch) and session.hears_from(view.by_name)):
                return None
        _accept(session, view)
        on_failure.pop_all()
        return session


def _accept(session: Session, view: View) -> None:
    """`view` is the directory's, and the cluster has turned out to be up."""
    _refuse_copy(session)
    if session.view != view and session.epoch.private_parts():
        session.epoch.publish(session.view)  # Nodes with a private part cannot write here.


def _refuse_copy(session: Session) -> None:
    """A copy has the original's key and addresses, so commands on it would act on the original."""
    if original := session.epoch.copied_from(session.settings):
        raise ClusterError(
            f"{session.directory.path} is a copy of {original}, made while its cluster was up. "
            f"Use --dir {original}; for a sound copy, run `matrix down` there and copy it again."
        )


def _enter(session: Session, startup: "Startup | None", *, read_only: bool, is_ours: bool) -> bool:
    """Announce the client, and start its nodes if it lacks any. False: it must connect anew."""
    epoch, settings = session.epoch, session.settings
    if settings.is_brief and not (startup and startup.settings.is_brief):
        from matrix.client.stopping import await_brief

        await_brief(epoch)  # If we stayed, we would keep allocations from starting theirs.
        return False
    if epoch.is_ordered_to_stop():
        from matrix.client.stopping import await_stop

        await_stop(epoch)
        return False
    if not (read_only or session.has_our_format):
        refuse_other_allocation(epoch, wants_nodes=bool(startup and startup.uses_allocation))
    if read_only:
        session.only_watch()
    has_own = is_ours and startup is not None and startup.always_joins
    session.pilot = settings.first_pilot if has_own else pilot_here(session)
    try:
        session.announce_presence()
        if is_ours:
            from matrix.client.own_nodes import await_leases

            await_leases(session, session.nodes_of(settings.first_pilot))
        elif startup is not None and _lacks_nodes(session, startup):
            _join(session, startup)
    except Stopped:
        time.sleep(POLL_S)  # The cluster is stopping, or our pilot is leaving or starting.
        return False
    return True


def pilot_here(session: Session) -> Pilot | None:
    ours = allocation_name()
    found = (one.pilot for one in session.pilots.values() if one.pilot.allocation == ours)
    return next(found, None) if ours else None


def _lacks_nodes(session: Session, startup: "Startup") -> bool:
    if startup.settings.idle_s is not None and session.pilot and startup.uses_allocation:
        raise ClusterError(
            f"{session.pilot.allocation} has nodes in the cluster already. Start `matrix work` "
            "once, and without srun: it takes all the nodes of its allocation."
        )
    if startup.always_joins:
        return True
    if session.pilot or not (startup.has_cores and allocation_name()) or _is_in_task():
        return False
    has_allocation = any(one.pilot.allocation for one in session.pilots.values())
    return startup.uses_allocation or (has_allocation and not startup.shape.hosts)


def _join(session: Session, startup: "Startup") -> None:
    """Raises Stopped if the caller must connect anew."""
    from matrix.client.own_nodes import join_cluster
    from matrix.cluster.bootstrap.join import sole_starter
    from matrix.cluster.bootstrap.new_epoch import Contended

    refuse_other_release(session, "no node of this one can join it")
    epoch = session.epoch
    try:
        with sole_starter(epoch, allocation_name() if startup.has_cores else None):
            session.refresh_view()
            if not session.pilot and pilot_here(session):
                raise Contended
            join_cluster(session, startup)
    except Contended as error:
        raise Stopped from error
    except (ClusterError, OSError) as error:
        if epoch.is_superseded() or epoch.is_ordered_to_stop():
            raise Stopped from error
        raise


def refuse_other_allocation(epoch: Epoch, *, wants_nodes: bool) -> None:
    """Refuse a cluster whose first pilot is another allocation's.

    `wants_nodes`: the caller would have started a cluster on its own allocation's nodes.
    """
    ours, theirs = allocation_name(), epoch.settings().allocation
    if ours and ours != theirs and (theirs or wants_nodes):
        raise in_use(epoch, theirs or "a cluster that was started outside any allocation")


def in_use(epoch: Epoch, user: str) -> ClusterError:
    return ClusterError(
        f"{epoch.cluster_dir} is in use by {user}, and this is {allocation_name()}.\n"
        "Wait for that to end, or give this allocation a directory of its own with --dir."
    )


def _has_stopped_cleanly(epoch: Epoch) -> bool:
    """Whether the cluster stopped as it was meant to, and not on an error.

    Another client may come, run its job and leave before the cluster's starter announces itself.
    """
    has_stopped = all(heartbeat.has_stopped for heartbeat in epoch.heartbeats().values())
    settings = epoch.settings()
    is_meant = settings.is_temporary or settings.idle_s is not None or epoch.was_cut_off()
    return is_meant and has_stopped and not epoch.logged_errors()
