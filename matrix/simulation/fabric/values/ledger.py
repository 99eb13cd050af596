"""Knows what each attempt of one graph read and made, and checks what the executor is told."""

from collections import Counter
from dataclasses import dataclass

from matrix.model.records import Result
from matrix.model.states import StateCode
from matrix.simulation.fabric.launcher import Process
from matrix.simulation.fabric.values.files import StoredFile
from matrix.simulation.fabric.values.graphs import CallGraph
from matrix.simulation.fabric.world import Violation


@dataclass(eq=False)
class Product:
    """What one attempt returned or raised. No other attempt has the same value."""

    number: int
    value: bytes
    inputs: list["Product"]
    is_success: bool
    file: StoredFile | None = None

    @property
    def has_failed_to_persist(self) -> bool:
        return self.file is not None and self.file.has_failed_to_persist


class ValueLedger:
    def __init__(self, job: int, graph: CallGraph) -> None:
        self.job = job
        self.graph = graph
        self._by_value: dict[bytes | None, Product] = {}
        self._by_start: dict[tuple[int, float], Product] = {}
        self._peeked: list[Product] = []
        self._without_value: set[int] = set()
        self.starts: Counter[int] = Counter()
        self._latest: dict[int, Process] = {}
        self.recorded: dict[int, Product] = {}
        self.codes: dict[int, int] = {}
        """How each call has ended, as far as the executor knows."""
        self.withdrawn: set[int] = set()
        """The calls for which `Future.cancel` has returned True."""

    def flaw(self, number: int, what: str) -> Violation:
        return Violation(f"call {self.job, number + 1} {what}")

    def is_doomed(self, number: int) -> bool:
        """Whether it may have been granted on the strength of a value that could not be persisted.

        Such a call may start even after it is skipped, and find an input missing.
        """
        lost = {one.number for one in self._by_value.values() if one.has_failed_to_persist}
        for each, call in enumerate(self.graph.calls[:number] if lost else ()):
            if any(p in lost and self.graph.is_pipelined(p, each) for p in call.parents):
                lost.add(each)
        parents = self.graph.calls[number].parents
        return any(p in lost and self.graph.is_pipelined(p, number) for p in parents)

    # What the workers do.

    def on_start(self, process: Process) -> None:
        number = process.attempt.index - 1
        code = StateCode.CANCELLED if number in self.withdrawn else self.codes.get(number)
        if code is not None and not (code == StateCode.SKIPPED and self.is_doomed(number)):
            raise self.flaw(number, "starts, and its future has ended or been cancelled")
        self.starts[number] += 1
        self._latest[number] = process

    def product_of(self, parent: int, value: bytes | None, reader: int) -> Product | None:
        product = self._by_value.get(value)
        if product is None:
            self.on_missing(reader, f"the value of call {parent + 1}")
        elif product.number != parent or not product.is_success:
            raise self.flaw(reader, f"gets {value!r} as the value of call {parent + 1}")
        return product

    def on_missing(self, reader: int, what: str) -> None:
        if not self.is_doomed(reader):
            raise self.flaw(reader, f"misses {what}")

    def add(self, process: Process, inputs: list[Product], *, is_success: bool) -> Product:
        number, value = process.attempt.index - 1, b"%d" % len(self._by_value)
        product = Product(number, value, inputs, is_success)
        self._by_value[value] = self._by_start[number, process.started] = product
        return product

    # What the executor learns.

    def on_peek(self, number: int, result: Result) -> None:
        if result.code == StateCode.SUCCEEDED:
            self._peeked.append(self._by_value[result.outcome.value])

    def on_batch(self, results: dict[int, Result]) -> None:
        """These were recorded in one request, after the earlier batches of their chunk."""
        for number, result in results.items():
            self._on_result(number, result)
        for number, result in results.items():
            for parent in self.graph.calls[number].parents:
                is_near = self.graph.places[parent][0] == self.graph.places[number][0]
                if result.code == StateCode.SUCCEEDED and is_near and parent not in self.recorded:
                    raise self.flaw(number, f"is recorded before its parent {parent + 1}")
                is_apart = parent in self._without_value and parent not in results
                if is_apart and result.code != StateCode.CANCELLED:
                    raise self.flaw(number, "is recorded apart from a parent that is dropped")

    def on_code(self, number: int, code: int) -> None:
        if self.codes.setdefault(number, code) != code:
            raise self.flaw(number, "has ended in two ways")
        if number in self.withdrawn and code != StateCode.CANCELLED:
            raise self.flaw(number, "has a result, although its future was cancelled")

    def on_withdrawn(self, number: int) -> None:
        if number in self._latest and not self._latest[number].has_ended:
            raise self.flaw(number, "is running, and its future says that it is cancelled")
        self.withdrawn.add(number)

    def _on_result(self, number: int, result: Result) -> None:
        self.on_code(number, result.code)
        outcome = result.outcome
        product = self._by_start.get((number, outcome.started))
        if outcome.reason == "output":
            if not (product and product.has_failed_to_persist):
                raise self.flaw(number, "has failed for a file that could be kept")
        elif result.code == StateCode.FAILED and (product is None or product.is_success):
            raise self.flaw(number, "is blamed for a fault")
        elif product and result.code != StateCode.CANCELLED:
            self.recorded[number] = product
            if outcome.value is None and self.graph.is_dropped(number) and product.is_success:
                self._without_value.add(number)
            else:
                self._check_kept(product, result)

    def _check_kept(self, product: Product, result: Result) -> None:
        file, named = product.file, result.outcome.value_file
        names = (file.reference, file.hidden) if file else (None,)
        if result.outcome.value != product.value or named not in names:
            raise self.flaw(product.number, "is recorded without the value that it made")
        if file is not None:
            if not (file.is_persisted and file.synced):
                raise self.flaw(product.number, "is recorded, and its file is not persisted")
            file.is_needed = True

    # Once every future has ended.

    def check_values(self) -> None:
        for product in (*self.recorded.values(), *self._peeked):
            for read in product.inputs:
                if self.recorded.get(read.number) is not read:
                    raise self.flaw(
                        product.number,
                        "is wrong: it read a value that was never recorded",
                    )
        for number, call in enumerate(self.graph.calls):
            are_met = all(self.codes[parent] == StateCode.SUCCEEDED for parent in call.parents)
            if self.codes[number] == StateCode.SKIPPED and are_met:
                raise self.flaw(number, "is skipped, and no parent of it failed")

    def check_starts(self, retries: int) -> None:
        """For a run without faults."""
        for number, call in enumerate(self.graph.calls):
            most = 0 if number in self.withdrawn else 1 + min(call.failures, retries)
            if self.starts[number] > most and not self.is_doomed(number):
                raise self.flaw(number, f"ran {self.starts[number]} times with no fault")
