"""An executor that submits one graph, cancels calls, and deletes the files that nobody needs."""

from matrix.model import requests as r
from matrix.model.command import Command
from matrix.model.job import JobSpec, Python
from matrix.model.node_requests import CancelQueued
from matrix.model.records import Job, Result
from matrix.model.states import StateCode
from matrix.simulation.fabric.checker import ProcessChecker
from matrix.simulation.fabric.client import Script, SimulatedClient
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.executor import SimulatedExecutor
from matrix.simulation.fabric.values.ledger import ValueLedger

FUNCTION = JobSpec(command=Command((b"call",)), directory=b"/", python=Python(b"python", b""))
_SEARCH_S, _POLL_S = 2.0, 0.05


class GraphExecutor(SimulatedExecutor):
    def __init__(
        self,
        cluster: SimulatedCluster,
        client: SimulatedClient,
        checker: ProcessChecker,
        ledger: ValueLedger,
        long_polls: int,
    ) -> None:
        super().__init__(cluster, client, checker, ledger.job, long_polls)
        self.ledger = ledger
        self._graph = ledger.graph
        self._values = cluster.values
        self._appends = 0
        """Those in flight."""
        self.ended_at = 0.0
        """When a future last got its result."""
        self.moved_bytes = 0
        """By the nodes' own count."""

    def open(self, spec: JobSpec = FUNCTION, other: JobSpec | None = None) -> Script[bool]:
        """False if it did not go through. The `other` spec has the id 1."""
        now = self._cluster.world.now
        job = Job(
            id=self.job,
            spec=spec,
            chunks=0,
            submitted=now,
            has_parents=True,
            open_in_epoch=self._epoch,
        )
        return (yield from self._client.submit(job, [], {1: other} if other else {}))

    def append(self, number: int) -> None:
        """Several may be in flight, so chunks arrive in any order."""

        def on_appended(_: None) -> None:
            self._appends -= 1

        chunk = self._graph.chunks[number]
        self._appends += 1
        self.ask(number, r.Append(self.job, number, chunk), on_appended)
        self.expect(number, chunk)

    def withdraw(self, number: int) -> Script[None]:
        """`Future.cancel`, by the steps of `TaskControl.withdraw`."""
        client, world = self._client, self._cluster.world
        task = (self.job, *self._graph.places[number])
        home, deadline = client.home_of(*task[:2]), world.now + _SEARCH_S
        while self.is_connected and number not in self.ledger.codes and world.now < deadline:
            code = yield from client.insist(home, r.CancelWaiting(*task))
            if code not in (StateCode.PROCESSING, None):
                if code == StateCode.CANCELLED and self.is_connected:
                    self.ledger.on_withdrawn(number)
                return
            for node in list(self._cluster.view.by_name) if code is not None else ():
                if (yield from client.ask_node(node, CancelQueued(*task), _SEARCH_S)) == "running":
                    return
            yield _POLL_S

    def close(self) -> Script[None]:
        client = self._client
        while self._appends and self.is_connected:
            yield _POLL_S
        # A simulated client may have resent its Commit to the next epoch, which left the job open.
        end = r.Close(self.job, len(self._graph.calls)) if self.is_connected else r.Cancel(self.job)
        yield from client.insist(client.home_of(self.job), end)
        for file in self._values.disks.existing():
            if file.job == self.job:
                self._values.remove(file)
        yield from client.await_end(self.job)

    def on_peek(self, chunk: int, result: Result) -> None:
        self.ledger.on_peek(self._graph.numbers[chunk][result.offset], result)

    def on_batch(self, chunk: int, results: list[Result]) -> None:
        numbers = self._graph.numbers[chunk]
        self.ledger.on_batch({numbers[result.offset]: result for result in results})
        self.moved_bytes += sum(result.moved_bytes for result in results)

    def on_ended(self, chunk: int, offset: int, code: int) -> None:
        number = self._graph.numbers[chunk][offset]
        self.ledger.on_code(number, code)
        self.ended_at = self._cluster.world.now
        for each in (number, *self._graph.calls[number].parents):
            self._delete_if_unwanted(each)

    def _delete_if_unwanted(self, number: int) -> None:
        product = self.ledger.recorded.get(number)
        if product and product.file and product.file.is_needed:
            is_awaited = any(one not in self.ledger.codes for one in self._graph.dependants[number])
            if not (is_awaited or self._graph.calls[number].is_kept):
                self._values.remove(product.file)
