"""The node that a quote is for: the cores that were given, and what else such a node has."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matrix.client.query.allocations import read_policies
from matrix.client.query.reader import Table
from matrix.client.submit.fit import misfit
from matrix.client.submit.submission import NamedSpec
from matrix.cluster.bootstrap.shape import Shape
from matrix.cluster.directory import Directory
from matrix.model.errors import InputError
from matrix.model.policies import Prospect
from matrix.model.resources import CORES, GPUS, MEMORY, Amount, Demand
from matrix.peers import settings_of

_PLENTY = 1 << 30
_OPTIONS = {CORES: "--cores", MEMORY: "--node-mem", GPUS: "--node-gpus"}


class QuotedNode(NamedTuple):
    capacity: Amount
    sources: dict[str, str]
    """Where each figure is from that was not given."""
    unlimited: list[str]
    """Named resources that tasks ask for and no known node has."""


def quoted_node(
    table: Table, directory: Directory, given: dict[str, int], specs: Sequence[NamedSpec]
) -> QuotedNode:
    """What is not `given` comes from a known node: one with these cores, if there is one."""
    known = sorted(_known(table, directory), key=lambda one: one[1][CORES] != given[CORES])
    counts, sources = dict(given), {}
    for source, capacity in (*known, ("this machine", Shape().divide()[0].capacity)):
        for name in capacity.counts.keys() - counts.keys():
            counts[name], sources[name] = capacity[name], source
    asked = {name for one in specs for name in one.spec.demand.per_node.counts}
    unlimited = sorted(asked - counts.keys())
    return QuotedNode(Amount(counts | dict.fromkeys(unlimited, _PLENTY)), sources, unlimited)


def fewest_nodes(demand: Demand, node: Amount) -> int | None:
    """None if no number of such nodes could run the task."""
    if not (each := demand.ranks_within(node, node)):
        return None
    return demand.whole_nodes or math.ceil((demand.ranks or 1) / each)


def refuse_too_small(node: Amount, nodes: int, specs: Sequence[NamedSpec]) -> None:
    for spec, task in specs:
        demand = spec.demand
        if (fewest := fewest_nodes(demand, node)) is not None and fewest <= nodes:
            if spec.distribution != "steal" and not demand.need_alone(node):
                raise InputError(
                    f"--distribution {spec.distribution} is for tasks that fit one node."
                )
            continue
        why, _ = misfit(demand, [node] * nodes)
        short = [_OPTIONS[one] for one in node.short_of(demand.need(1, node)) if one in _OPTIONS]
        options = " and ".join(short) or ("--cluster-nodes" if fewest else "--cores or --node-mem")
        raise InputError(f"{task and task + ': '}{why}\nAsk for less, or quote for more {options}.")


def _known(table: Table, directory: Directory) -> Iterator[tuple[str, Amount]]:
    for policy, state in read_policies(table):
        yield f"policy {policy.name}", Prospect.of(policy, state).sorts[-1]
    if (epoch := directory.bootstrapped()) and (view := epoch.view()):
        for member in view.members:
            if (capacity := settings_of(member).capacity)[CORES]:
                yield f"node {member.name} of this directory", capacity
