"""How many allocations each policy should have, for the work that a survey has found.

Each group's queued tasks are offered in turn to the pilots that no policy asked for, and then to
the policies that suit the group. A supplier takes what it can work off in a worthwhile time.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from matrix.home.allocations.survey import Findings, SurveyedGroup
from matrix.home.allocations.work import GroupWork
from matrix.model.peer_messages import GroupLoad
from matrix.model.policies import Policy, PolicyState, Prospect
from matrix.model.resources import CORES, Amount, Demand
from matrix.model.settings import FRESH, Pilot
from matrix.peers import PilotNodes

WORTHWHILE_S = 600.0
"""A further allocation is asked for only if each would work this long, or for all of its time.

The default `--idle` then wastes a tenth at most.
"""
LARGE_NODE = 128
"""The cores that a node is taken to have until that is known. It errs towards asking for less."""

_NEW_PILOT = Pilot(name="")
"""Stands for one that a policy might ask for."""


@dataclass
class Need:
    share: float = 0.0
    """How many allocations the work would fill."""
    has_queued: bool = False
    """Some tasks are waiting for this policy's nodes."""

    @property
    def allocations(self) -> int:
        return max(1, math.ceil(self.share - 1e-9)) if self.has_queued else 0


class _Supplier(NamedTuple):
    policy: Policy
    prospect: Prospect
    is_paused: bool
    pilots: list[str]


def needs(
    findings: Findings,
    policies: Sequence[tuple[Policy, PolicyState]],
    pilots: Mapping[str, PilotNodes],
    now: float,
) -> dict[str, Need]:
    """What each policy should have, by its name."""
    suppliers = [_supplier(policy, state, pilots) for policy, state in policies]
    owned = {name for supplier in suppliers for name in supplier.pilots}
    others = [one for name, one in pilots.items() if name not in owned]
    others = [one for one in others if one.pilot.stops_at - now > WORTHWHILE_S]
    used = {one.pilot.name: 0.0 for one in others}
    found = {policy.name: Need() for policy, _ in policies}
    for _, group in sorted(findings.groups.items()):
        load, job = group.load, findings.jobs.get(group.load.job)
        if job is None or not job.eligibility.admits(_NEW_PILOT, job.job, pilots):
            continue
        queued, work = _startable(group), GroupWork(group, may_grow=job.may_grow)
        for pilot, capacities in others:
            has_time = pilot.stops_at - now >= (load.timeout_s or load.upper_s or 0)
            nodes = list(capacities.values())
            is_able = has_time and load.demand.fits(nodes)
            if is_able and job.eligibility.admits(pilot, job.job, pilots):
                filled = work.fills(nodes, queued, [pilot.name], WORTHWHILE_S)
                running = group.running[pilot.name]
                share, queued = _take(filled, 1 - used[pilot.name], queued, running)
                used[pilot.name] += share
        for supplier in _suited(load, suppliers):
            need, prospect = found[supplier.policy.name], supplier.prospect
            need.has_queued |= queued > 0
            worth_s = min(prospect.usable_s, WORTHWHILE_S)
            sorts = _allocations(load.demand, prospect)
            filled = min(work.fills(nodes, queued, supplier.pilots, worth_s) for nodes in sorts)
            running = sum(group.running[name] for name in supplier.pilots)
            share, queued = _take(filled, supplier.policy.chains - need.share, queued, running)
            need.share += share
    return found


def _supplier(policy: Policy, state: PolicyState, pilots: Mapping[str, PilotNodes]) -> _Supplier:
    prospect = Prospect.of(policy, state)
    own = [name for name, one in pilots.items() if policy.owns(one.pilot.batch_job)]
    return _Supplier(policy, prospect, state.is_paused, own)


def _startable(group: SurveyedGroup) -> int:
    if (limit := group.load.max_running) is None:
        return group.queued
    return min(group.queued, max(0, limit - group.running.total()))


def _suited(load: GroupLoad, suppliers: list[_Supplier]) -> list[_Supplier]:
    """Of the policies that might run the tasks, those that are the best for them."""
    able = [one for one in suppliers if one.prospect.may_run(load.demand, load.timeout_s)]

    def prefer(is_better: Callable[[_Supplier], bool]) -> None:
        able[:] = list(filter(is_better, able)) or able

    if able and load.upper_s is not None and load.timeout_s is None:
        # Nodes leave a task to a longer allocation, even to one of a policy that is paused.
        enough_s = min(load.upper_s / FRESH, max(one.prospect.usable_s for one in able))
        prefer(lambda one: one.prospect.usable_s >= enough_s)
    prefer(lambda one: one.prospect.is_meant_for(load.demand))
    prefer(lambda one: one.prospect.surely_fits(load.demand))
    return [one for one in able if not one.is_paused]


def _allocations(demand: Demand, prospect: Prospect) -> list[list[Amount]]:
    """The nodes of each sort of allocation that could run such a task."""
    large = max(LARGE_NODE, demand.cpus * (demand.ranks or 1))
    sorts = tuple(Amount({CORES: large} | sort.counts) for sort in prospect.sorts)
    return list(filter(demand.fits, replace(prospect, sorts=sorts).at_best()))


def _take(filled: float, room: float, queued: int, running: int) -> tuple[float, int]:
    """Returns how much of `room` the tasks fill, and how many stay queued."""
    if filled <= room:
        return filled, 0
    return room, min(queued, math.ceil((queued + running) * (1 - room / filled) - 1e-9))
