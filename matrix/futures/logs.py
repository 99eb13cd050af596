"""Gives a worker its client's log levels and warning filters, and captures what passes them.

The rest is imported when a call first logs: `worker.call_log` sends, `results.log_replay` receives.
"""

import functools
import logging
import os
import pickle
import sys
import threading
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

from matrix.futures import current
from matrix.futures.wire import PROTOCOL

if TYPE_CHECKING:
    from matrix.futures.worker.call_log import LogSender
    from matrix.futures.worker.values import WorkerValues


class WarningFilter(NamedTuple):
    action: str
    message: Any
    category: tuple[str, str]
    """Its module and name, so that a worker need not import it."""
    module: Any
    line: int


class LogSettings(NamedTuple):
    levels: dict[str, int]
    """By logger, where that differs from its parent. The root's name is empty."""
    disabled: int
    filters: list[WarningFilter]


class _SettingsCache:
    """It is asked at every `submit`."""

    def __init__(self) -> None:
        self._answers: dict[object, bool] = vars(logging.root)["_cache"]
        """`logging` empties this whenever any level is set."""
        self._filters: list[Any] | None = None
        self._settings = b""

    def get(self) -> bytes:
        """For `WorkerSetup.logging`. The same object, until workers must know of a change."""
        if self not in self._answers or warnings.filters != self._filters:
            self._answers[self] = False
            self._filters = filters = list(warnings.filters)
            now = LogSettings(_levels(), logging.root.manager.disable, _decisive(filters))
            if not self._settings or pickle.loads(self._settings) != now:
                self._settings = pickle.dumps(now, PROTOCOL)
        return self._settings


client_settings = _SettingsCache().get


def _levels() -> dict[str, int]:
    return {"": logging.root.level} | {
        name: logger.level
        for name, logger in sorted(logging.root.manager.loggerDict.copy().items())
        if isinstance(logger, logging.Logger)
        and logger.parent
        and logger.level not in (logging.NOTSET, logger.parent.getEffectiveLevel())
    }


def _decisive(filters: list[Any]) -> list[WarningFilter]:
    """Those that raise, with all that precede them, and those that show what Python would hide.

    The client applies the rest. Libraries add such as they are imported, which must not cost the
    workers their lives.
    """
    last = max((at for at, one in enumerate(filters) if one[0] == "error"), default=-1)
    return [
        WarningFilter(action, message, (category.__module__, category.__qualname__), module, line)
        for at, (action, message, category, module, line) in enumerate(filters)
        if at <= last or (action != "ignore" and category.__module__ in ("builtins", "__main__"))
    ]


capture: "LogCapture | None" = None
"""This process's, if it is a worker whose client takes logs."""


class LogCapture:
    """It adds no handler. So `basicConfig` works, and no function's configuration removes it."""

    def __init__(self, settings: bytes | None, values: "WorkerValues") -> None:
        self._values = values
        self._sender: LogSender | None = None
        self._making = threading.RLock()
        self._is_basic = False
        spec = current.spec
        self._prints = bool(spec and (spec.is_streamed or spec.stderr != "keep"))
        """Its standard error is watched or redirected, and gets what it would with no client."""
        if settings is not None:
            self._settings: LogSettings = pickle.loads(settings)
            _apply(self._settings)
            self._hook_records()
            if not self._prints:
                self._hook_warnings()
            _set_capture(self)
            # Nothing would take a forked child's log.
            os.register_at_fork(after_in_child=lambda: _set_capture(None))

    def take(self) -> bytes | None:
        """The `Outcome.log` of the call that has just ended."""
        return self._sender.take() if self._sender and capture else None

    @property
    def sender(self) -> "LogSender":
        if self._sender is None:
            from matrix.futures.worker.call_log import LogSender

            with self._making:
                levels = self._settings.levels
                self._sender = self._sender or LogSender(self._values, levels, prints=self._prints)
        return self._sender

    def _hook_records(self) -> None:
        call_handlers, configure = logging.Logger.callHandlers, logging.basicConfig

        def on_record(logger: logging.Logger, record: logging.LogRecord) -> None:
            if capture:
                self.sender.on_record(logger, record, is_basic=self._is_basic)
            else:
                call_handlers(logger, record)

        @functools.wraps(configure)
        def basic_config(**options: Any) -> None:
            # `logging.warning` and its like call this for want of a handler. The client has those.
            if capture and sys._getframe(1).f_globals is vars(logging):
                self._is_basic = True
            else:
                configure(**options)

        logging.Logger.callHandlers = on_record  # type: ignore[method-assign, assignment]
        logging.basicConfig = basic_config

    def _hook_warnings(self) -> None:
        show = warnings.showwarning

        def on_warning(
            message: Warning | str,
            category: type[Warning],
            filename: str,
            lineno: int,
            file: Any = None,
            line: str | None = None,
        ) -> None:
            if capture and file is None:
                warning = message if isinstance(message, Warning) else category(message)
                self.sender.on_warning(warning, filename, lineno)
            else:
                show(message, category, filename, lineno, file, line)

        warnings.showwarning = on_warning


def _set_capture(new: LogCapture | None) -> None:
    global capture
    capture = new


class _CategoryByName(type):
    """A class of this type stands for the category with its module and name."""

    def __subclasscheck__(cls, other: type) -> bool:
        own = cls.__module__, cls.__name__
        return any((one.__module__, one.__qualname__) == own for one in other.__mro__)


def _apply(settings: LogSettings) -> None:
    for name, level in settings.levels.items():
        logging.getLogger(name).setLevel(level)
    logging.disable(settings.disabled)
    filters: Any = warnings.filters
    for action, message, (home, name), module, line in reversed(settings.filters):
        built_in = home == "builtins" and getattr(sys.modules[home], name, None)
        category = built_in or _CategoryByName(name, (Warning,), {"__module__": home})
        own = action, message, category, module, line
        filters[:] = own, *(other for other in filters if other != own)
