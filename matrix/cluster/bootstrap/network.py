"""Chooses for each new node an address at which the others, and the starter, reach it."""

import socket
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from matrix.cluster.bootstrap.daemons import StartingDaemon, StartingDaemons
from matrix.daemon.addresses import addresses, is_loopback, probe
from matrix.daemon.handshake import Hello, Target
from matrix.model.errors import ClusterError, InputError

WITNESSES = 8
"""So many nodes, spread over the list, try each address. In a small cluster that is all of them."""


def choose_addresses(daemons: StartingDaemons, hellos: dict[str, Hello]) -> dict[str, str]:
    is_spread = any(hello.machine.host != socket.gethostname() for hello in hellos.values())
    targets = {
        name: [one for one in hello.targets if not (is_spread and is_loopback(one.address))]
        for name, hello in hellos.items()
    }
    names = list(hellos)
    stride = -(-len(names) // WITNESSES)

    def ask(recruit: StartingDaemon) -> list[tuple[Target, str]]:
        group = names[names.index(recruit.name) % stride :: stride]
        recruit.line.send([target for name in group for target in targets[name]])
        return recruit.line.receive(list[tuple[Target, str]])

    with ThreadPoolExecutor(1) as meanwhile:
        ours = meanwhile.submit(probe, [one for each in targets.values() for one in each])
        theirs = daemons.ask(ask)
    obstacles: dict[Target, list[str]] = defaultdict(list)
    for target, why in ours.result().items():
        obstacles[target].append(f"from here: {why}")
    for recruit in daemons.recruits:
        for target, why in theirs[recruit.name]:
            obstacles[target].append(f"from {recruit.host.name}: {why}")
    return {one.name: _first_good(one, targets[one.name], obstacles) for one in daemons.recruits}


def _first_good(
    recruit: StartingDaemon, targets: list[Target], obstacles: dict[Target, list[str]]
) -> str:
    for target in targets:
        if target not in obstacles:
            return target.address
    tried = [f"  {one.address}: {'; '.join(obstacles[one][:3])}" for one in targets]
    raise ClusterError(
        "\n".join(
            [
                f"node {recruit} has no address that the other nodes and this host all reach:",
                *(tried or ["  it has none but loopback, or none that --listen allows"]),
                "Nodes need TCP connections to each other, and from the host that starts them.",
            ]
        )
    )


def local_address(listen: str) -> str:
    """For a node on this machine."""
    try:
        return next(iter(addresses(listen)), None) or socket.gethostbyname(listen)
    except (OSError, UnicodeError):
        raise InputError(f"this host has no interface or address {listen}.") from None
