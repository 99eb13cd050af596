"""`matrix up`, `down`, `nodes`, `node` and `drain`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import click
from msgspec import structs

from matrix.cli.options import common as o
from matrix.cli.options import values as v
from matrix.cli.options.nodes import (
    ignored_on_joining,
    life_options,
    node_options,
    settings_from,
    shape_of,
)
from matrix.cli.options.shape import (
    nodes_option,
)
from matrix.cli.render.allocations import Allocations
from matrix.cli.render.rows import node_columns, node_rows
from matrix.cli.render.terminal import say, show
from matrix.cli.temporary import size_of
from matrix.client import access, shutdown
from matrix.client.drain import drain
from matrix.client.notices import notices_of
from matrix.client.query.clock import boot_time_to_join, read_clock
from matrix.client.session import Session
from matrix.client.startup import Startup
from matrix.client.tables import read_table
from matrix.cluster.batch.allocation import find_allocation
from matrix.cluster.batch.detect import allocation_name
from matrix.cluster.bootstrap.join import unused_names
from matrix.cluster.bootstrap.network import local_address
from matrix.cluster.bootstrap.new_epoch import refuse_part
from matrix.cluster.bootstrap.shape import Triples
from matrix.cluster.diagnosis import with_logged_errors
from matrix.cluster.directory import Directory
from matrix.daemon.clock import ClusterClock
from matrix.daemon.machine import survey
from matrix.formats.host_files import read_hosts
from matrix.formats.places import spelled
from matrix.formats.wording import duration, plural, printable
from matrix.model.errors import ClusterError, InputError
from matrix.model.settings import Pilot, pilot_name
from matrix.peers import place_of, settings_of


def _parse_triples(text: str) -> Triples:
    if not re.fullmatch(r"\[?(\s*[1-9][0-9]{0,3}\s*,){2}\s*[1-9][0-9]{0,3}\s*\]?", text):
        raise InputError(f"{text!r} is not NODES,PPN,THREADS, as in 4,16,2.")
    return Triples(*map(int, re.findall("[0-9]+", text)))


def _refuse_together(**given: object) -> None:
    if all(given.values()):
        flags = (f"--{name.replace('_', '-')}" for name in given)
        raise InputError(f"{' and '.join(flags)} say the same thing twice. Leave one out.")


@click.command("up")
@nodes_option
@click.option(
    "--hosts",
    type=v.Parsed("LIST|FILE", lambda given: read_hosts(given, say)),
    help="Start a node over ssh on each of these, such as node[01-16], or alpha:4 for 4 cores.",
)
@click.option(
    "--triples",
    type=v.Parsed("NODES,PPN,THREADS", _parse_triples),
    help="Nodes, tasks at a time on each, and cores for each task. Memory is divided alike.",
)
@node_options
@life_options
@click.option(
    "--neighbours",
    type=click.Choice(["free", "random"]),
    default="free",
    show_default=True,
    help="Which nodes a multi-node task asks for cores first.",
)
@click.option(
    "--accept-loss", is_flag=True, help="Go on even if every copy of some records is gone."
)
@o.common
def up_command(
    directory: Directory,
    as_json: bool,
    local_nodes: int | None,
    hosts: dict[str, int | None] | None,
    triples: Triples | None,
    margin: float | None,
    stores: Path | None,
    lease: float,
    neighbours: Literal["free", "random"],
    accept_loss: bool,
    **node: Any,
) -> None:
    """Start a cluster, and return when it is ready. Unfinished jobs continue.

    In a Slurm or PBS allocation it has a node on each of the allocation's. If another allocation
    has started the cluster, they join it.

    \b
      matrix up --local-nodes 4 --cores 8
      matrix up --hosts 'node[01-16]'
      matrix up --triples 4,16,2
    """
    settings = structs.replace(settings_from(lease, stores), neighbours=neighbours)
    started: list[list[int]] = []  # If this call starts the cluster: the jobs that it continues.
    _refuse_together(hosts=hosts, local_nodes=local_nodes)
    _refuse_together(triples=triples, local_nodes=local_nodes)
    _refuse_together(triples=triples, cores=node["cores"])
    shape = replace(shape_of(**node), nodes=local_nodes, triples=triples)
    if hosts:
        shape = replace(shape, hosts=list(hosts), host_cores=hosts)
        if any(hosts.values()) and (triples or shape.cores):
            say(f"note: {'--triples' if triples else '--cores'} overrides the counts of --hosts.")
    startup = Startup(shape, settings, accept_loss, started.append, margin, say)
    with access.require(directory, startup) as session:
        if all(one.pilot.is_temporary for one in session.pilots.values()):
            raise ClusterError(
                f"a temporary cluster is running in {directory.path}. Wait for its jobs, or stop "
                "it with `matrix down`; `matrix up` then continues them."
            )
        size = size_of(session.view) + _time_left(session)
        if not started:
            say(f"a cluster is already up in {directory.path}: {size}")
            if ignored := [flag for flag in o.typed() if flag not in ("--dir", "--json")]:
                say(f"it stays as it is. For {' and '.join(ignored)}, run `matrix down` first.")
        elif session.has_joined:
            say(f"up: joined the cluster, which now has {size}")
            if ignored := ignored_on_joining():
                say(f"it keeps its own {' and '.join(ignored)}")
        else:
            say(
                f"up: {size}"
                + (f"; continuing {plural(len(started[0]), 'job')}" if started[0] else "")
            )
        if as_json:
            show(node_rows(session.epoch, session.view, is_up=True), (), as_json=True)


def _time_left(session: Session) -> str:
    pilot = session.pilot or max((p for p, _ in session.pilots.values()), key=lambda p: p.stops_at)
    if pilot.walltime:
        return f", for {duration(max(0, pilot.stops_at - read_clock(session).now))}"
    return f", until {pilot.allocation} ends, whenever that is" if pilot.allocation else ""


@click.command("down")
@o.common
def down_command(directory: Directory, as_json: bool) -> None:
    """Stop the cluster. Running tasks are ended, and run again after `matrix up`.

    In one of several allocations, only that allocation's nodes leave.
    """
    stopped = shutdown.stop(directory)
    if isinstance(stopped, Pilot):
        say(f"down: the nodes of {stopped.allocation} have left, and the other nodes go on")
    elif stopped and (last := directory.newest()):
        say(with_logged_errors("down", last))
    else:
        say(f"no cluster is up in {directory.path}")
    if directory.has_policy and not isinstance(stopped, Pilot):
        say("pending allocations will start it again, unless you type `matrix alloc pause NAME`")
    if as_json and (epoch := directory.bootstrapped()) and (view := epoch.view()):
        show(node_rows(epoch, view, is_up=isinstance(stopped, Pilot)), (), as_json=True)


@click.command("nodes")
@o.common
def nodes_command(directory: Directory, as_json: bool) -> None:
    """List the cluster's nodes, and its allocations."""
    epoch = directory.bootstrapped()
    if epoch is None or (view := epoch.view()) is None:
        raise ClusterError(f"no cluster has run in {directory.path}. Start one with `matrix up`.")
    if session := access.connect(directory, epoch):
        session.close()
    view = epoch.view() or view  # Connecting may have brought a later view.
    found = node_rows(epoch, view, is_up=session is not None)
    show(found, node_columns(found), as_json=as_json)
    if not as_json and directory.has_policy:
        read_table(directory, Allocations.read).show()
    elif not as_json and session is not None:
        Allocations((), session.pilots.values()).show()
    for notice in notices_of(view) if session is not None else ():
        say(notice)


@click.command("node")
@node_options
@o.dir_option
def node_command(directory: Directory, **node: Any) -> None:
    """Join the running cluster, as one daemon in the foreground."""
    from matrix.daemon.process import serve_in_foreground

    with access.require(directory) as session:
        access.refuse_other_release(session, "a node of this one cannot join it")
        epoch, view = session.epoch, session.view
        boot_time = boot_time_to_join(session, say)
    refuse_part(epoch)
    shape = shape_of(**node)
    if shape.listen:
        shape = replace(shape, listen=local_address(shape.listen))
    machine = survey()
    if (allocation := find_allocation()) and (allotment := allocation.allotment_here()):
        machine = allotment.limit(machine)
    beside = [settings_of(member) for member in view.members if member.host == machine.host]
    [settings] = shape.divide(beside, machine)
    name, first = next(unused_names(epoch)), session.settings.first_pilot
    pilot = session.pilot
    if pilot is None and not (first.name in session.pilots and allocation is None):
        walltime = allocation.walltime(None, ClusterClock(boot_time), say) if allocation else None
        pilot = Pilot(
            name=pilot_name(epoch.number, name), allocation=allocation_name(), walltime=walltime
        )
    say(f"joining as {name}")
    settings = structs.replace(
        settings, boot_time=boot_time, pilot=None if pilot == first else pilot
    )
    serve_in_foreground(epoch, name, settings, view)


@click.command("drain")
@click.argument("node")
@o.common
def drain_command(directory: Directory, as_json: bool, node: str) -> int:
    """Retire a node. It finishes its running tasks and hands the rest over."""
    with access.require(directory) as session:
        members = session.view.members
        if node not in session.view.by_name:
            nodes = printable(spelled(map(place_of, members)))
            raise InputError(f"there is no node {node}. The nodes are {nodes}.")
        if all(member.draining or member.name == node for member in members):
            raise InputError(f"{node} is the last node. `matrix down` stops the cluster.")
        place = printable(str(place_of(session.view.by_name[node])))
        begun = f"draining {place}; it leaves when its running tasks have ended"
        end = drain(session, node, lambda: say(begun))
    # The session may tell of a lost node as it closes, and the outcome should be the last line.
    match end:
        case "left":
            say(f"{place} has left")
        case "lost":
            say(f"{place} was lost before it could leave, so its tasks run again elsewhere")
        case "may-return":
            say(
                f"{place} was lost before it heard of the drain, so its tasks run again "
                "elsewhere. If it is alive, it joins again: then repeat this command."
            )
        case "cancelled":
            say(
                f"the drain is cancelled, because {place} is now the last node. It goes on "
                "working; `matrix down` stops the cluster."
            )
    if as_json:
        found = node_rows(session.epoch, session.view, is_up=True)
        show((row for row in found if row["name"] == node), (), as_json=True)
    return 0 if end in ("left", "lost") else 1
