"""Starts an epoch's daemons, on this machine or on others."""

import itertools
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from msgspec import structs

from matrix.cluster import parts
from matrix.cluster.allocation import Allocation
from matrix.cluster.crew import Crew, Recruit, launch
from matrix.cluster.founding import Founding
from matrix.cluster.launchers import Host
from matrix.cluster.machine import Shape
from matrix.cluster.network import choose_addresses
from matrix.daemon.epoch import Epoch
from matrix.daemon.machine import Machine
from matrix.daemon.talk import Greeting, Hangup, Hello, Orders
from matrix.execution.steps import job_variables
from matrix.model.errors import ClusterError, InputError
from matrix.model.resources import Demand
from matrix.model.settings import NodeSettings
from zht.view import Member, View


def spreads(shape: Shape) -> bool:
    """Whether it takes an allocation's nodes. A task's own cluster stays where the task is."""
    return not (shape.nodes or shape.hosts or "MATRIX_NODE" in os.environ)


def choose_hosts(shape: Shape, allocation: Allocation | None) -> list[Host]:
    """One for each node."""
    wanted = shape.triples.nodes if shape.triples else shape.nodes
    if shape.hosts:
        hosts = [Host(name, "ssh") for name in shape.hosts]
    elif allocation and spreads(shape):
        hosts = allocation.hosts
    else:
        here = Host(socket.gethostname(), "local", allocation.grant_here() if allocation else None)
        hosts = [here] * (wanted or 1)
    if wanted and wanted > len(hosts):
        raise InputError(f"--triples asks for {wanted} nodes, and there are {len(hosts)}.")
    return hosts[:wanted]


def start_daemons(founding: Founding, shape: Shape, hosts: Sequence[Host]) -> None:
    try:
        with launch(founding.epoch, founding.names, hosts) as crew:
            _start(founding, shape, crew)
    except (ClusterError, OSError):
        with suppress(ClusterError):
            parts.gather(founding.epoch)
        raise


def _start(founding: Founding, shape: Shape, crew: Crew) -> None:
    epoch = founding.epoch
    is_near = crew.recruits[0].host.launcher == "local"
    token = os.urandom(6).hex()
    mark = epoch.path / f"{token}.mark"
    mark.touch()
    hellos = crew.ask(partial(_greet, Greeting(mark.name, is_near, shape.listen, job_variables())))
    mark.unlink()
    addresses = choose_addresses(crew, hellos, shape.listen, is_near=is_near)
    nodes = _divide(shape, crew, hellos, is_near=is_near)
    orders = {}
    for recruit, node in zip(crew.recruits, nodes, strict=True):
        name, part = recruit.name, None
        if not hellos[name].sees_mark:
            if recruit.host.launcher != "ssh":
                raise ClusterError(
                    f"node {recruit} does not see {epoch.cluster_dir}. The next allocation could "
                    "not continue its work: choose a --dir on a shared file system."
                )
            part = str(epoch.cluster_dir / f"part-{token}-{name}")
        orders[name] = Orders(structs.replace(node, listen=addresses[name]), part)
    process = shape.triples.process(nodes) if shape.triples else Demand()
    founding.inherit({name: hello.machine.host for name, hello in hellos.items()}, process)
    # Copying a store takes as long as it takes, and ssh notices a host that has died.
    crew.ask(lambda one: _instruct(epoch, one, orders[one.name]), within_s=None)
    view = founding.complete(list(crew.ask(lambda one: one.line.receive(Member)).values()))
    crew.ask(partial(_admit, view))


def _greet(greeting: Greeting, recruit: Recruit) -> Hello:
    recruit.line.send(greeting)
    return recruit.line.receive(Hello)


def _divide(
    shape: Shape, crew: Crew, hellos: dict[str, Hello], *, is_near: bool
) -> list[NodeSettings]:
    machines: list[Machine] = []
    for recruit in crew.recruits:
        machine, grant = hellos[recruit.name].machine, recruit.host.grant
        machines.append(grant.limit(machine) if grant else machine)
    if is_near:
        return replace(shape, nodes=len(machines)).divide(machine=machines[0])
    return [shape.divide(machine=machine)[0] for machine in machines]


def _instruct(epoch: Epoch, recruit: Recruit, orders: Orders) -> None:
    recruit.line.send(orders)
    if orders.part is not None:
        parts.send_away(epoch, recruit.name, recruit.host.name, orders.part, recruit.line)


def _admit(view: View, recruit: Recruit) -> None:
    with suppress(Hangup):  # One that has died since is a lost node like any other.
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
