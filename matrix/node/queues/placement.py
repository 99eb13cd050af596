"""Where the tasks of one group can run: in which of the present pilots, and whether here."""

from typing import NamedTuple

from matrix.model.job import JobSpec
from matrix.model.records import Eligibility
from matrix.model.resources import CORES, Amount
from matrix.model.settings import Pilot
from matrix.peers import Peers


class Placement(NamedTuple):
    takers: dict[str, Pilot]
    """By name, the pilots that may run a task and are large enough for one."""
    need: Amount | None
    is_multi_node: bool
    """These two are as in `RunQueue`."""
    is_admitted: bool
    """Some pilot with cores may run the job, even if none is large enough."""
    may_wait: bool
    """With no taker, the tasks wait for one. Otherwise they soon fail as unplaceable."""
    is_hopeless: bool
    """There are policies, and none could get an allocation with the size and time for a task."""
    elsewhere_s: float
    """The longest whole walltime of the other takers, and of what the policies can get."""
    next_s: float
    """The same, of the policies that are asked for a task that is not known to be long."""

    def has_time_for(self, seconds: float, now: float) -> bool:
        return any(pilot.stops_at >= now + seconds for pilot in self.takers.values())


def place(
    peers: Peers, capacity: Amount, job: int, spec: JobSpec, eligibility: Eligibility
) -> Placement:
    demand, pilots, ours = spec.demand, peers.pilots, peers.pilot
    takers, is_admitted, is_multi_node = {}, False, False
    for name, (pilot, capacities) in pilots.items():
        if eligibility.admits(pilot, job, pilots):
            is_admitted |= any(each[CORES] for each in capacities.values())
            fits_one = any(map(demand.need_alone, capacities.values()))
            if fits_one or demand.fits(list(capacities.values())):
                takers[name] = pilot
                is_multi_node |= name == ours.name and not fits_one
    is_owned = eligibility.owner in pilots
    prospects = [one for one in peers.prospects if one.may_run(demand, spec.needed_s)]
    is_elastic = peers.prospects or any(one.pilot.idle_s is not None for one in pilots.values())
    others = [0.0, *(pilot.usable_s for pilot in takers.values() if pilot.name != ours.name)]
    able = [] if is_owned else prospects
    asked = [one for one in able if one.is_meant_for(demand)] or able
    return Placement(
        takers,
        demand.need_alone(capacity) if eligibility.admits(ours, job, pilots) else None,
        is_multi_node,
        is_admitted,
        may_wait=not is_owned and bool(eligibility.is_queued or is_elastic or not is_admitted),
        is_hopeless=bool(peers.prospects) and not (prospects or is_owned),
        elsewhere_s=max(others + [one.usable_s for one in able]),
        next_s=max(others + [one.usable_s for one in asked]),
    )
