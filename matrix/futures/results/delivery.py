"""Turns what the table says about tasks into their futures' results, on the callback thread."""

import codecs
import contextlib
import re
import signal
import sys
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

from msgspec import msgpack

from matrix.client.notices import log
from matrix.client.query.output import JobOutput, OutputLost, Stream, unwritten_output
from matrix.client.value_files import JobFiles
from matrix.formats.caveats import HOW_TO_WAIT, killed_in_words, unmet_in_words
from matrix.formats.places import places_of, spelled
from matrix.futures import segments
from matrix.futures.blobs import BlobUploads
from matrix.futures.errors import DependencyError, TaskError
from matrix.futures.future import TaskFuture
from matrix.futures.pickles import load
from matrix.futures.results.callback_thread import CallbackThread
from matrix.futures.results.commands import completed
from matrix.futures.wire import BlobRef, PickledError, reference_in
from matrix.model.outcome import Caveats
from matrix.model.records import Result
from matrix.model.requests import NewResults
from matrix.model.states import StateCode
from matrix.model.values import ValueFile

Futures = list[TaskFuture[Any] | None]
"""A chunk's futures, by offset. Each is replaced by None when its result is delivered."""

REPEATED_BYTES = 512
"""A result up to this size is copied into dependants that are submitted after it is known."""
_TAIL_BYTES = 2000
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
    "output": "ran, but what it printed could not be kept",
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


class _Download:
    def __init__(self, uploads: BlobUploads, files: JobFiles, future: TaskFuture[Any]) -> None:
        self._uploads, self._files, self._future = uploads, files, future

    def blob(self, stored: BlobRef) -> bytes:
        return self._uploads.download(stored, self._future.handles)

    def segments(self, file: ValueFile) -> list[memoryview]:
        with segments.open_whole(str(self._files.fetch(file)), file.size) as stream:
            return segments.read(stream)


class Delivery:
    def __init__(
        self, callbacks: CallbackThread, uploads: BlobUploads, files: JobFiles, output: JobOutput
    ) -> None:
        self._callbacks = callbacks
        self._uploads = uploads
        self._files = files
        self._output = output
        self._has_said_unmet = False

    def on_results(self, futures: Futures, new: NewResults) -> None:
        """This and `on_peek` are called on the connection's thread."""
        self._callbacks.post(partial(self._deliver, futures, new))

    def on_peek(self, futures: Futures, batch: bytes) -> None:
        self._callbacks.post(partial(self._deliver_peek, futures, batch))

    def _deliver(self, futures: Futures, new: NewResults) -> None:
        for batch in new.batches:
            for result in _decode_results(batch):
                if (future := futures[result.offset]) is None:
                    continue
                futures[result.offset] = None
                if future.is_unrecorded:
                    future.is_unrecorded = result.code != StateCode.SUCCEEDED
                else:
                    self._on_result(future, result)
        for match in _WITHOUT_RESULT.finditer(new.codes or b""):
            if (future := futures[match.start()]) is not None:
                futures[match.start()] = None
                self._on_code(future, match[0][0])

    def _deliver_peek(self, futures: Futures, batch: bytes) -> None:
        """A lone task's result, perhaps unrecorded. Only a success without blobs is delivered."""
        [future], [result] = futures, _decode_results(batch)
        value = result.outcome.value
        if (
            future
            and result.code == StateCode.SUCCEEDED
            and (value is None or reference_in(value) is None)
        ):
            future.is_unrecorded = True
            self._on_result(future, result)

    def _on_result(self, future: TaskFuture[Any], result: Result) -> None:
        outcome = result.outcome
        future.parents = ()
        if future.shell is None and (outcome.stdout or outcome.stderr):
            self._echo(result, "stdout")
            self._echo(result, "stderr")
        if outcome.caveats:
            self._warn(future, outcome.caveats)
        if result.code == StateCode.CANCELLED:
            self._callbacks.cancel(future)
            return
        try:
            answer = self._answer(future, result)
        except Exception as error:
            self._callbacks.fail(future, error.with_traceback(None))
            return
        if outcome.reason is not None and isinstance(answer, PickledError):
            self._callbacks.fail(future, answer.exception())
        else:
            self._callbacks.succeed(future, answer)

    def _warn(self, future: TaskFuture[Any], caveats: Caveats) -> None:
        if caveats.killed:
            message = "killed the processes that %s left running: %s. %s"
            log.warning(message, future.title, killed_in_words(caveats.killed), HOW_TO_WAIT)
        if caveats.unmet and not self._has_said_unmet:
            self._has_said_unmet = True
            log.warning("some tasks, such as %s, %s", future.title, unmet_in_words(caveats.unmet))

    def _answer(self, future: TaskFuture[Any], result: Result) -> object:
        reason, value = result.outcome.reason, result.outcome.value
        if reason in (None, "exit"):
            future.has_file = result.outcome.value_file is not None
            if value is not None:
                if len(value) <= REPEATED_BYTES:
                    future.value = value
                if future.is_intermediate and reason is None:
                    return None
                return load(value, _Download(self._uploads, self._files, future))
            if future.shell is None and reason is None:
                return None
            if future.shell is not None:
                process = completed(future.shell, result, self._output)
                if future.shell.check:
                    process.check_returncode()
                return process
        code = result.outcome.exit_code or 0
        if reason == "signal":
            ending = f"was killed by signal {code - 128} ({signal.strsignal(code - 128)})"
        elif fault := unwritten_output(result.outcome):
            ending = f"exited with 0, but {fault}"
        else:
            ending = _ENDINGS[reason or "exit"]
        said = self._output.tail(result, "stderr", _TAIL_BYTES).decode(errors="replace")
        where = f"on {spelled(places_of(result.nodes, result.hosts))}, in attempt {result.attempts}"
        raise TaskError(f"{future.title} {ending} ({where})\n{said}".strip(), reason or "exit")

    def _echo(self, result: Result, stream: Stream) -> None:
        # A stream that is closed or broken must not cost the task its result.
        with contextlib.suppress(OutputLost, OSError, ValueError):
            if (file := getattr(sys, stream)) is not None:
                blocks = self._output.read(result, stream)
                for text in codecs.iterdecode(blocks, "utf-8", "replace"):
                    file.write(text)
                file.flush()

    def _on_code(self, future: TaskFuture[Any], code: int) -> None:
        parents, future.parents = future.parents, ()
        if code == StateCode.CANCELLED:
            self._callbacks.cancel(future)
        elif code == StateCode.SKIPPED:
            # The parent's own result may still be on its way.
            awaited = set(parents)
            for parent in list(awaited):
                parent.add_done_callback(partial(self._on_parent, future, awaited))
        elif code == StateCode.NODE_LOST:
            self._callbacks.fail(
                future, TaskError(f"{future.title} {_ENDINGS['node-lost']}", "node-lost")
            )
        else:
            message = f"{future.title} {_ENDINGS['unplaceable']}"
            self._callbacks.fail(future, TaskError(message, "unplaceable"))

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
