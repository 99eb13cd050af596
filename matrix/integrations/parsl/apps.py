"""What a worker is sent in place of the function that Parsl has wrapped around an app."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import psutil
from parsl.app.errors import AppTimeout, RemoteExceptionWrapper, wrap_error

App = Callable[..., Any]

_ERROR_WRAPPER = wrap_error(print).__code__


def for_worker(app: App, *, has_walltime: bool) -> App:
    """It has the app's name, which is its kind, and raises if the app fails.

    A plain Python app goes bare, so its pickle is reused and workers need not import Parsl.
    """
    name = _name_of(app)
    if getattr(app, "__code__", None) is _ERROR_WRAPPER:
        app = app.__wrapped__  # type: ignore[attr-defined]
        if inspect.isfunction(app) and not has_walltime:
            return app
    return WrappedApp(app, name, has_walltime)


def _name_of(app: App) -> str:
    """Parsl's in-task staging wraps an app in a function that does not take over its name."""
    while inspect.isfunction(app) and str(app.__module__).startswith("parsl.data_provider."):
        if (inner := inspect.getclosurevars(app).nonlocals.get("func")) is None:
            break
        app = inner
    return str(getattr(app, "__name__", type(app).__name__))


class WrappedApp:
    def __init__(self, app: App, name: str, has_walltime: bool) -> None:
        self.__name__ = name
        self._app = app
        self._has_walltime = has_walltime

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with _killing_on_timeout() if self._has_walltime else contextlib.nullcontext():
            result = self._app(*args, **kwargs)
            if isinstance(result, RemoteExceptionWrapper):
                result.reraise()
            return result


@contextlib.contextmanager
def _killing_on_timeout() -> Iterator[None]:
    """At an app's walltime Parsl only stops waiting, and would leave its processes on our cores."""
    worker = psutil.Process()
    earlier = set(worker.children(recursive=True))
    try:
        yield
    except AppTimeout:
        stopped: set[psutil.Process] = set()
        # All are stopped before any is killed, as the child of a dead process cannot be found.
        while found := set(worker.children(recursive=True)) - earlier - stopped:
            _each(psutil.Process.suspend, found)
            stopped |= found
        _each(psutil.Process.kill, stopped)
        raise


def _each(action: Callable[[psutil.Process], None], processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            action(process)
