"""Chooses for each new node an address at which the others, and the starter, reach it."""

import socket
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import IPv4Address

from matrix.cluster.bootstrap.daemons import StartingDaemon, StartingDaemons
from matrix.daemon.addresses import addresses, is_loopback, probe
from matrix.daemon.handshake import Endpoint, Hello
from matrix.model.errors import ClusterError, InputError

PROBERS = 8
"""This many nodes, spread over the list, try each address. In a small cluster all do."""
_AFAR = "192.0.2.1"
"""It is reserved for examples, so the way to it is the default route."""


def choose_endpoints(
    daemons: StartingDaemons, hellos: dict[str, Hello], near: str | None = None
) -> dict[str, Endpoint]:
    """`near` is the address of a node that they are to join, whose network they prefer."""
    has_other_hosts = any(hello.machine.host != socket.gethostname() for hello in hellos.values())
    endpoints = {
        name: [one for one in hello.endpoints if not (has_other_hosts and is_loopback(one.address))]
        for name, hello in hellos.items()
    }
    for each in endpoints.values() if near and not is_loopback(near) else ():
        each.sort(key=lambda one: _distance(one.address, str(near)))
    names = list(hellos)
    stride = -(-len(names) // PROBERS)
    groups = {name: names[at % stride :: stride] for at, name in enumerate(names)}

    def ask(daemon: StartingDaemon) -> list[tuple[Endpoint, str]]:
        group = groups[daemon.name]
        daemon.channel.send([endpoint for name in group for endpoint in endpoints[name]])
        return daemon.channel.receive(list[tuple[Endpoint, str]])

    with ThreadPoolExecutor(1) as meanwhile:
        ours = meanwhile.submit(probe, [one for each in endpoints.values() for one in each])
        theirs = daemons.ask(ask)
    failures: dict[Endpoint, list[str]] = defaultdict(list)
    for endpoint, why in ours.result().items():
        failures[endpoint].append(f"from here: {why}")
    for daemon in daemons:
        for endpoint, why in theirs[daemon.name]:
            failures[endpoint].append(f"from {daemon.host.name}: {why}")
    return {one.name: _first_reachable(one, endpoints[one.name], failures) for one in daemons}


def _distance(one: str, other: str) -> int:
    return (int(IPv4Address(one)) ^ int(IPv4Address(other))).bit_length()


def _first_reachable(
    daemon: StartingDaemon, endpoints: list[Endpoint], failures: dict[Endpoint, list[str]]
) -> Endpoint:
    for endpoint in endpoints:
        if endpoint not in failures:
            return endpoint
    tried = [f"  {one.address}: {'; '.join(failures[one][:3])}" for one in endpoints]
    raise ClusterError(
        "\n".join(
            [
                f"node {daemon} has no address that the other nodes and this host all reach:",
                *(tried or ["  it has none but loopback, or none that --listen allows"]),
                "Nodes need TCP connections to each other, and from the host that starts them.",
            ]
        )
    )


def address_towards(peer: str) -> str:
    """This host's address on the way to another. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((peer, 9))
        address: str = route.getsockname()[0]
        return address


def own_address() -> str:
    """The likeliest for other hosts to reach: that of this host's name, or of its default route."""
    found = addresses(None)
    likely = []
    with suppress(OSError):
        likely.append(socket.gethostbyname(socket.gethostname()))
    with suppress(OSError):
        likely.append(address_towards(_AFAR))
    return next((one for one in likely if one in found and not is_loopback(one)), found[0])


def local_address(listen: str) -> str:
    """The address that --listen names, for a node on this machine."""
    try:
        return next(iter(addresses(listen)), None) or socket.gethostbyname(listen)
    except (OSError, UnicodeError):
        raise InputError(f"this host has no interface or address {listen}.") from None
