"""Finds out which of a host's addresses others can reach.

Connecting proves nothing, as many hosts have the same address on a private bridge. So each host
answers with a random token of its own. It adds its boot clock, as this is the quickest way that the
starter has to read that.
"""

import ipaddress
import os
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from matrix.daemon.handshake import Endpoint
from zht.net.shell import now

PROBE_S = 3.0
_READING = struct.Struct("!d")


def addresses(listen: str | None) -> list[str]:
    """This host's addresses, or those that `listen` names: an interface, an address or a network.

    The address that the host's name resolves to comes first, and loopback last.
    """
    import psutil

    states = psutil.net_if_stats()
    found = [
        entry.address
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
        and (interface not in states or states[interface].isup)
        and (listen in (None, interface) or _is_within(entry.address, listen))
    ]
    named = None
    with suppress(OSError):
        named = socket.gethostbyname(socket.gethostname()) if found[1:] else None
    return sorted(found, key=lambda address: (is_loopback(address), address != named))


def is_loopback(address: str) -> bool:
    return address.startswith("127.")


def _is_within(address: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(address) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False


class Beacon:
    """Answers whoever connects to one of its addresses, until it is closed."""

    def __init__(self, candidates: list[str]) -> None:
        token = os.urandom(8).hex()
        self._sockets = [socket.create_server((address, 0)) for address in candidates]
        self.endpoints = [
            Endpoint(address, listener.getsockname()[1], token)
            for address, listener in zip(candidates, self._sockets, strict=True)
        ]
        for listener in self._sockets:
            threading.Thread(target=_answer, args=(listener, token), daemon=True).start()

    def close(self) -> None:
        for listener in self._sockets:
            listener.shutdown(socket.SHUT_RDWR)


def _answer(listener: socket.socket, token: str) -> None:
    with listener, suppress(OSError):
        while True:
            with listener.accept()[0] as connection, suppress(OSError):
                connection.sendall(token.encode() + _READING.pack(now()))


def probe(endpoints: list[Endpoint]) -> dict[Endpoint, str]:
    """Returns the endpoints that cannot be reached from here, each with the reason."""
    with ThreadPoolExecutor(128) as threads:
        reasons = threads.map(_why_unreachable, endpoints)
        return {endpoint: why for endpoint, why in zip(endpoints, reasons, strict=True) if why}


def _why_unreachable(endpoint: Endpoint) -> str | None:
    try:
        read_boot_clock(endpoint)
    except OSError as error:
        return (error.strerror or str(error)).lower()
    return None


def read_boot_clock(endpoint: Endpoint) -> float:
    """Raises OSError unless the endpoint's own host answers."""
    token = endpoint.token.encode()
    with socket.create_connection((endpoint.address, endpoint.port), PROBE_S) as connection:
        answer = connection.recv(size := len(token) + _READING.size)
    if len(answer) != size or not answer.startswith(token):
        raise ConnectionError("another host answers")
    reading: float = _READING.unpack_from(answer, len(token))[0]
    return reading
