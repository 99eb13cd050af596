"""Turns what the table says about tasks into their futures' results, on the callback thread."""

import logging
import pickle
import re
import signal
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, NamedTuple, cast

from msgspec import msgpack

from matrix.client.log import log
from matrix.client.query.output import JobOutput, unwritten_output
from matrix.formats.caveats import HOW_TO_WAIT, killed_in_words, unmet_in_words
from matrix.formats.places import places_of, spelled
from matrix.futures.errors import DependencyError, InitializerFailed, TaskError
from matrix.futures.exceptions import PickledError
from matrix.futures.future import TaskFuture
from matrix.futures.results.callback_thread import CallbackThread
from matrix.futures.results.commands import completed
from matrix.futures.results.downloads import Downloads, LazyResult
from matrix.futures.results.log_replay import replay
from matrix.futures.results.printing import Printer
from matrix.futures.wire import SliceResult, Stored, blobs_in, reference_in
from matrix.model.launcher_messages import RAN_AGAIN
from matrix.model.outcome import Caveats, Outcome, Reason
from matrix.model.records import Result
from matrix.model.requests import NewResults
from matrix.model.states import StateCode

Futures = list[TaskFuture[Any] | None]
"""A chunk's futures, by offset. Each is replaced by None when its result is delivered."""

REPEATED_BYTES = 512
"""A result up to this size is copied into dependants that are submitted after it is known."""
_TAIL_BYTES = 2000
_standard_log = logging.getLogger("concurrent.futures")
"""Where the standard pools report an initializer's failure."""
_PICKLE = pickle.PROTO[0]
_CANCELLED = StateCode.CANCELLED.value
"""A plain int, which is quicker to look up."""
_decode_results = msgpack.Decoder(list[Result]).decode
_WITHOUT_RESULT = re.compile(
    b"[%b]"
    % bytes([StateCode.CANCELLED, StateCode.UNPLACEABLE, StateCode.NODE_LOST, StateCode.SKIPPED])
)
_ENDINGS = {
    "exit": "ended its worker",
    "timeout": "ran past its timeout",
    "memory": "used more memory than it asked for",
    "launch": "could not be started",
    "output": "ran, but its output could not be kept",
    "node-lost": "was lost with each node that ran it",
    "unplaceable": "fits on none of the nodes that are left",
}


def has_failed(future: Future[Any]) -> bool:
    return future.done() and (future.cancelled() or future.exception() is not None)


def dependency_error(future: TaskFuture[Any], parent: Future[Any]) -> DependencyError:
    """The error for a task whose parent failed. Its cause is the first failure in the chain."""
    cause = CancelledError() if parent.cancelled() else parent.exception()
    if isinstance(cause, DependencyError):
        cause = cause.__cause__ or cause
    ending = "was cancelled" if isinstance(cause, CancelledError) else f"failed with {cause!r}"
    error = DependencyError(f"{future.title} did not run: a task that it depends on {ending}")
    error.__cause__ = cause
    return error


def _stored_by(outcome: Outcome) -> Sequence[Stored]:
    if outcome.value_file is not None:
        return [outcome.value_file]
    return blobs_in(value) if (value := outcome.value) and value[0] != _PICKLE else ()


class DoneSlice(NamedTuple):
    """The result of the future of a `map`'s slice."""

    answer: SliceResult
    results: LazyResult


class Delivery:
    def __init__(
        self, callbacks: CallbackThread, downloads: Downloads, output: JobOutput, printer: Printer
    ) -> None:
        self._printer = printer
        self._callbacks = callbacks
        self._downloads = downloads
        self._output = output
        self._has_said_unmet = self._has_said_leak = False

    def on_results(self, futures: Futures, new: NewResults) -> None:
        """This and `on_peek` are called on the connection's thread."""
        self._callbacks.post(partial(self._deliver, futures, new))

    def on_peek(self, futures: Futures, batch: bytes) -> None:
        self._callbacks.post(partial(self._deliver_peek, futures, batch))

    def _deliver(self, futures: Futures, new: NewResults) -> None:
        for batch in new.batches:
            for result in _decode_results(batch):
                if (future := futures[result.offset]) is not None:
                    futures[result.offset] = None
                    self.on_recorded(future, result)
        for match in _WITHOUT_RESULT.finditer(new.codes or b""):
            if (future := futures[match.start()]) is not None:
                futures[match.start()] = None
                self.on_code(future, match[0][0])

    def on_recorded(self, future: TaskFuture[Any], result: Result) -> None:
        future.release_inputs()
        value = result.outcome.value
        if result.outcome.value_file or (value and value[0] != _PICKLE):
            future.handles = tuple(map(self._downloads.storage.hold, _stored_by(result.outcome)))
        if future.is_unrecorded:
            future.is_unrecorded = result.code != StateCode.SUCCEEDED
        else:
            self._on_result(future, result)

    def on_found(self, future: TaskFuture[Any], result: Result) -> bool:
        """Give a future the result of an earlier run, on any thread. False if that is unusable."""
        future.handles += tuple(map(self._downloads.storage.hold, _stored_by(result.outcome)))
        try:
            answer = self._answer(future, result)
            if isinstance(answer, LazyResult):
                answer.check()
        except Exception:
            future.handles = ()
            future.value, future.has_file = None, False
            return False
        future.parents = ()
        self._callbacks.succeed(future, answer)
        return True

    def _deliver_peek(self, futures: Futures, batch: bytes) -> None:
        """A lone task's result, perhaps unrecorded. Only a small success is delivered."""
        [future], [result] = futures, _decode_results(batch)
        if future and result.code == StateCode.SUCCEEDED and not _stored_by(result.outcome):
            future.is_unrecorded = True
            self._on_result(future, result)

    def _on_result(self, future: TaskFuture[Any], result: Result) -> None:
        outcome = result.outcome
        if outcome.stdout or outcome.stderr or result.more_output or future.is_streamed:
            self._printer.on_result(future, result)
        if outcome.log:
            replay(outcome.log, future.title, self._downloads)
        if outcome.caveats:
            self._warn(future, outcome.caveats)
        if result.code == _CANCELLED:
            future.handles = ()
            self._callbacks.cancel(future)
            return
        try:
            answer = self._answer(future, result)
            is_raised = outcome.reason is not None and isinstance(answer, PickledError)
            raised = cast(PickledError, answer).exception() if is_raised else None
        except BaseException as error:  # Unpickling may even raise SystemExit.
            future.handles = ()
            self._callbacks.fail(future, error.with_traceback(None))
            return
        if raised is not None:
            future.handles = ()
            self._on_raised(future, raised)
        else:
            self._callbacks.succeed(future, answer)

    def _on_raised(self, future: TaskFuture[Any], error: BaseException) -> None:
        if not isinstance(error, InitializerFailed):
            self._callbacks.fail(future, error)
        elif self._callbacks.refuse(str(error), error.__cause__):
            # The futures fail before this thread hears of any task that is cancelled here.
            _standard_log.critical("matrix: %s. Its tasks are cancelled.", error, exc_info=error)
            future.owner.cancel_all(only_queued=False)

    def _warn(self, future: TaskFuture[Any], caveats: Caveats) -> None:
        if caveats.killed:
            message = "killed the processes that %s left running: %s. %s"
            log.warning(message, future.title, killed_in_words(caveats.killed), HOW_TO_WAIT)
        if words := caveats.worker:
            is_rerun = words.startswith(RAN_AGAIN)
            if is_rerun or not self._has_said_leak:
                self._has_said_leak |= not is_rerun
                log.warning("matrix: %s %s", future.title, words)
        if caveats.unmet and not self._has_said_unmet:
            self._has_said_unmet = True
            log.warning("some tasks, such as %s, %s", future.title, unmet_in_words(caveats.unmet))

    def _answer(self, future: TaskFuture[Any], result: Result) -> object:
        reason, value = result.outcome.reason, result.outcome.value
        if reason in (None, "exit"):
            if value is not None:
                return self._returned(future, result.outcome, value)
            if future.shell is None and reason is None:
                return None  # Its future was gone, so its value was never recorded.
            if future.shell is not None:
                process = completed(future.shell, result, self._output)
                if future.shell.check:
                    process.check_returncode()
                return process
        code = result.outcome.exit_code or 0
        said = self._output.tail(result, "stderr", _TAIL_BYTES).decode(errors="replace")
        if reason == "signal":
            ending = f"was killed by signal {code - 128} ({signal.strsignal(code - 128)})"
        elif fault := unwritten_output(result.outcome):
            ending = f"exited with 0, but {fault}"
        else:
            ending = _ENDINGS[reason or "exit"]
        where = f"on {spelled(places_of(result.nodes, result.hosts))}, in attempt {result.attempts}"
        raise TaskError(f"{future.title} {ending} ({where})\n{said}".strip(), reason or "exit")

    def _returned(self, future: TaskFuture[Any], outcome: Outcome, value: bytes) -> object:
        """What the future is to hold, or its `PickledError`."""
        if len(value) <= REPEATED_BYTES:
            future.value = value
        future.has_file = outcome.value_file is not None
        if future.is_intermediate and outcome.reason is None:
            return None
        if value[0] == _PICKLE:
            return pickle.loads(value)
        reference = reference_in(value)
        handles = [] if future.is_unrecorded else list(future.handles)
        if isinstance(reference, SliceResult):
            return DoneSlice(reference, self._downloads.result(reference.value, handles))
        if outcome.reason is None and self._downloads.storage.has_files:
            return self._downloads.result(value, handles)
        answer, error = LazyResult(self._downloads, value, handles).outcome()
        if error is not None:
            raise error
        return answer

    def on_code(self, future: TaskFuture[Any], code: int) -> None:
        parents = future.parents
        future.release_inputs()
        if code == StateCode.CANCELLED:
            self._callbacks.cancel(future)
        elif code == StateCode.SKIPPED:
            # The parent's own result may still be on its way.
            awaited = set(parents)
            for parent in list(awaited):
                parent.add_done_callback(partial(self._on_parent, future, awaited))
        else:
            reason: Reason = "node-lost" if code == StateCode.NODE_LOST else "unplaceable"
            self._callbacks.fail(future, TaskError(f"{future.title} {_ENDINGS[reason]}", reason))

    def _on_parent(
        self, future: TaskFuture[Any], awaited: set[Future[Any]], parent: Future[Any]
    ) -> None:
        """Posts the failure to the callback thread, as a chain may be deeper than the stack."""
        awaited.discard(parent)
        if has_failed(parent) and not future.done():
            error = dependency_error(future, parent)
            self._callbacks.post(partial(self._callbacks.fail, future, error))
        elif not awaited:
            # Unless a failed parent came first, a parent's peeked result was lost with its node.
            lost = DependencyError(f"{future.title} did not run: a result that it needs was lost")
            self._callbacks.post(partial(self._callbacks.fail, future, lost))
