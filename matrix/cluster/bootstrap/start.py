"""Starts an epoch's daemons, on this machine or on others."""

import itertools
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from msgspec import structs

from matrix.cluster.bootstrap.daemons import StartingDaemon, StartingDaemons, assemble
from matrix.cluster.bootstrap.new_epoch import NewEpoch
from matrix.cluster.bootstrap.process import Host, Launch, python
from matrix.cluster.bootstrap.shape import Shape
from matrix.cluster.recovery import private_parts
from matrix.daemon.epoch import Epoch, PrivatePart
from matrix.daemon.handshake import ChannelClosed, Greeting, Hello, Orders, Search
from matrix.launcher.slurm.daemon_step import job_variables
from matrix.model.errors import ClusterError, InputError
from matrix.model.resources import Demand
from zht.view import Member, View

if TYPE_CHECKING:
    from matrix.cluster.batch.allocation import Allocation

_Plan = tuple[dict[str, Orders], dict[str, Hello]]
"""Both by node."""


def spreads(shape: Shape) -> bool:
    """Whether it takes an allocation's nodes. A task's own cluster stays where the task is."""
    return not (shape.nodes or shape.hosts or "MATRIX_NODE" in os.environ)


def choose_hosts(shape: Shape, allocation: "Allocation | None") -> list[Host]:
    """One for each node."""
    wanted = shape.triples.nodes if shape.triples else shape.nodes
    if shape.hosts:
        hosts = [Host(name, "ssh") for name in shape.hosts]
    elif allocation and spreads(shape):
        hosts = allocation.usable_hosts()
    else:
        here = Host(socket.gethostname(), "local", allocation.grant_here() if allocation else None)
        hosts = [here] * (wanted or 1)
    if wanted and wanted > len(hosts):
        raise InputError(f"--triples asks for {wanted} nodes, and there are {len(hosts)}.")
    return hosts[:wanted]


def start_daemons(new_epoch: NewEpoch, shape: Shape, hosts: Sequence[Host]) -> list[str]:
    """Returns notes on what the nodes could not take of the allocation.

    If it fails or is interrupted, nothing stays on any host that can be reached.
    """
    epoch, named = new_epoch.epoch, dict(zip(new_epoch.names, hosts, strict=True))
    is_near = hosts[0].launcher == "local"
    try:
        with ExitStack() as tidy:
            if is_near:
                recruits = _recruit_here(epoch, named)
            else:
                from matrix.cluster.bootstrap import remote

                recruits = remote.recruit(epoch, named, tidy)
            with assemble(recruits, len(hosts)) as daemons:
                plan = _plan_near(shape, daemons) if is_near else _plan_far(epoch, shape, daemons)
                _found(new_epoch, shape, daemons, *plan)
    except BaseException:
        epoch.order_stop()  # Some may have their view already.
        with suppress(ClusterError, OSError):
            private_parts.gather(epoch)
        raise
    return [] if is_near else _missing_gpus(named, plan[1])


def _missing_gpus(hosts: Mapping[str, Host], hellos: Mapping[str, Hello]) -> list[str]:
    short = [
        f"{found} of {host.grant.gpus} on {host.name}"
        for name, host in hosts.items()
        if host.grant and (found := len(hellos[name].machine.gpu_ids)) < (host.grant.gpus or 0)
    ]
    some = ", ".join(short[:5]) + ", ..." * (len(short) > 5)
    return [f"the nodes see only some of the allocation's GPUs: {some}"] if short else []


def _recruit_here(epoch: Epoch, hosts: Mapping[str, Host]) -> Iterator[StartingDaemon]:
    for name, host in hosts.items():
        command = python("matrix.daemon", epoch.path, "streams", name)
        launch = Launch(command, epoch.log(name), has_streams=True)
        yield StartingDaemon(name, host, launch, launch.line())


def _plan_near(shape: Shape, daemons: StartingDaemons) -> _Plan:
    """They divide this machine."""
    if shape.listen:
        from matrix.cluster.bootstrap.network import local_address

        shape = replace(shape, listen=local_address(shape.listen))
    hellos = daemons.ask(partial(_greet, None))
    nodes = replace(shape, nodes=len(hellos)).divide(
        machine=hellos[daemons.recruits[0].name].machine
    )
    return dict(zip(hellos, map(Orders, nodes), strict=True)), hellos


def _plan_far(epoch: Epoch, shape: Shape, daemons: StartingDaemons) -> _Plan:
    """Each has a machine to itself, needs an address, and may not see the cluster directory."""
    from matrix.cluster.bootstrap.network import choose_addresses

    token = os.urandom(6).hex()
    mark = epoch.path / f"{token}.mark"
    mark.touch()
    hellos = daemons.ask(partial(_greet, Search(mark.name, shape.listen)))
    mark.unlink()
    orders = {}
    for name, address in choose_addresses(daemons, hellos).items():
        [node] = replace(shape, listen=address).divide(machine=hellos[name].machine)
        part = epoch.cluster_dir / f"part-{token}-{name}"
        orders[name] = Orders(node, None if hellos[name].sees_mark else str(part))
    return orders, hellos


def _greet(search: Search | None, recruit: StartingDaemon) -> Hello:
    """Its machine is what the allocation grants of it."""
    recruit.line.send(Greeting(recruit.name, job_variables(), search))
    hello, grant = recruit.line.receive(Hello), recruit.host.grant
    return structs.replace(hello, machine=grant.limit(hello.machine)) if grant else hello


def _found(
    new_epoch: NewEpoch,
    shape: Shape,
    daemons: StartingDaemons,
    orders: Mapping[str, Orders],
    hellos: Mapping[str, Hello],
) -> None:
    nodes = [each.settings for each in orders.values()]
    process = shape.triples.process(nodes) if shape.triples else Demand()
    new_epoch.inherit({name: hello.machine.host for name, hello in hellos.items()}, process)
    # Copying a store takes as long as it takes, and ssh notices a host that has died.
    daemons.ask(lambda one: _instruct(new_epoch.epoch, one, orders[one.name]), within_s=None)
    members = daemons.ask(lambda one: one.line.receive(Member))
    daemons.ask(partial(_admit, new_epoch.complete(list(members.values()))))


def _instruct(epoch: Epoch, recruit: StartingDaemon, orders: Orders) -> None:
    recruit.line.send(orders)
    if orders.part is not None:
        private_parts.send_away(
            epoch, recruit.name, PrivatePart(recruit.host.name, orders.part), recruit.line
        )


def _admit(view: View, recruit: StartingDaemon) -> None:
    with suppress(ChannelClosed):  # One that has died since is a lost node like any other.
        recruit.line.send(view)
        recruit.line.receive(type(None))


def unused_name(epoch: Epoch) -> str:
    """A name for a node that joins. Its log reserves it, and outlives its store."""
    for number in itertools.count():
        try:
            epoch.log(name := f"n{number}").touch(exist_ok=False)
        except FileExistsError:
            continue
        break
    return name
