"""What computing and traffic ask of a platform's resources."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from matrix.formats.elastisim.topology import Platform, PlatformHost, Resource
from matrix.simulation.platform.sharing import ResourceUsage

TCP_WINDOW_BYTES = 4 << 20
"""No flow carries more than this in a round trip."""

Traffic = tuple[Sequence[PlatformHost], Sequence[PlatformHost], float]
"""Sources, targets, and the bytes that each source sends to each target but itself."""

_NEGLIGIBLE = 1e-100
"""An amount of flops or bytes that counts as none. Less could make a rate overflow."""


def single_resource(resource: Resource, amount: float) -> ResourceUsage:
    return ResourceUsage({resource: amount} if amount > _NEGLIGIBLE else {})


def parallel_task(
    platform: Platform, traffic: Iterable[Traffic], flops: Iterable[tuple[PlatformHost, float]] = ()
) -> ResourceUsage:
    """The usage of one activity that computes and sends on several hosts.

    Working it out takes time for each host and each pair of points, not for each pair of hosts.
    """
    amounts: defaultdict[Resource, float] = defaultdict(float)
    amounts.update((host.cpu, amount) for host, amount in flops)
    latency_s, max_rate = 0.0, math.inf
    for sources, targets, size in traffic:
        for senders in _by_point(sources if size > _NEGLIGIBLE else ()):
            for receivers in _by_point(targets):
                if route_s := _carry(platform, senders, receivers, size, amounts):
                    latency_s = max(latency_s, route_s)
                    max_rate = min(max_rate, TCP_WINDOW_BYTES / (2 * route_s * size))
    needed = {resource: amount for resource, amount in amounts.items() if amount > _NEGLIGIBLE}
    return ResourceUsage(needed, latency_s, max_rate)


def _by_point(hosts: Sequence[PlatformHost]) -> Iterable[list[PlatformHost]]:
    groups = defaultdict(list)
    for host in hosts:
        groups[host.point].append(host)
    return groups.values()


def _carry(
    platform: Platform,
    senders: list[PlatformHost],
    receivers: list[PlatformHost],
    size: float,
    amounts: defaultdict[Resource, float],
) -> float:
    """Adds the flows to `amounts`, and returns the latency of their route."""
    both = set(senders).intersection(receivers)
    if not (flows := len(senders) * len(receivers) - len(both)):
        return 0.0
    for host in senders:
        for link in host.up:
            amounts[link] += size * (len(receivers) - (host in both))
    for host in receivers:
        for link in host.down:
            amounts[link] += size * (len(senders) - (host in both))
    middle = platform.between(senders[0].point, receivers[0].point)
    for link in middle:
        amounts[link] += size * flows
    return sum(link.latency_s for link in senders[0].up + middle + receivers[0].down)
