"""How many allocations each policy should have, for the work that a survey has found.

Each group's queued tasks are offered in turn to the pilots that no policy asked for, and then to
the policies that suit the group. A supplier takes what it can work off in a worthwhile time.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from matrix.home.allocations.survey import Findings, Group
from matrix.model.peer_messages import GroupLoad
from matrix.model.policies import Policy, PolicyState, Prospect
from matrix.model.resources import CORES
from matrix.model.settings import FRESH, Pilot
from matrix.peers import PilotNodes

WORTHWHILE_S = 600.0
"""A further allocation is asked for only if each would work this long, or for all of its time.

The default `--idle` then wastes a tenth at most.
"""
LARGE_NODE = 128
"""The cores that a node is taken to have until that is known. It errs towards asking for less."""

_ANY_WORKER = Pilot(name="")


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
    """By policy."""
    suppliers = [_supplier(policy, state, pilots) for policy, state in policies]
    owned = {name for supplier in suppliers for name in supplier.pilots}
    others = [one for name, one in pilots.items() if name not in owned]
    others = [one for one in others if one.pilot.stops_at - now > WORTHWHILE_S]
    used = {one.pilot.name: 0.0 for one in others}
    found = {policy.name: Need() for policy, _ in policies}
    for _, group in sorted(findings.groups.items()):
        load, job = group.load, findings.jobs.get(group.load.job)
        if job is None or not job.eligibility.admits(_ANY_WORKER, job.job, pilots):
            continue
        queued = _startable(group)
        for pilot, capacities in others:
            has_time = pilot.stops_at - now >= (load.timeout_s or load.upper_s or 0)
            slots = load.demand.at_once(list(capacities.values()))
            if has_time and slots and job.eligibility.admits(pilot, job.job, pilots):
                room = 1 - used[pilot.name]
                running = group.running[pilot.name]
                share, queued = _take(load, queued, running, slots, room, WORTHWHILE_S)
                used[pilot.name] += share
        for supplier in _suited(load, suppliers):
            need, prospect = found[supplier.policy.name], supplier.prospect
            running = sum(group.running[name] for name in supplier.pilots)
            need.has_queued |= queued > 0
            room, worth_s = supplier.policy.chains - need.share, prospect.usable_s
            share, queued = _take(load, queued, running, _slots(load, prospect), room, worth_s)
            need.share += share
    return found


def _supplier(policy: Policy, state: PolicyState, pilots: Mapping[str, PilotNodes]) -> _Supplier:
    prospect = Prospect.of(policy, state)
    own = [name for name, one in pilots.items() if policy.owns(one.pilot.batch_job)]
    return _Supplier(policy, prospect, state.is_paused, own)


def _startable(group: Group) -> int:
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


def _slots(load: GroupLoad, prospect: Prospect) -> int:
    slots = max(map(load.demand.at_once, prospect.at_best()))
    is_known = all(CORES in sort.counts for sort in prospect.sorts)
    return slots if is_known else min(slots, LARGE_NODE * prospect.nodes)


def _take(
    load: GroupLoad, queued: int, running: int, slots: int, room: float, usable_s: float
) -> tuple[float, int]:
    """Returns how much of `room` the tasks fill, in units of `slots`, and how many stay queued."""
    at_once = tasks = queued + running
    if load.seconds is not None and load.max_running is None:
        at_once = min(tasks, math.ceil(tasks * load.seconds / min(usable_s, WORTHWHILE_S)))
    if at_once <= room * slots:
        return at_once / slots, 0
    return room, min(queued, math.ceil(tasks * (1 - room * slots / at_once)))
