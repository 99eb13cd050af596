"""How long a cluster takes to start, and what each step of a start costs."""

import os
import time
from contextlib import ExitStack
from functools import partial
from random import Random
from unittest.mock import patch

from msgspec import json, msgpack

import novht
from bench.harness import RUNS, Cluster, cpu_s, report, scratch, up
from matrix.client import access
from matrix.client.startup import Startup
from matrix.cluster.bootstrap.shape import Shape
from matrix.cluster.directory import Directory
from matrix.model.resources import CORES, Amount
from matrix.model.settings import ClusterSettings, NodeSettings
from matrix.node.node import Node
from matrix.peers import settings_of
from matrix.simulation.fabric.disk import Disk
from zht.effects import Timing
from zht.membership.placement import ViewChanges, first_view, next_view
from zht.messages import DecidedStep, Origin
from zht.replica import Replica
from zht.view import Member, View

FEW_HOSTS, MORE_HOSTS = 4, 36
MEMBERS = 4096
STORES = 64
_SSH = '#!/bin/bash\nsh -c "${@: -1}" <&0 & wait\n'


def ready() -> None:
    """matrix up --local-nodes 16, until every node has its lease."""
    _time_starts(16, RUNS)


def ready_128() -> None:
    """matrix up --local-nodes 128, until every node has its lease. None may be evicted."""
    _time_starts(128, 3)


def _time_starts(nodes: int, runs: int) -> None:
    seconds, cpu_seconds = [], []
    for _ in range(runs):
        with scratch() as cluster:
            seconds.append(cluster.seconds("up", "--local-nodes", nodes))
            cpu_seconds.append(_cpu_with_launchers_s(cluster))
            time.sleep(2 * Timing().silence_s)
            epoch = Directory(cluster.cwd / ".matrix").bootstrapped()
            if not (epoch and (view := epoch.view()) and view.number == 1):
                raise RuntimeError("the cluster did not keep its first view")
    report("seconds", seconds)
    report("CPU seconds of the daemons and launchers", cpu_seconds)


def _cpu_with_launchers_s(cluster: Cluster) -> float:
    return cpu_s([each for daemon in cluster.daemons() for each in (daemon, *daemon.children())])


def start_costs() -> None:
    """What the fabric simulation charges for a start and for a view, in microseconds of CPU."""
    with up(1, 4) as cluster:
        time.sleep(1)
        report("daemon_s: a daemon and its launchers", [1e6 * _cpu_with_launchers_s(cluster)], 0)
    _, few_s, more_s = map(_starter_cpu_s, (1, FEW_HOSTS, MORE_HOSTS))  # The first loads modules.
    report(
        "host_s: the starter, for a host", [1e6 * (more_s - few_s) / (MORE_HOSTS - FEW_HOSTS)], 0
    )
    report("store_s: the starter, to seed a store", [1e6 * _seeding_cpu_s()], 0)
    first_s, placement_s, next_s = zip(*(_view_cpu_s() for _ in range(RUNS)), strict=True)
    for what, seconds in (
        ("member_s: a first view", first_s),
        ("placement_cpu_s: proposing the next", placement_s),
        ("member_cpu_s: installing that", next_s),
    ):
        report(f"{what}, for each of {MEMBERS:,} members", [1e6 * s / MEMBERS for s in seconds], 1)


def _starter_cpu_s(hosts: int) -> float:
    """This process starts real daemons, through a stand-in for ssh that runs them here."""
    with scratch() as cluster:
        (ssh := cluster.cwd / "ssh").write_text(_SSH)
        ssh.chmod(0o700)
        shape = Shape(hosts=[f"host{number}" for number in range(hosts)], cores=1, listen="lo")
        startup, began = Startup(shape, ClusterSettings()), time.process_time()
        with (
            patch.dict(os.environ, PATH=f"{cluster.cwd}:{os.environ['PATH']}"),
            access.require(Directory(cluster.cwd / ".matrix"), startup),
        ):
            return time.process_time() - began


def _seeding_cpu_s() -> float:
    with scratch() as cluster:
        began = time.process_time()
        with ExitStack() as opened:
            for number in range(STORES):
                fill = opened.enter_context(novht.Store.filling(cluster.cwd / str(number)))
                fill([(b"key", bytes(1000))])
        return (time.process_time() - began) / STORES


def _view_cpu_s() -> tuple[float, float, float]:
    """The production node in this process, as no machine here holds so many daemons."""
    settings = partial(NodeSettings, capacity=Amount({CORES: 4}), cpu_ids=(0, 1, 2, 3))
    members = [
        Member(f"n{n}", 1, f"tcp://host{n}:40000", f"host{n}", msgpack.encode(settings(pid=n)))
        for n in range(MEMBERS)
    ]
    sent = json.encode(first_view(members))
    settings_of.cache_clear()
    began = time.process_time()
    view = json.decode(sent, type=View)
    replica = Replica(members[0], Disk(), view, 0.0, Random(0), Timing(), born_at=0.0)
    node = Node(replica, ClusterSettings(), settings(), 0.0, lambda: 0)
    node.start()
    node.settle()
    started = time.process_time()
    step = view.step_to(next_view(view, ViewChanges(lost={members[-1].name})))
    assert step is not None
    proposed = time.process_time()
    node.receive(Origin("n1", 1, members[1].address), DecidedStep(2, step))
    node.settle()
    assert replica.view.number == 2
    return started - began, proposed - started, time.process_time() - proposed
