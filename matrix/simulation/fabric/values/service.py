"""What a simulated daemon does with value files: it persists, discards, repairs and fetches."""

import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol, TypeVar

from matrix.model.values import Discard, Persist, Repair, ValueOrder
from matrix.node.node import Node
from matrix.node.output import Output
from matrix.simulation.fabric.links import Purpose
from matrix.simulation.fabric.network import Network
from matrix.simulation.fabric.shell import SimulatedShell
from matrix.simulation.fabric.values.files import DIRECTORY, StoredFile, ValueDisks
from matrix.simulation.fabric.world import Violation, World
from zht.view import View

T = TypeVar("T")
Then = Callable[[], None]
RETRY_S = 0.5


def keepers(name: str, view: View) -> list[str]:
    writer = name.rpartition("-")[0]
    staying = [member.name for member in view.members if not member.draining]
    return sorted(staying, key=lambda n: (n != writer, zlib.crc32(f"{name}{n}".encode())))[:2]


def for_all(items: Iterable[T], begin: Callable[[T, Then], None], then: Then) -> None:
    """Begin each at once, and go on when every one has called back."""
    left = 1

    def on_done() -> None:
        nonlocal left
        left -= 1
        if not left:
            then()

    for item in items:
        left += 1
        begin(item, on_done)
    on_done()


class FileHost(Protocol):
    name: str
    address: str
    node: Node
    shell: SimulatedShell[Output]

    def refuses_file(self) -> bool: ...

    def after_a_call(self, then: Then) -> None: ...


class ValueServices:
    """Those of one epoch."""

    def __init__(self, world: World, network: Network) -> None:
        self.world = world
        self.network = network
        self.disks = ValueDisks()
        self.by_node: dict[str, SimulatedValueService] = {}
        self.sync_s = world.costs.file_sync_s
        self.trigger: Callable[[str], None] | None = None
        """Is called once, with the next node that holds a call's result and starts a dependant."""


class SimulatedValueService:
    """Of one incarnation of a node."""

    def __init__(self, services: ValueServices, host: FileHost) -> None:
        self._services = services
        self._world, self._links = services.world, services.network.links
        self._disks = services.disks
        self._host, self._node, self._shell = host, host.node, host.shell
        self._me = host.name
        self._fetching: dict[StoredFile, list[Then]] = {}
        services.by_node[host.name] = self

    def obey(self, order: ValueOrder) -> None:
        match order:
            case Persist():
                files = [self._disks[file] for file in order.files]
                for_all(files, self._persist, partial(self._on_persisted, order.id, files))
            case Discard():
                for file in map(self._disks.__getitem__, order.files):
                    if file.is_to_persist and not file.has_failed_to_persist:
                        raise Violation(f"{self._me} discards a file that it has asked to persist")
                    self._disks.delete(file)
            case Repair():
                files = [file for file in self._disks.existing() if self._me in file.synced]
                answer = partial(self._shell.event, partial(self._node.on_repaired, order.view))
                for_all(files, partial(self._copy, "repair"), answer)

    def fetch(self, file: StoredFile, then: Then) -> None:
        """Calls `then` once the file is here, or is nowhere. It waits for a node that is down."""
        if file.is_on(self._me):
            then()
        elif file in self._fetching:
            self._fetching[file].append(then)
        else:
            self._fetching[file] = [then]
            self._try_to_fetch(file)

    def _try_to_fetch(self, file: StoredFile) -> None:
        if not self._shell.is_alive:
            return
        if file.is_on(self._me) or not file.synced:
            for then in self._fetching.pop(file):
                then()
            return

        def arrive(source: str) -> None:
            if source in file.synced and self._reaches(source):
                file.cached.append(self._me)
            self._try_to_fetch(file)

        if source := next(filter(self._reaches, file.synced), None):
            node = None if source == DIRECTORY else source
            self._links.carry(node, self._me, file.size, "read", partial(arrive, source))
        else:
            self._world.after(RETRY_S, partial(self._try_to_fetch, file))

    def _persist(self, file: StoredFile, then: Then) -> None:
        if self._me not in file.cached:
            raise Violation(f"{self._me} is to persist a file that it does not have")
        file.is_to_persist = True

        def on_synced() -> None:
            if not self._shell.is_alive:
                return
            if self._host.refuses_file():
                file.has_failed_to_persist = True
                then()
            elif self._node.peers.cluster.is_shared:
                file.synced += [DIRECTORY] * file.exists
                then()
            else:
                file.synced += [self._me] * file.exists
                self._copy("persist", file, then)

        def sync() -> None:
            delay_s = self._world.about(self._services.sync_s)
            self._world.after(delay_s, partial(self._host.after_a_call, on_synced))

        if self._node.peers.cluster.is_shared:
            self._links.carry(self._me, None, file.size, "persist", sync)
        else:
            sync()

    def _on_persisted(self, order: int, files: list[StoredFile]) -> None:
        errors = {file.name: "no space" for file in files if file.has_failed_to_persist}
        for file in files:
            file.is_persisted = not file.has_failed_to_persist
        self._shell.event(partial(self._node.on_persisted, order, errors))

    def _copy(self, purpose: Purpose, file: StoredFile, then: Then) -> None:
        """Until each node that is to keep the file in the latest view has it."""
        if not self._shell.is_alive:
            return
        lacking = [n for n in keepers(file.name, self._node.peers.view) if n not in file.synced]
        again = partial(self._copy, purpose, file, then)

        def arrive(target: str) -> None:
            if file.exists and target not in file.synced and self._reaches(target):
                file.synced.append(target)
            again()

        if not (lacking and file.exists):
            then()
        elif target := next(filter(self._reaches, lacking), None):
            self._links.carry(self._me, target, file.size, purpose, partial(arrive, target))
        else:
            self._world.after(RETRY_S, again)

    def _reaches(self, place: str) -> bool:
        if place == DIRECTORY or not self._shell.is_alive:
            return self._shell.is_alive
        other, blocked = self._services.by_node[place], self._services.network.blocked
        route = self._host.address, other._host.address
        return other._shell.is_alive and route not in blocked and route[::-1] not in blocked
