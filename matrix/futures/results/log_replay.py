"""Gives a call's log records to this program's handlers, and its warnings to the filters."""

import logging
import pickle
import sys
import warnings
from typing import Any

from matrix.client.log import log
from matrix.futures import logs
from matrix.futures.exception_parts import value_of
from matrix.futures.exceptions import with_source
from matrix.futures.log_entries import Route, SentRecord, SentWarning, call_handlers, last_resort
from matrix.futures.results.downloads import Downloads, LazyResult
from matrix.futures.wire import blobs_in

_registries: dict[str, dict[Any, Any]] = {}
"""Which warnings have been shown, for the modules that only workers have imported."""


def replay(value: bytes, title: str, downloads: Downloads) -> None:
    """`value` is the `Outcome.log` of the task with this title. Its blobs are then deleted."""
    try:
        handles = list(map(downloads.storage.hold, blobs_in(value)))
        entries, error = LazyResult(downloads, value, handles).outcome()
    except (MemoryError, OSError) as refusal:
        entries, error = None, refusal
    if error is not None:
        log.warning("matrix: the log of %s cannot be read: %r", title, error)
    for pickled in entries or ():
        try:
            if isinstance(entry := pickle.loads(pickled), SentRecord):
                _handle(_record_of(entry), entry.route)
            elif isinstance(entry, SentWarning):
                _warn(entry)
            else:
                log.warning("matrix: %s %s", title, entry)
        except Exception:  # A handler or a filter of the user's must not break the executor.
            logging.Handler().handleError(logging.makeLogRecord({"msg": f"logged by {title}"}))


def _record_of(sent: SentRecord) -> logging.LogRecord:
    record = logging.makeLogRecord(sent.plain)
    vars(record).update({name: value_of(part) for name, part in sent.others.items()})
    if sent.error is not None:
        error = sent.error.exception()
        record.exc_info = type(error), error, None
    record.exc_text = record.exc_text and with_source(record.exc_text)
    record.stack_info = record.stack_info and with_source(record.stack_info + "\n").rstrip()
    return record


def _handle(record: logging.LogRecord, route: Route) -> None:
    logger = logging.getLogger(record.name)
    if logger.disabled or record.levelno < _own_level(logger):
        return
    if not route.is_filtered:
        if not (verdict := logger.filter(record)):
            return
        record = verdict if isinstance(verdict, logging.LogRecord) else record
    if not (logs.capture or route.sinks or route.top) and logger.hasHandlers():
        logger.callHandlers(record)  # Error trackers hook this.
        return
    route = call_handlers(logger, record, route)
    if logs.capture:  # This program is itself a task.
        is_filtered = route.is_filtered or bool(logger.filters)
        logs.capture.sender.send(record, route._replace(is_filtered=is_filtered))
    else:
        last_resort(record, route)


def _own_level(logger: logging.Logger) -> int:
    """The level that this program has set below the root.

    Workers start with our levels, but a module may set its logger's again as they import it.
    """
    while not logger.level and logger.parent:
        logger = logger.parent
    return logger.level if logger.parent else logging.NOTSET


def _warn(sent: SentWarning) -> None:
    warning, place = sent.warning.exception(), (sent.filename, sent.line)
    assert isinstance(warning, Warning)
    name = sent.module or sent.filename.removesuffix(".py")
    if (module := sys.modules.get(name)) is not None:
        registry = vars(module).setdefault("__warningregistry__", {})
    else:
        registry = _registries.setdefault(name, {})
    try:
        warnings.warn_explicit(warning, type(warning), *place, name, registry)
    except Warning:  # The call has gone on, as its own filters let it.
        warnings.showwarning(warning, type(warning), *place)
