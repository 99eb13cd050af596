"""What is sent to a worker of the functions that Parsl has wrapped around an app."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import psutil
from parsl.app.errors import AppTimeout, wrap_error

App = Callable[..., Any]

_ERROR_WRAPPER = wrap_error(print).__code__


def name_of(app: App) -> str:
    """Parsl's in-task staging wraps an app in a function that does not take over its name."""
    while inspect.isfunction(app) and app.__module__.startswith("parsl.data_provider."):
        if (inner := inspect.getclosurevars(app).nonlocals.get("func")) is None:
            break
        app = inner
    return str(getattr(app, "__name__", type(app).__name__))[:200]


def unwrapped(app: App) -> App:
    """Without the wrapper that returns exceptions as values.

    So the task fails if the app does, its pickle can be reused, and workers need not import Parsl.
    """
    if getattr(app, "__code__", None) is _ERROR_WRAPPER:
        return app.__wrapped__  # type: ignore[attr-defined,no-any-return]
    return app


def call_with_walltime(app: App, /, *args: Any, **kwargs: Any) -> Any:
    """Parsl stops waiting for a bash app at its walltime, and would leave it on our cores."""
    worker = psutil.Process()
    earlier = set(worker.children(recursive=True))
    try:
        return app(*args, **kwargs)
    except AppTimeout:
        for process in set(worker.children(recursive=True)) - earlier:
            with contextlib.suppress(psutil.Error):
                process.kill()
        raise
