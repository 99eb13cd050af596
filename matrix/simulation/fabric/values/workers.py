"""Makes the calls of graphs as workers do: gathers the inputs, computes, and writes the value."""

from collections.abc import Callable
from functools import partial

from matrix.model.job import CHUNK_TASKS
from matrix.model.requests import RESULTS_PER_REQUEST, GetResults
from matrix.model.values import FILE_BYTES, ValueFile
from matrix.simulation.fabric.client import Script, SimulatedClient
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.launcher import Behaviour, Process, Returned
from matrix.simulation.fabric.values.files import StoredFile
from matrix.simulation.fabric.values.ledger import Product, ValueLedger
from matrix.simulation.fabric.values.service import Then, for_all

_MISSES_INPUT = Returned(exit_code=1, value=b"a LookupError")


class SimulatedWorkers:
    """Those of every node. If it `hides_files`, no node learns where a file is, or how large."""

    def __init__(self, cluster: SimulatedCluster, *, hides_files: bool = False) -> None:
        self._cluster = cluster
        self._hides_files = hides_files
        self._clients: dict[str, SimulatedClient] = {}
        """By node."""
        self.ledgers: dict[int, ValueLedger] = {}
        """By job, of this epoch."""
        cluster.on_restart.append(self._on_restart)

    def behave(self, process: Process) -> Behaviour:
        if (ledger := self.ledgers.get(process.job)) is None:
            return Behaviour(0.001, exit_code=1)  # Its executor has ended with the last epoch.
        ledger.on_start(process)
        services = self._cluster.values
        if process.attempt.parent_values and (strike := services.trigger):
            services.trigger = None
            strike(process.node)
        return Behaviour(0.0, call=partial(self._gather, process, ledger))

    def _on_restart(self) -> None:
        for client in self._clients.values():
            client.kill()
        self._clients, self.ledgers = {}, {}

    def _client_on(self, node: str) -> SimulatedClient:
        if node not in self._clients:
            name = f"workers of {self._cluster.hosts[node].address}"
            self._clients[node] = SimulatedClient(self._cluster, name, follows_restarts=False)
        return self._clients[node]

    def _gather(
        self, process: Process, ledger: ValueLedger, finish: Callable[[Returned], None]
    ) -> None:
        """The values that the node has not given come from the table, in one round trip."""
        if process.has_ended:
            return
        graph, number = ledger.graph, process.attempt.index - 1
        given, parents = process.attempt.parent_values or {}, graph.calls[number].parents
        values: dict[int, bytes | None] = {}
        missing: dict[tuple[int, int], list[int]] = {}
        for parent in parents:
            chunk, offset = graph.places[parent]
            if (position := chunk * CHUNK_TASKS + offset) in given:
                values[parent] = given[position]
            else:
                missing.setdefault((chunk, offset // RESULTS_PER_REQUEST), []).append(offset)

        def fetch(request: GetResults, then: Then) -> Script[None]:
            client = self._client_on(process.node)
            results = yield from client.insist(client.home_of(process.job, request.chunk), request)
            for offset, result in zip(request.offsets, results, strict=True):
                parent = graph.numbers[request.chunk][offset]
                values[parent] = result.outcome.value if result else None
            then()

        def on_values() -> None:
            if process.has_ended:
                return
            found = (ledger.product_of(parent, values[parent], number) for parent in parents)
            if len(inputs := list(filter(None, found))) == len(parents):
                self._read(process, ledger, inputs, finish, 0)
            else:
                finish(_MISSES_INPUT)

        for_all(
            (GetResults(process.job, chunk, offsets) for (chunk, _), offsets in missing.items()),
            lambda request, then: self._client_on(process.node).run(fetch(request, then)),
            on_values,
        )

    def _read(
        self,
        process: Process,
        ledger: ValueLedger,
        inputs: list[Product],
        finish: Callable[[Returned], None],
        start: int,
    ) -> None:
        """One file after another, as unpickling does."""
        number = process.attempt.index - 1
        if process.has_ended:
            return
        for at in range(start, len(inputs)):
            if (file := inputs[at].file) is None or file.is_on(process.node):
                continue
            if not (file.is_persisted and file.synced):
                ledger.on_missing(number, f"the file of call {inputs[at].number + 1}")
                finish(_MISSES_INPUT)
                return
            again = partial(self._read, process, ledger, inputs, finish, at)
            self._cluster.values.by_node[process.node].fetch(file, again)
            return
        world, call = self._cluster.world, ledger.graph.calls[number]
        is_large, is_success = call.size >= FILE_BYTES, process.attempt.number > call.failures
        is_kept = process.is_fused and is_success
        writing_s = is_large * call.size / world.costs.write_bytes_s

        def store(product: Product) -> tuple[ValueFile | None, float]:
            if is_large:
                product.file = self._cluster.values.disks.write(
                    process.node, process.job, call.size
                )
            return self._named(product.file) if product.file else None, writing_s

        def end() -> None:
            if not process.has_ended:
                product = ledger.add(process, inputs, is_success=is_success)
                read = tuple(self._named(one.file) for one in inputs if one.file)
                if is_kept:
                    finish(Returned(0, product.value, None, read, partial(store, product)))
                else:
                    finish(Returned(int(not is_success), product.value, store(product)[0], read))

        world.after(call.seconds + (0 if is_kept else writing_s), end)

    def _named(self, file: StoredFile) -> ValueFile:
        return file.hidden if self._hides_files else file.reference
