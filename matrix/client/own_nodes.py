"""Starts a command's own nodes: as a new cluster, or as one more pilot of the one that is up."""

import dataclasses
import itertools
import os
import time
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from matrix.client.query.clock import boot_time_to_join
from matrix.client.session import Deadline, Session
from matrix.client.startup import Startup
from matrix.cluster.batch.detect import allocation_name
from matrix.cluster.bootstrap.clocks import choose_clock
from matrix.cluster.bootstrap.new_epoch import Contended, begin_epoch, refuse_part
from matrix.cluster.bootstrap.process import NodeHost
from matrix.cluster.bootstrap.start import choose_hosts, start_daemons
from matrix.cluster.directory import Directory
from matrix.cluster.liveness import POLL_S, START_S, Heartbeats
from matrix.daemon.clock import ClusterClock
from matrix.daemon.epoch import Epoch
from matrix.model.errors import ClusterError, OutOfTime
from matrix.model.node_requests import GetStatus
from matrix.model.settings import NO_EARLIER_JOB, ClusterSettings, pilot_name


class _Site(NamedTuple):
    settings: ClusterSettings
    hosts: list[NodeHost]


def start_cluster(
    directory: Directory, after: Epoch | None, silent: Heartbeats, startup: Startup
) -> Epoch | None:
    """Returns None if another process is starting one."""
    notes: list[str] = []
    clock = choose_clock(directory.bootstrapped(), notes.append)
    settings, hosts = _survey_site(startup, clock, notes)
    shape = startup.shape
    if hosts[0].start_method == "local" and not shape.listen and _expects_others(startup):
        from matrix.cluster.bootstrap.network import own_address

        shape = dataclasses.replace(shape, listen=own_address())
    try:
        with begin_epoch(
            directory, after, silent, len(hosts), settings, accept_loss=startup.accept_loss
        ) as new_epoch:
            startup.on_starting()
            notes += start_daemons(new_epoch, shape, hosts, clock)
    except Contended:
        return None
    for note in notes:
        startup.say(note)
    startup.on_started(new_epoch.unfinished)
    return new_epoch.epoch


def _expects_others(startup: Startup) -> bool:
    """Whether nodes on other hosts may want to join, which they could not on loopback."""
    is_allocation = startup.has_cores and allocation_name() and startup.uses_allocation
    return bool(is_allocation) or startup.always_joins


def join_cluster(session: Session, startup: Startup) -> None:
    """The session must be present, and not only watch, so that the cluster waits for the nodes."""
    from matrix.cluster.bootstrap.join import join_daemons, unused_names

    epoch, notes = session.epoch, list[str]()
    refuse_part(epoch)
    if not session.settings.is_shared:
        raise ClusterError(
            f"some nodes of the cluster in {epoch.cluster_dir} do not see that directory, so no "
            "allocation can join it. Give this one a directory of its own with --dir."
        )
    clock = ClusterClock(boot_time_to_join(session, notes.append))
    settings, hosts = _survey_site(startup, clock, notes)
    names = list(itertools.islice(unused_names(epoch), len(hosts)))
    session.pilot = replace(
        settings.first_pilot,
        name=pilot_name(epoch.number, names[0]),
        paused_below=NO_EARLIER_JOB if settings.is_temporary else 0,
    )
    session.announce_presence()
    startup.on_starting()
    named = dict(zip(names, hosts, strict=True))
    notes += join_daemons(epoch, session.view, session.pilot, named, startup.shape, clock)
    await_leases(session, names)
    for note in notes:
        startup.say(note)
    startup.on_started([])


def _survey_site(startup: Startup, clock: ClusterClock, notes: list[str]) -> _Site:
    settings, allocation = startup.settings, None
    began_at = clock.now
    if startup.has_cores and (name := allocation_name()):
        from matrix.cluster.batch.allocation import find_allocation

        allocation = find_allocation()
        walltime = (
            allocation.walltime(startup.margin_s, clock, notes.append) if allocation else None
        )
        if walltime and walltime.stops_at <= clock.now:
            raise OutOfTime(f"{name} is about to end, so no node is started in it.")
        if walltime and settings.idle_s is not None:  # The allocation is there for nothing else.
            began_at = walltime.stops_at - walltime.usable_s
        settings = replace(settings, allocation=name, walltime=walltime, began_at=began_at)
    hosts = choose_hosts(startup.shape, allocation)
    if hosts[0].start_method == "srun" and "SLURM_HET_SIZE" in os.environ:
        notes.append(
            f"{settings.allocation} is heterogeneous, and the cluster has only its first component"
        )
    return _Site(settings, hosts)


def await_leases(session: Session, nodes: Collection[str]) -> None:
    """Until each has a lease, or has come and gone."""
    deadline = Deadline(session, START_S)
    while True:
        view = session.view
        gone = {one.member.name for one in view.departed} - view.by_name.keys()
        awaited = set(nodes) - gone
        if not awaited <= view.by_name.keys():
            session.refresh_view()
        else:
            statuses = session.ask_nodes(GetStatus(), nodes=awaited).values()
            if sum(status.has_lease for status in statuses) == len(awaited):
                return
        deadline.check()
        time.sleep(POLL_S)
