"""Starts a pilot's daemons as newcomers to a cluster that is up."""

import itertools
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from msgspec import Raw, json, structs

from matrix.cluster.bootstrap.network import address_towards
from matrix.cluster.bootstrap.new_epoch import Contended, starter_heartbeat
from matrix.cluster.bootstrap.process import NodeHost
from matrix.cluster.bootstrap.shape import Shape
from matrix.cluster.bootstrap.start import Plan, greeted, send_view
from matrix.daemon.addresses import is_loopback
from matrix.daemon.clock import ClusterClock
from matrix.daemon.epoch import STARTER, Epoch
from matrix.daemon.files import names_in, scratch_for
from matrix.daemon.handshake import NodeSetup
from matrix.daemon.heartbeat import Heartbeat
from matrix.model.errors import ClusterError
from matrix.model.settings import Pilot
from matrix.peers import pilot_of, settings_of
from zht.effects import Timing
from zht.view import Member, View


def unused_names(epoch: Epoch) -> Iterator[str]:
    """Names for nodes that join. A node's log file reserves its name, and outlives its store."""
    taken = set(names_in(epoch.path))
    for number in itertools.count():
        if (log := epoch.log(name := f"n{number}")).name not in taken:
            try:
                log.touch(exist_ok=False)
            except FileExistsError:
                continue
            yield name


@contextmanager
def sole_starter(epoch: Epoch, allocation: str | None) -> Iterator[None]:
    """Raises Contended if another command of the allocation's script is starting its nodes."""
    if allocation is None:
        yield
        return
    path = epoch.path / (re.sub(r"\W", "-", allocation) + ".joining")
    with scratch_for(path) as scratch:
        scratch.write_bytes(json.encode(Heartbeat.of_this_process()))
        try:
            os.link(scratch, path)
        except FileExistsError:
            with suppress(FileNotFoundError):
                other = json.decode(path.read_bytes(), type=Heartbeat)
                if not (other.is_local and other.may_be_alive):
                    path.unlink()
            raise Contended from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def join_daemons(
    epoch: Epoch,
    view: View,
    pilot: Pilot,
    hosts: Mapping[str, NodeHost],
    shape: Shape,
    clock: ClusterClock,
) -> list[str]:
    """Returns when each daemon has `view`, from which it asks to be admitted. Returns notes."""
    settings, notes = epoch.settings(), list[str]()
    near = settings_of(view.members[0]).listen
    if not shape.listen and next(iter(hosts.values())).start_method == "local":
        shape = replace(shape, listen=address_towards(near))
    beside = [
        settings_of(member)
        for member in view.members
        if member.host == socket.gethostname()
        and pilot_of(member, settings).allocation == pilot.allocation
    ]
    starter = f"{STARTER}-{next(iter(hosts))}"
    try:
        with (
            starter_heartbeat(epoch, starter, Timing(settings.lease_s).ping_s),
            greeted(epoch, starter, hosts, shape, clock, notes, near, beside) as (daemons, plan),
        ):
            _refuse_apart(epoch, view, plan)
            setups = {
                name: NodeSetup(structs.replace(setup.settings, pilot=pilot))
                for name, setup in plan.setups.items()
            }
            daemons.ask(lambda one: one.channel.send(setups[one.name]))
            daemons.ask(lambda one: one.channel.receive(Member))
            daemons.ask(partial(send_view, Raw(json.encode(view))))
    finally:
        epoch.heartbeat_file(starter).unlink(missing_ok=True)
    return notes


def _refuse_apart(epoch: Epoch, view: View, plan: Plan) -> None:
    secluded = {member.host for member in view.members if is_loopback(settings_of(member).listen)}
    for name, setup in plan.setups.items():
        host = plan.hellos[name].machine.host
        if setup.part is not None:
            raise ClusterError(f"{host} does not see {epoch.cluster_dir}, so it cannot join.")
        if others := secluded - {host}:
            raise ClusterError(
                f"{host} cannot join the cluster in {epoch.cluster_dir}, which listens only to "
                f"{min(others)}. Start that one with --listen, or use another --dir."
            )
