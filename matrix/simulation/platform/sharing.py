"""Activities that share processors, links and disks, as in SimGrid's model ptask_L07.

An activity advances at one rate, in whole activities a second, and uses each of its resources in
proportion. Rates change only when an activity begins or ends, and only among those that it is
connected to through resources.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from matrix.formats.elastisim.topology import Resource
from matrix.simulation.platform.clock import Event, Process, VirtualClock

_FULL = 1e-12
"""A resource with less than this part of it left is used up."""


class ResourceUsage(NamedTuple):
    amounts: dict[Resource, float]
    """The flops or bytes that the whole activity takes of each resource. No amount is zero."""
    latency_s: float = 0.0
    max_rate: float = math.inf


class _Activity(Event):
    __slots__ = ("amounts", "forecast", "left", "max_rate", "rate", "since")

    def __init__(self, usage: ResourceUsage) -> None:
        super().__init__()
        self.amounts, self.max_rate = usage.amounts, usage.max_rate
        self.left, self.rate, self.since = 1.0, 0.0, 0.0
        self.forecast: object = None
        """The activities that it last got a rate with. Timers for earlier lists are void."""


class FairSharing:
    def __init__(self, clock: VirtualClock) -> None:
        self._clock = clock
        self._users: dict[Resource, dict[_Activity, float]] = {}
        self._changed: dict[Resource, None] = {}

    def perform(self, usage: ResourceUsage) -> Process:
        if usage.latency_s:
            yield self._clock.sleep(usage.latency_s)
        if not usage.amounts:
            return
        activity = _Activity(usage)
        for resource, amount in usage.amounts.items():
            self._users.setdefault(resource, {})[activity] = amount
        self._touch(activity)
        try:
            yield activity
        finally:
            for resource in usage.amounts:
                del self._users[resource][activity]
            activity.forecast = None
            self._touch(activity)

    def _touch(self, activity: _Activity) -> None:
        self._changed.update(dict.fromkeys(activity.amounts))
        self._clock.last(self._reshare)

    def _reshare(self) -> None:
        now = self._clock.now
        for activities, resources in self._changed_groups():
            for activity in activities:
                activity.left -= activity.rate * (now - activity.since)
                activity.since, activity.forecast = now, activities
            _share(activities, {resource: self._users[resource] for resource in resources})
            soonest = min([activity.left / activity.rate for activity in activities])
            self._clock.at(now + soonest, partial(self._finish, activities))

    def _changed_groups(self) -> Iterator[tuple[list[_Activity], list[Resource]]]:
        seen: set[Resource | _Activity] = set()
        changed, self._changed = self._changed, {}
        for first in changed:
            if first in seen or not self._users[first]:
                continue
            seen.add(first)
            activities, resources = [], [first]
            for resource in resources:
                for activity in self._users[resource]:
                    if activity not in seen:
                        seen.add(activity)
                        activities.append(activity)
                        resources += (each for each in activity.amounts if each not in seen)
                        seen.update(activity.amounts)
            yield activities, resources

    def _finish(self, forecast: list[_Activity]) -> None:
        end = self._clock.instant_end
        for activity in forecast:
            if activity.forecast is not forecast:
                return
            if activity.since + activity.left / activity.rate <= end:
                self._clock.fire(activity)


def _share(activities: list[_Activity], users: dict[Resource, dict[_Activity, float]]) -> None:
    """SimGrid's fair bottleneck. In rounds, each resource offers what it has left in equal parts,
    and each activity takes what its tightest resource allows, until a full resource or its cap
    stops it.

    As in SimGrid, an activity that has stopped is charged its last gain again in each later round.
    """
    left = {resource: resource.per_second for resource in users}
    gains = dict.fromkeys(activities, 0.0)
    growing = set(activities)
    for activity in activities:
        activity.rate = 0.0
    while growing:
        offers = {
            resource: spare / takers
            for resource, spare in left.items()
            if (takers := len(growing.intersection(users[resource])))
        }
        for activity in list(growing):
            gain = min([offers[resource] / amount for resource, amount in activity.amounts.items()])
            if gain >= (room := activity.max_rate - activity.rate):
                gain = room
                growing.remove(activity)
            gains[activity] = gain
            activity.rate += gain
        left = {
            resource: left[resource]
            - sum([gains[activity] * amount for activity, amount in users[resource].items()])
            for resource in offers
        }
        for resource, spare in left.items():
            if spare <= _FULL * resource.per_second:
                growing.difference_update(users[resource])
