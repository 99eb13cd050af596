"""Collects what a call logs and warns, for its `Outcome.log`."""

import logging
import os
import pickle
import sys
import threading
from collections import deque
from types import FrameType
from typing import Any

from matrix.futures import current
from matrix.futures.exception_parts import part_of
from matrix.futures.exceptions import PickledError
from matrix.futures.log_entries import (
    CONSOLE,
    EVERYWHERE,
    NOWHERE,
    Entry,
    Route,
    SentRecord,
    SentWarning,
    call_handlers,
    last_resort,
)
from matrix.futures.pickles import Pickled
from matrix.futures.wire import ATOMS, PROTOCOL
from matrix.futures.worker.values import WorkerValues
from matrix.launcher.workers import worker_main
from matrix.model.outcome import INLINE_BYTES

MAX_LOG_BYTES = 8 << 20
"""Of one call. Beyond that, the middle is dropped."""
_LAST_BYTES = INLINE_BYTES - 1024
_ONLY_LAST = "did not end, so all that is left of its log is its last warnings and errors"


class _Latest:
    """The latest entries that fit."""

    def __init__(self, limit: int) -> None:
        self.entries: deque[bytes] = deque()
        self.dropped = 0
        self._room = limit

    def add(self, entry: bytes) -> None:
        self.entries.append(entry)
        self._room -= len(entry) + 8
        while self._room < 0:
            self._room += len(self.entries.popleft()) + 8
            self.dropped += 1


class _CallLog:
    def __init__(self) -> None:
        self._first: list[bytes] = []
        self._size = 0
        self._rest = _Latest(MAX_LOG_BYTES // 2)
        self.warnings = _Latest(_LAST_BYTES)

    def add(self, entry: bytes) -> None:
        self._size += len(entry)
        if self._size <= MAX_LOG_BYTES // 2:
            self._first.append(entry)
        else:
            self._rest.add(entry)

    def entries(self) -> list[bytes]:
        count, most = self._rest.dropped, MAX_LOG_BYTES >> 20
        gap = f"logged over {most} MiB, so {count:,} records or warnings are dropped here"
        return [*self._first, *([_dump(gap)] if count else []), *self._rest.entries]


class LogSender:
    def __init__(self, values: WorkerValues, levels: dict[str, int], *, prints: bool) -> None:
        """`levels` are the client's. If it `prints`, the last resort is the worker's own."""
        self._values = values
        self._levels = levels
        self._prints = prints
        self._log: _CallLog | None = None
        self._lock = threading.RLock()
        """A signal handler may log."""
        self._last_log = worker_main.last_log

    def take(self) -> bytes | None:
        if self._log is None:
            return None
        with self._lock:
            log, self._log = self._log, None
            if log.warnings.entries and self._last_log >= 0:
                os.ftruncate(self._last_log, 0)
        # Never a value file: a call has only one, for its result.
        pickled = Pickled.of(log.entries(), False)
        try:
            return self._values.store(pickled, INLINE_BYTES)
        except Exception as error:  # The log must not cost the call its result.
            lost = f"lost all of its log but its last warnings and errors: {error!s:.500}"
            return _dump([_dump(lost), *log.warnings.entries])

    def on_warning(self, warning: Warning, filename: str, line: int) -> None:
        sent = SentWarning(PickledError.of(warning), filename, line, _module_at(filename))
        self._add(sent, is_warning=True)

    def on_record(
        self, logger: logging.Logger, record: logging.LogRecord, *, is_basic: bool
    ) -> None:
        route = Route(is_filtered=bool(logger.filters), is_basic=is_basic)
        self.send(record, call_handlers(logger, record, route))

    def send(self, record: logging.LogRecord, route: Route) -> None:
        """This process's handlers have had it."""
        # A level that was lowered for a function's own handlers is not meant for the client's.
        is_own = route.sinks - {NOWHERE} and record.levelno < self._client_level(record.name)
        if is_own or EVERYWHERE in route.sinks:
            return
        if self._prints and last_resort(record, route):
            is_shown = current.spec and current.spec.is_streamed
            route = route._replace(sinks=frozenset([CONSOLE if is_shown else NOWHERE]))
        try:
            self._add(_sendable(record, route), is_warning=record.levelno >= logging.WARNING)
        except Exception:  # As when its arguments do not fit its format.
            logging.Handler().handleError(record)

    def _client_level(self, name: str) -> int:
        while name not in self._levels:
            name = name.rpartition(".")[0]
        return self._levels[name]

    def _add(self, entry: Entry, *, is_warning: bool) -> None:
        pickled = _dump(entry)
        with self._lock:
            log = self._log = self._log or _CallLog()
            log.add(pickled)
            if is_warning and len(pickled) < _LAST_BYTES // 2:
                log.warnings.add(pickled)
                if self._last_log >= 0:
                    # Unpickling ignores whatever is left of a longer one.
                    os.pwrite(self._last_log, _dump([_dump(_ONLY_LAST), *log.warnings.entries]), 0)


def _dump(thing: object) -> bytes:
    return pickle.dumps(thing, PROTOCOL)


def _sendable(record: logging.LogRecord, route: Route) -> SentRecord:
    fields = vars(record) | {"exc_info": None}
    error = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
    if error is not None and record.exc_info:
        fields["exc_text"] = record.exc_text or logging.Formatter().formatException(record.exc_info)
    is_structured = type(record.msg) is dict and not record.args
    if not is_structured and not (type(record.msg) is str and _is_plain(record.args)):
        fields |= {"msg": record.getMessage(), "args": ()}
    plain = {name: thing for name, thing in fields.items() if _is_plain(thing)}
    others = {name: part_of(fields[name]) for name in fields.keys() - plain.keys()}
    return SentRecord(plain, others, None if error is None else PickledError.of(error), route)


def _is_plain(thing: Any) -> bool:
    return type(thing) in ATOMS or (type(thing) is tuple and ATOMS.issuperset(map(type, thing)))


def _module_at(filename: str) -> str | None:
    """The name that filters match. `showwarning` is not told it."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != filename:
        frame = frame.f_back
    name = frame and frame.f_globals.get("__name__")
    return name if isinstance(name, str) else None
