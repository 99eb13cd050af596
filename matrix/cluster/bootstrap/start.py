"""Starts a pilot's daemons, on this machine or on others."""

import os
import socket
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Raw, json, structs

from matrix.cluster.bootstrap.clocks import HostClock, boot_times
from matrix.cluster.bootstrap.daemons import StartingDaemon, StartingDaemons, starting_daemons
from matrix.cluster.bootstrap.new_epoch import NewEpoch
from matrix.cluster.bootstrap.process import ChildProcess, NodeHost
from matrix.cluster.bootstrap.shape import Shape
from matrix.cluster.recovery import left_stores, private_parts
from matrix.daemon.clock import ClusterClock
from matrix.daemon.epoch import STARTER, Epoch, PrivatePart
from matrix.daemon.handshake import ChannelClosed, Greeting, Hello, NodeSetup, RemoteChecks
from matrix.daemon.interpreter import python
from matrix.formats.wording import first_few
from matrix.launcher.slurm.daemon_step import job_variables
from matrix.model.errors import ClusterError, InputError
from matrix.model.resources import Demand
from matrix.model.settings import NodeSettings
from zht.membership.leases import START_LEASES, STARTED_AT_ONCE
from zht.view import Member, View

if TYPE_CHECKING:
    from matrix.cluster.batch.allocation import Allocation


class Plan(NamedTuple):
    """Both by node."""

    setups: dict[str, NodeSetup]
    hellos: dict[str, Hello]


def uses_allocation(shape: Shape) -> bool:
    """Whether the cluster takes an allocation's nodes. One that a task starts stays on its host."""
    return not (shape.nodes or shape.hosts or "MATRIX_NODE" in os.environ)


def choose_hosts(shape: Shape, allocation: "Allocation | None") -> list[NodeHost]:
    """One host for each node."""
    wanted = shape.triples.nodes if shape.triples else shape.nodes
    if shape.hosts:
        hosts = [NodeHost(name, "ssh") for name in shape.hosts]
    elif allocation and uses_allocation(shape):
        hosts = allocation.usable_hosts()
    else:
        allotment = allocation.allotment_here() if allocation else None
        hosts = [NodeHost(socket.gethostname(), "local", allotment)] * (wanted or 1)
    if wanted and wanted > len(hosts):
        raise InputError(f"--triples asks for {wanted} nodes, and there are {len(hosts)}.")
    return hosts[:wanted]


def start_daemons(
    new_epoch: NewEpoch, shape: Shape, hosts: Sequence[NodeHost], clock: ClusterClock
) -> list[str]:
    """Returns notes for the user: on hosts' clocks, on stale stores, and on GPUs not taken.

    If the start fails or is interrupted, no daemon stays on any host that can be reached.
    """
    epoch, named = new_epoch.epoch, dict(zip(new_epoch.names, hosts, strict=True))
    notes: list[str] = []
    stale = left_stores.before(epoch)
    began = time.monotonic()
    try:
        with greeted(epoch, STARTER, named, shape, clock, notes) as (daemons, plan):
            loading_s = time.monotonic() - began if hosts[0].start_method == "local" else 0.0
            _bootstrap(new_epoch, shape, daemons, plan, loading_s)
    except BaseException:
        epoch.order_stop()  # Some daemons may have their view already.
        with suppress(ClusterError, OSError):
            private_parts.fetch_private_parts(epoch)
        raise
    return notes + left_stores.remove(stale)


@contextmanager
def greeted(
    epoch: Epoch,
    starter: str,
    hosts: Mapping[str, NodeHost],
    shape: Shape,
    clock: ClusterClock,
    notes: list[str],
    near: str | None = None,
    beside: Sequence[NodeSettings] = (),
) -> Iterator[tuple[StartingDaemons, Plan]]:
    """Spawn a daemon for each of `hosts`, and yield them as they wait for their setups.

    `near` is as for `choose_endpoints`, and `beside` as for `Shape.divide`.
    """
    with ExitStack() as cleanup:
        if is_local := next(iter(hosts.values())).start_method == "local":
            spawned = _spawn_local_daemons(epoch, hosts)
        else:
            from matrix.cluster.bootstrap import remote

            spawned = remote.spawn_daemons(epoch, starter, hosts, cleanup)
        with starting_daemons(spawned, len(hosts)) as daemons:
            if is_local:
                plan = _plan_local(shape, daemons, clock, beside)
            else:
                plan = _plan_remote(epoch, shape, daemons, clock, notes.append, near)
                notes += _missing_gpus(hosts, plan.hellos)
            yield daemons, plan


def _missing_gpus(hosts: Mapping[str, NodeHost], hellos: Mapping[str, Hello]) -> list[str]:
    short = [
        f"{found} of {host.allotment.gpus} on {host.name}"
        for name, host in hosts.items()
        if host.allotment
        and (found := len(hellos[name].machine.gpu_ids)) < (host.allotment.gpus or 0)
    ]
    some = first_few(short)
    return [f"the nodes see only some of the allocation's GPUs: {some}"] if short else []


def _spawn_local_daemons(epoch: Epoch, hosts: Mapping[str, NodeHost]) -> Iterator[StartingDaemon]:
    for name, host in hosts.items():
        command = python("matrix.daemon", epoch.path, "streams", name)
        process = ChildProcess(command, epoch.log(name), has_streams=True)
        yield StartingDaemon(name, host, process, process.channel())


def _plan_local(
    shape: Shape, daemons: StartingDaemons, clock: ClusterClock, beside: Sequence[NodeSettings]
) -> Plan:
    """The nodes divide this machine, and share its boot clock."""
    if shape.listen:
        from matrix.cluster.bootstrap.network import local_address

        shape = replace(shape, listen=local_address(shape.listen))
    hellos = daemons.ask(partial(_greet, None))
    machine = next(iter(hellos.values())).machine
    nodes = replace(shape, nodes=len(hellos)).divide(beside, machine)
    setups = (NodeSetup(structs.replace(node, boot_time=clock.boot_time)) for node in nodes)
    return Plan(dict(zip(hellos, setups, strict=True)), hellos)


def _plan_remote(
    epoch: Epoch,
    shape: Shape,
    daemons: StartingDaemons,
    clock: ClusterClock,
    say: Callable[[str], None],
    near: str | None,
) -> Plan:
    """Each node has its own machine and clock, needs an address, and may not see the directory."""
    from matrix.cluster.bootstrap.network import choose_endpoints
    from matrix.daemon.addresses import read_boot_clock

    token = os.urandom(6).hex()
    mark = epoch.path / f"{token}.mark"
    mark.touch()
    hellos = daemons.ask(partial(_greet, RemoteChecks(mark.name, shape.listen)))
    mark.unlink()
    endpoints = choose_endpoints(daemons, hellos, near)
    clocks = {}
    for daemon in daemons:
        read = partial(read_boot_clock, endpoints[daemon.name])
        clocks[daemon.name] = HostClock(daemon.host.name, hellos[daemon.name].own_boot_time, read)
    setups = {}
    for name, boot_time in boot_times(clock, clocks, say).items():
        cores = shape.cores or shape.host_cores.get(clocks[name].host)
        own = replace(shape, cores=cores, listen=endpoints[name].address)
        [node] = own.divide(machine=hellos[name].machine)
        node = structs.replace(node, boot_time=boot_time, reached_as=clocks[name].host)
        part = epoch.cluster_dir / f"part-{token}-{name}"
        setups[name] = NodeSetup(node, None if hellos[name].sees_mark else str(part))
    return Plan(setups, hellos)


def _greet(checks: RemoteChecks | None, daemon: StartingDaemon) -> Hello:
    """In the returned Hello, the machine is cut down to what the allocation has of it."""
    daemon.channel.send(Greeting(daemon.name, job_variables(), checks))
    hello, allotment = daemon.channel.receive(Hello), daemon.host.allotment
    return structs.replace(hello, machine=allotment.limit(hello.machine)) if allotment else hello


def _bootstrap(
    new_epoch: NewEpoch, shape: Shape, daemons: StartingDaemons, plan: Plan, loading_s: float
) -> None:
    """`loading_s` is how long the daemons took to load, if they share this machine, or else 0.

    Their launchers and connections take about as long again. All at once, those would leave the
    voters too small a share of the cores to grant leases, so the views are spread over that time.
    """
    setups, hellos = plan
    nodes = [each.settings for each in setups.values()]
    process = shape.triples.process(nodes) if shape.triples else Demand()
    private = [name for name, setup in setups.items() if setup.part is not None]
    hosts = {name: hello.machine.host for name, hello in hellos.items()}
    new_epoch.inherit(hosts, process, is_shared=not private)
    values = private_parts.deal_values(new_epoch.epoch, new_epoch.unfinished, private)
    # Copying a store takes as long as it takes, and ssh notices a host that has died.
    daemons.ask(partial(_send_setup, new_epoch.epoch, setups, values), within_s=None)
    members = daemons.ask(lambda one: one.channel.receive(Member))
    view = new_epoch.complete(list(members.values()))
    encoded = Raw(json.encode(view))
    views = {name: None if setup.part is None else encoded for name, setup in setups.items()}
    _send_views(daemons, view, views, min(loading_s, START_LEASES / 2 * new_epoch.lease_s))


def _send_views(
    daemons: StartingDaemons, view: View, views: Mapping[str, Raw | None], spread_s: float
) -> None:
    def send(names: Collection[str]) -> None:
        daemons.among(names).ask(lambda one: send_view(views[one.name], one))

    first, rest = start_order(view)
    send(first)
    if spread_s:
        for name in sorted(rest):
            time.sleep(spread_s / len(rest))
            send([name])
    else:
        send(rest)


def start_order(view: View) -> tuple[set[str], set[str]]:
    """Voters and relays first. A member that came before its relay would connect to the voters."""
    if len(view.members) <= STARTED_AT_ONCE and not view.relays.names:
        return set(view.by_name), set()
    first = {*view.voters, *view.relays.names}
    return first, view.by_name.keys() - first


def _send_setup(
    epoch: Epoch,
    setups: Mapping[str, NodeSetup],
    values: Mapping[str, list[Path]],
    daemon: StartingDaemon,
) -> None:
    daemon.channel.send(setup := setups[daemon.name])
    if setup.part is not None:
        part = PrivatePart(daemon.host.name, setup.part)
        private_parts.send(epoch, daemon.name, part, daemon.channel, values[daemon.name])


def send_view(view: Raw | None, daemon: StartingDaemon) -> None:
    """`view` is in JSON, or None for the daemon to read the first view in the directory."""
    with suppress(ChannelClosed):  # A daemon that has died since is a lost node like any other.
        daemon.channel.send(view)
        daemon.channel.receive(type(None))
