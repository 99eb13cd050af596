"""What a simulated daemon does with value files. The production `Copies` decides where they go."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol, TypeVar

from matrix.daemon.values.copies import Copies, Copy, Persisted, Repaired
from matrix.model.values import Discard, Persist, Repair, ValueOrder
from matrix.node.node import Node
from matrix.node.output import Output
from matrix.node.state import Phase
from matrix.simulation.fabric.links import Purpose
from matrix.simulation.fabric.network import Network
from matrix.simulation.fabric.shell import SimulatedShell
from matrix.simulation.fabric.values.files import DIRECTORY, StoredFile, ValueDisks
from matrix.simulation.fabric.world import Violation, World
from zht.view import View

T = TypeVar("T")
Then = Callable[[], None]
RETRY_S = 0.1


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
        """Is called once, with the next node that starts a call before its parent is recorded."""

    def remove(self, file: StoredFile) -> None:
        """As its executor does, but at once and everywhere."""
        file.is_removed = True
        for node in dict.fromkeys((file.reference.writer, *file.synced)):
            if node != DIRECTORY:
                self.by_node[node].forget(file)
        self.disks.delete(file)


class SimulatedValueService:
    """Of one incarnation of a node. `Copies` is the last one's, as after an eviction."""

    def __init__(self, services: ValueServices, host: FileHost) -> None:
        self._services = services
        self._world, self._links = services.world, services.network.links
        self._disks = services.disks
        self._host, self._node, self._shell = host, host.node, host.shell
        self._me = host.name
        self._fetching: dict[StoredFile, list[Then]] = {}
        self._persisting: dict[int, list[StoredFile]] = {}
        self._view: View | None = None
        last = services.by_node.get(host.name)
        self._copies: Copies = last._copies if last else Copies(host.name)
        self._copies.forget_orders()
        self._is_shared = host.node.peers.cluster.is_shared
        services.by_node[host.name] = self

    def obey(self, view: View, orders: Iterable[ValueOrder]) -> None:
        if not self._is_shared and view is not self._view:
            self._view = view
            self._copies.on_view(view)
        for order in orders:
            match order:
                case Persist():
                    self._persist(order)
                case Discard():
                    for file in map(self._disks.__getitem__, order.files):
                        if file.is_to_persist and not file.has_failed_to_persist:
                            raise Violation(f"{self._me} discards a file that is to be persisted")
                        self._disks.delete(file)
                case Repair():
                    self._copies.repair(order.view)
        self._act()

    def forget(self, file: StoredFile) -> None:
        self._copies.remove(file.job, [file.reference])
        self._act()

    def fetch(self, file: StoredFile, then: Then) -> None:
        """Calls `then` once the file is here, or is nowhere. It waits for a node that is down."""
        if file in self._fetching:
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

    def _persist(self, order: Persist) -> None:
        files = self._persisting[order.id] = [self._disks[file] for file in order.files]
        for file in files:
            if self._me not in file.cached and not file.is_removed:
                raise Violation(f"{self._me} is to persist a file that it does not have")
            file.is_to_persist = True
        if self._is_shared:
            errors: dict[str, str] = {}
            for_all(
                files, partial(self._write_back, errors), partial(self._answer, order.id, errors)
            )
        else:
            for file in files:
                file.synced += [self._me] * file.exists
            self._copies.persist(Persist(order.id, order.job, [file.reference for file in files]))

    def _write_back(self, errors: dict[str, str], file: StoredFile, then: Then) -> None:
        def on_synced() -> None:
            if self._host.refuses_file():
                errors[file.name] = "no space"
            elif self._shell.is_alive and file.exists:
                file.synced.append(DIRECTORY)
            then()

        self._links.carry(self._me, None, file.size, "persist", partial(self._sync, on_synced))

    def _sync(self, then: Then) -> None:
        delay_s = self._world.about(self._services.sync_s)
        self._world.after(delay_s, partial(self._host.after_a_call, then))

    def _answer(self, order: int, errors: dict[str, str]) -> None:
        if self._shell.is_alive:
            for file in self._persisting.pop(order):
                file.has_failed_to_persist = file.name in errors
                file.is_persisted = not file.has_failed_to_persist
            self._shell.event(partial(self._node.on_persisted, order, errors))

    # Without a shared directory.

    def _act(self) -> None:
        for action in self._copies.take_actions():
            match action:
                case Copy():
                    self._send(action)
                case Persisted(order, errors):
                    self._answer(order, errors)
                case Repaired(view) if self._node.state.phase is Phase.UP:
                    self._node.on_repaired(view)  # Nothing waits for it, so it needs no turn.
                case Repaired(view):
                    self._shell.event(partial(self._node.on_repaired, view))

    def _send(self, copy: Copy) -> None:
        """It goes on through this node's later incarnations."""
        file, to = self._disks[copy.file], copy.to.name
        if not self._copies.is_wanted(copy) or self._me not in file.synced:
            return
        if self._latest._reaches(to):
            purpose: Purpose = "persist" if copy.is_urgent else "repair"
            size = 0 if to in file.synced else file.size
            store = partial(self._services.by_node[to]._sync, partial(self._on_sent, copy))
            self._links.carry(self._me, to, size, purpose, store)
        else:
            self._world.after(RETRY_S, partial(self._send, copy))

    def _on_sent(self, copy: Copy) -> None:
        file, other = self._disks[copy.file], self._services.by_node[copy.to.name]
        view = self._copies.view
        if not (
            file.exists and self._latest._reaches(other._me) and other._copies.accepts_from(view)
        ):
            self._world.after(RETRY_S, partial(self._send, copy))
            return
        if other._me not in file.synced and other._host.refuses_file():
            file.was_refused = True
            self._copies.on_refused(copy, "no space")
        else:
            file.synced += [other._me] * (other._me not in file.synced)
            other._copies.on_received(copy.job, copy.file, self._me, view)
            other._act()
            self._copies.on_copied(copy)
        self._latest._act()

    @property
    def _latest(self) -> "SimulatedValueService":
        return self._services.by_node[self._me]

    def _reaches(self, place: str) -> bool:
        if place == DIRECTORY or not self._shell.is_alive:
            return self._shell.is_alive
        other, blocked = self._services.by_node[place], self._services.network.blocked
        route = self._host.address, other._host.address
        return other._shell.is_alive and route not in blocked and route[::-1] not in blocked
