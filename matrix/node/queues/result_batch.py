"""The results that a node has gathered for one chunk, and that one request will record."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from matrix.model.records import Result, TaskRange
from matrix.model.requests import RecordResults
from matrix.model.states import StateCode
from matrix.model.values import ValueFile
from matrix.node.values import not_kept_line

BATCH_BYTES = 2 << 20
_RESULT_BYTES = 256


class ResultBatch:
    def __init__(self, record: RecordResults) -> None:
        self.record = record
        self.files: dict[int, ValueFile] = {
            result.offset: file for result in record.results if (file := result.outcome.value_file)
        }
        """By offset: the files that must be persisted before the request is sent."""
        self._has_deleted = False
        self.size = sum(map(_size_of, record.unfinished + record.results))
        """Roughly, in bytes. Each method that adds returns by how much that grew."""

    def held(self) -> Iterator[TaskRange]:
        for result in self.record.results:
            yield TaskRange(self.record.chunk, result.offset, result.offset + 1, result.generation)
        for tasks, _ in self.record.closed:
            yield tasks

    def add(self, result: Result) -> int:
        if result.outcome.value_file:
            self.files[result.offset] = result.outcome.value_file
        return self.add_all([result])

    def add_all(self, results: list[Result]) -> int:
        """Only `add` takes note of a value file."""
        self.record.results.extend(results)
        self.size += (size := sum(map(_size_of, results)))
        return size

    def add_unfinished(self, attempt: Result) -> int:
        self.record.unfinished.append(attempt)
        self.size += (size := _size_of(attempt))
        return size

    def keep_whole(self) -> None:
        """One of its values was never stored."""
        self._has_deleted = True

    def take_file(self, offset: int) -> ValueFile | None:
        """Give up a value that only later results of this batch needed."""
        file = self.files.pop(offset, None)
        self._has_deleted |= file is not None
        return file

    def split(self) -> tuple["ResultBatch", "ResultBatch | None"]:
        """What to send now, and what is left.

        A batch with a deleted value stays whole: if that result were recorded without its
        dependants', they could never run again.
        """
        if self.size <= BATCH_BYTES or self._has_deleted:
            return self, None
        record, size = self.record, 0
        unfinished, results = record.unfinished, record.results
        # In this order, so that no task's result is recorded before its earlier attempts.
        for count, result in enumerate(unfinished + results):
            if size >= BATCH_BYTES:
                cut = max(0, count - len(unfinished))
                now = replace(record, results=results[:cut], unfinished=unfinished[:count])
                rest = replace(
                    record, results=results[cut:], closed=[], unfinished=unfinished[count:]
                )
                return ResultBatch(now), ResultBatch(rest)
            size += _size_of(result)
        return self, None

    def request(self, errors: Mapping[str, str]) -> RecordResults:
        """`errors` are those of persisting its files."""
        if not (errors or self._has_deleted):
            return self.record
        return replace(
            self.record, results=[self._kept(one, errors) for one in self.record.results]
        )

    def _kept(self, result: Result, errors: Mapping[str, str]) -> Result:
        file = result.outcome.value_file
        if file is None or (result.offset in self.files and file.name not in errors):
            return result
        outcome = replace(result.outcome, value=None, value_file=None)
        if result.offset not in self.files:
            return replace(result, outcome=outcome)
        return replace(
            result,
            code=StateCode.FAILED,
            outcome=replace(outcome, reason="output"),
            more_output=((b"", not_kept_line(errors[file.name])),),
        )


def _size_of(result: Result) -> int:
    outcome = result.outcome
    size = _RESULT_BYTES + len(outcome.value or b"") + len(outcome.log or b"")
    if outcome.stdout or outcome.stderr or result.more_output:
        for streams in ((outcome.stdout, outcome.stderr), *result.more_output):
            size += sum(len(output) for output in streams if isinstance(output, bytes))
    return size
