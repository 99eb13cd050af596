"""What is sent to a worker of the functions that Parsl has wrapped around an app."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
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


def named(app: App, name: str, *, has_walltime: bool) -> App:
    """A function's name is its kind. Unlike the option `kind`, it needs no spec of its own."""
    is_plain = inspect.isfunction(app) and app.__name__ == name
    return app if is_plain and not has_walltime else NamedApp(app, name, has_walltime)


class NamedApp:
    def __init__(self, app: App, name: str, has_walltime: bool) -> None:
        self.__name__ = name
        self._app = app
        self._has_walltime = has_walltime

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with _killing_on_timeout() if self._has_walltime else contextlib.nullcontext():
            return self._app(*args, **kwargs)


@contextlib.contextmanager
def _killing_on_timeout() -> Iterator[None]:
    """Parsl stops waiting for a bash app at its walltime, and would leave it on our cores."""
    worker = psutil.Process()
    earlier = set(worker.children(recursive=True))
    try:
        yield
    except AppTimeout:
        for process in worker.children(recursive=True):
            if process not in earlier:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        raise
