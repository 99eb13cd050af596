"""Reading a platform: SimGrid's XML, with ElastiSim's properties."""

import re
from collections.abc import Sequence
from pathlib import Path

from matrix.formats.elastisim.elements import BANDWIDTH, PLAIN, SPEED, TIME, Element, read_elements
from matrix.formats.elastisim.topology import (
    BurstBuffer,
    HostGpus,
    Links,
    Platform,
    PlatformHost,
    Resource,
    ZoneRoute,
)
from matrix.model.errors import InputError

MAX_HOSTS = 1_000_000
MAX_GPUS = 1024
_SPAN = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


def read_platform(path: Path) -> Platform:
    return _PlatformBuilder(str(path)).build(read_elements(path))


class _PlatformBuilder:
    def __init__(self, origin: str) -> None:
        self._platform = Platform(origin, [], {}, {}, {}, {})
        self._names: set[str] = set()
        """The names of zones, hosts and routers, which routes tell apart by name alone."""
        self._links: dict[str, Resource] = {}
        self._routes: list[tuple[Element, tuple[str, ...]]] = []
        self._targets: list[tuple[Element, str]] = []

    def build(self, root: Element) -> Platform:
        platform = self._platform
        self._add_members(root, ())
        for element, zones in self._routes:
            self._add_route(element, zones)
        for properties, name in self._targets:
            if name not in platform.pfs:
                raise properties.error("pfs_targets", f"{name!r} is not a pfs_host.")
        if not platform.nodes:
            raise InputError(f"{platform.origin} has no compute node.")
        platform.nodes.sort(key=lambda host: host.name)
        return platform

    def _add_members(self, zone: Element, zones: tuple[str, ...]) -> None:
        for element in zone.children:
            match element.tag:
                case "zone":
                    self._add_members(
                        element, (*zones, self._unique_name(element, element.text("id")))
                    )
                case "cluster":
                    self._add_cluster(
                        element, (*zones, self._unique_name(element, element.text("id")))
                    )
                case "host" | "router":
                    name = self._unique_name(element, element.text("id"))
                    self._platform.lineages[name] = (*zones, name)
                    if element.tag == "host":
                        self._add_hosts(element, [name], name)
                case "link":
                    if (name := element.text("id")) in self._links:
                        raise element.error("id", f"there are two links named {name!r}.")
                    self._links[name] = _link(element, "bandwidth", "latency")
                case "route" | "zoneRoute":
                    self._routes.append((element, zones))

    def _unique_name(self, element: Element, name: str) -> str:
        if name in self._names:
            raise InputError(f"{element.where}: the name {name!r} is used twice.")
        self._names.add(name)
        return name

    def _add_cluster(self, cluster: Element, zones: tuple[str, ...]) -> None:
        prefix, suffix = cluster.text("prefix", ""), cluster.text("suffix", "")
        router = self._unique_name(
            cluster, cluster.text("router_id", f"{prefix}{zones[-1]}_router{suffix}")
        )
        self._platform.lineages[router] = (*zones, router)
        if "bb_bw" in cluster.values:
            self._platform.backbones[router] = (_link(cluster, "bb_bw", "bb_lat"),)
        spans = [_span(cluster, text) for text in cluster.text("radical").split(",")]
        if len(self._names) + sum(map(len, spans)) > MAX_HOSTS:
            raise cluster.error("radical", f"it passes the limit of {MAX_HOSTS:,} hosts.")
        names = [self._unique_name(cluster, f"{prefix}{n}{suffix}") for span in spans for n in span]
        self._add_hosts(cluster, names, router, _link(cluster, "bw", "lat"))

    def _add_hosts(
        self, element: Element, names: Sequence[str], point: str, link: Resource | None = None
    ) -> None:
        properties = element.properties()
        is_pfs = properties.flag("pfs_host")
        if properties.flag("batch_system") and not is_pfs:
            return
        speed = element.quantity("speed", SPEED) if is_pfs else element.rate("speed", SPEED)
        gpus, buffer = _gpus(properties), _buffer(properties)
        listed = map(str.strip, re.split("[,;]", properties.text("pfs_targets", "")))
        targets = tuple(filter(None, listed))
        self._targets += ((properties, target) for target in targets)
        for name in names:
            up: Links = (_another(link),) if link else ()
            down: Links = (_another(link),) if link else ()
            own = buffer and BurstBuffer(_another(buffer.read), _another(buffer.write), *buffer[2:])
            host = PlatformHost(name, Resource(speed), point, up, down, gpus, own, targets)
            if is_pfs:
                self._platform.pfs[name] = host
            else:
                self._platform.nodes.append(host)

    def _add_route(self, route: Element, zones: tuple[str, ...]) -> None:
        links = []
        for child in route.children:
            if (name := child.text("id")) not in self._links:
                raise child.error("id", f"there is no link named {name!r}.")
            links.append(self._links[name])
        ends = route.text("src"), route.text("dst")
        source, target = (self._gateway(route, key, zones) for key in ("src", "dst"))
        self._platform.routes[ends] = ZoneRoute(source, tuple(links), target)
        if route.flag("symmetrical", "yes"):
            self._platform.routes.setdefault(ends[::-1], ZoneRoute(target, tuple(links), source))

    def _gateway(self, route: Element, end: str, zones: tuple[str, ...]) -> str:
        """Returns the point at one end of a route.

        The point must lie inside that end, which is what makes the search for a route finish.
        """
        key = end if route.tag == "route" else f"gw_{end}"
        point, within = route.text(key), (*zones, route.text(end))
        if self._platform.lineages.get(point, ())[: len(within)] != within:
            zone = zones[-1] if key == end else within[-1]
            raise route.error(
                key,
                f"{point!r} is neither a <host>, a <router> nor a cluster's router in {zone!r}.",
            )
        return point


def _link(element: Element, bandwidth: str, latency: str) -> Resource:
    return Resource(element.rate(bandwidth, BANDWIDTH), element.quantity(latency, TIME, "0"))


def _another(resource: Resource) -> Resource:
    return Resource(resource.per_second, resource.latency_s)


def _span(cluster: Element, text: str) -> range:
    match = _SPAN.fullmatch(text)
    if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise cluster.error("radical", f"{text[:60]!r} is not a number or a range such as 0-99.")
    return span


def _gpus(properties: Element) -> HostGpus:
    number = properties.quantity("num_gpus", PLAIN, "0")
    if not number.is_integer() or number > MAX_GPUS:
        raise properties.error("num_gpus", f"it must be a whole number up to {MAX_GPUS:,}.")
    if not number:
        return HostGpus()
    key = "gpu_to_gpu_bandwidth" if "gpu_to_gpu_bandwidth" in properties.values else "gpu_to_gpu_bw"
    bandwidth = properties.rate(key, BANDWIDTH) if number > 1 else 0.0
    return HostGpus(int(number), properties.rate("flops_per_gpu", SPEED), bandwidth)


def _buffer(properties: Element) -> BurstBuffer | None:
    if not properties.flag("node_local_bb"):
        return None
    return BurstBuffer(
        Resource(properties.rate("bb_read_bw", BANDWIDTH)),
        Resource(properties.rate("bb_write_bw", BANDWIDTH)),
        properties.flag("wide_striping"),
        properties.quantity("flops_per_byte", SPEED, "0"),
    )
