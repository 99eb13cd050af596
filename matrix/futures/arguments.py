"""The arguments of `Executor` that describe its job."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from matrix.futures.options import whole
from matrix.futures.script.script import Initializer
from matrix.model.errors import InputError
from matrix.model.job import unfit_as_name


class ExecutorArguments(NamedTuple):
    name: str | None = None
    max_workers: int | None = None
    initializer: Initializer | None = None
    max_calls: int | None = None

    @classmethod
    def checked(
        cls,
        name: object,
        max_workers: object,
        initializer: Callable[..., object] | None,
        initargs: Iterable[object],
        max_calls: object,
    ) -> Self:
        """Raises TypeError or InputError."""
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, not {name!r}")
        if name is not None and (problem := unfit_as_name(name)):
            raise InputError(problem)
        if isinstance(max_workers, int) and max_workers <= 0:
            raise InputError("max_workers must be greater than 0")
        return cls(
            name,
            None if max_workers is None else whole("max_workers", max_workers),
            None if initializer is None else (initializer, tuple(initargs)),
            None if max_calls is None else whole("max_tasks_per_child", max_calls),
        )
