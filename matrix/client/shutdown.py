"""Stops a cluster, or the pilot of one allocation."""

from matrix.client.access import connect, in_use, pilot_here, refuse_other_allocation
from matrix.client.session import Session
from matrix.client.stopping import (
    await_departure,
    await_silence,
    await_stop,
    retire,
)
from matrix.cluster.batch.detect import allocation_name
from matrix.cluster.directory import Directory
from matrix.cluster.liveness import living, stays_silent
from matrix.cluster.space import keep_reserve
from matrix.daemon.epoch import Epoch
from matrix.model.node_requests import Stop
from matrix.model.settings import Pilot
from matrix.peers import pilot_of


def see_off(session: Session, *, is_last: bool) -> None:
    """After its client has left, a temporary pilot goes. With `is_last`, the whole cluster does."""
    # `matrix work` would take the order for the user's.
    if is_last and all(one.pilot.is_temporary for one in session.pilots.values()):
        session.epoch.order_stop()
        await_stop(session.epoch)
        keep_reserve(session.directory, session.epoch, session.view.by_name)
    elif session.pilot and session.pilot.is_temporary:
        await_departure(session, session.pilot)


def stop(directory: Directory) -> bool | Pilot:
    """Stop the cluster, also one that is only starting, and return whether there was one.

    In an allocation that shares the cluster with others, only its own pilot goes, and is returned.
    """
    epoch = directory.newest()
    if epoch is None or not living(epoch):
        return False
    if epoch.copied_from(epoch.settings()) and connect(directory, epoch) is None:
        return False
    if allocation_name() and (pilot := _retire_own(directory, epoch)):
        return pilot
    epoch.order_stop()
    if (view := epoch.view()) is None:
        await_stop(epoch)
        return True
    with Session(directory, epoch, view) as session:
        session.ask_nodes(Stop())
        await_stop(epoch)
        await_silence(session)
    keep_reserve(directory, epoch, view.by_name)
    return True


def _retire_own(directory: Directory, epoch: Epoch) -> Pilot | None:
    """Returns None if the whole cluster is this allocation's to stop."""
    if (view := epoch.view()) is None:
        if not stays_silent(epoch, living(epoch)):
            refuse_other_allocation(epoch, wants_nodes=False)
        return None
    with Session(directory, epoch, view) as session:
        own = pilot_here(session)
        others = [one.pilot for one in session.pilots.values() if one.pilot != own]
        users = [pilot.allocation for pilot in others if pilot.allocation]
        if not (others if own else users) or stays_silent(epoch, living(epoch)):
            return None
        if own is None:
            members = (*view.members, *(gone.member for gone in view.departed))
            pilots = (pilot_of(member, session.settings) for member in members)
            own = next((one for one in pilots if one.allocation == allocation_name()), None)
        if own is None:
            raise in_use(epoch, users[0])
        retire(session, own)
        return own
