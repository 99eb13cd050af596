"""Turns `parsl_resource_specification` and `walltime` into options of `matrix.Executor`."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from parsl.executors.errors import InvalidResourceSpecification

WALLTIME_SLACK_S = 30
"""Parsl's timer starts once the app is unpickled, and ours before. Parsl's is to go off first."""

IGNORED = {
    "disk": "MATRIX does not schedule disk space",
    "running_time_min": "MATRIX goes by an app's walltime, or else by how long it has taken before",
}


def _is_number(given: Any) -> bool:
    return isinstance(given, Real) and not isinstance(given, bool) and math.isfinite(given)


def _number(given: Any) -> float:
    if not _is_number(given):
        raise ValueError("a number")
    return int(given) if given % 1 == 0 else float(given)


def _whole(given: Any) -> int:
    """Parsl's MPI executor also takes digits."""
    if not (given.isdecimal() if isinstance(given, str) else _is_number(given) and given % 1 == 0):
        raise ValueError("a whole number")
    return int(given)


def _bytes(megabytes: object) -> int:
    return math.ceil(_number(megabytes) * 2**20)


_OPTIONS: dict[str, tuple[str, Callable[[object], object]]] = {
    "cores": ("cpus", _whole),
    "memory": ("mem", _bytes),
    "gpus": ("gpus", _number),
    "priority": ("priority", _whole),
    "category": ("kind", str),
    "num_nodes": ("nodes", _whole),
    "num_ranks": ("ranks", _whole),
    "ranks_per_node": ("ranks_per_node", _whole),
}
_KEYS = (*_OPTIONS, "launcher_options", *IGNORED)


def options_for(specification: Mapping[str, Any]) -> dict[str, Any]:
    """As in Work Queue, a key whose value is None counts as not given."""
    if not isinstance(specification, Mapping):
        raise InvalidResourceSpecification(set(), f"It is a dictionary, not {specification!r}.")
    if unknown := set(specification.keys() - _KEYS):
        raise InvalidResourceSpecification(unknown, f"MATRIX knows {', '.join(_KEYS)}.")
    options = {}
    for key, given in specification.items():
        if key in _OPTIONS and given is not None:
            name, convert = _OPTIONS[key]
            try:
                options[name] = convert(given)
            except ValueError as wanted:
                message = f"{key} must be {wanted}, not {given!r}."
                raise InvalidResourceSpecification({key}, message) from None
    return options


def timeout_for(walltime: float) -> int:
    """In whole minutes, so that close walltimes make one set of options."""
    return 60 * math.ceil((max(walltime, 0) + WALLTIME_SLACK_S) / 60)


def has_ranks(options: Mapping[str, Any]) -> bool:
    return "ranks" in options or "nodes" in options
