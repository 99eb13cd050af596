"""What a call's log holds, and how a record passes the handlers of a worker and then a client."""

import logging
import sys
from typing import Any, NamedTuple

from matrix.futures.exception_parts import PickledPart
from matrix.futures.exceptions import PickledError

CONSOLE, NOWHERE, EVERYWHERE = "console", "nowhere", "everywhere"
"""Sinks that are no file. A queue or a socket leads `EVERYWHERE`: its reader has the handlers."""


class Route(NamedTuple):
    """What has been done with a record so far."""

    sinks: frozenset[str] = frozenset()
    """Where it has been written."""
    top: str | None = None
    """The logger that did not let it propagate."""
    is_filtered: bool = False
    """Its logger's filters have seen it."""
    is_basic: bool = False
    """With no handler, it is due the format of `basicConfig`."""


class SentRecord(NamedTuple):
    plain: dict[str, Any]
    """Its attributes that are numbers, strings and the like."""
    others: dict[str, PickledPart]
    error: PickledError | None
    route: Route


class SentWarning(NamedTuple):
    warning: PickledError
    filename: str
    line: int
    module: str | None


Entry = SentRecord | SentWarning | str
"""A string says what was dropped. A log is the value of a list of entries' pickles."""


def sink_of(handler: logging.Handler) -> str:
    """Where it writes. A record goes to each sink once, be that from the worker or the client."""
    if isinstance(handler, logging.NullHandler):
        return NOWHERE
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename
    if getattr(handler, "stream", 0) in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        return CONSOLE
    if (more := sys.modules.get("logging.handlers")) and isinstance(
        handler, more.QueueHandler | more.SocketHandler
    ):
        return EVERYWHERE
    return type(handler).__qualname__


def call_handlers(logger: logging.Logger, record: logging.LogRecord, route: Route) -> Route:
    """As `Logger.callHandlers` does, but with no last resort, and once for each sink."""
    sinks, top = set(route.sinks), route.top
    if top is not None:
        logging.getLogger(top)  # Only a logger that exists is a parent.
    each: logging.Logger | None = logger
    while each:
        for handler in each.handlers:
            sink = sink_of(handler)
            if record.levelno < handler.level:
                sinks.add(NOWHERE)
            elif sink not in route.sinks:
                sinks.add(sink)
                handler.handle(record)
        if not each.propagate or each.name == top:
            top = each.name
            break
        each = each.parent
    return route._replace(sinks=frozenset(sinks), top=top)


def last_resort(record: logging.LogRecord, route: Route) -> bool:
    """Print a record that has found no handler, as `logging` would. Returns whether it did."""
    handler = logging.lastResort
    if route.is_basic:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
    if route.sinks or not handler or record.levelno < handler.level:
        return False
    handler.handle(record)
    return True
