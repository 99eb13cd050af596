"""The options of `Executor.options`, and the spec that they describe."""

import glob
import math
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, TypedDict, get_args

from msgspec.structs import replace

from matrix.formats.units import parse_cpus, parse_duration, parse_gpu_amount, parse_size, ranks_on
from matrix.model.errors import InputError
from matrix.model.job import MAX_PATHS, Destination, JobSpec, checked_kind
from matrix.model.pattern import INDEX, Pattern, Placeholder
from matrix.model.resources import CORES, GPUS, MEMORY, Amount, Demand, Launch, is_auto

_MOST = (1 << 31) - 1

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class CommandOptions(TypedDict, total=False):
    """Those that `Client.submit` takes too."""

    cpus: int | str
    ranks: int
    ranks_per_node: int
    nodes: int
    launch: Launch
    mem: int | str
    gpus: float | str
    resource: Mapping[str, int]
    timeout: float | str | None
    grace: float | str
    retries: int
    restartable: bool
    priority: int
    kind: str
    cwd: str | os.PathLike[str]
    env: Mapping[str, str]
    stdout: str | os.PathLike[str]
    stderr: str | os.PathLike[str]
    inputs: Paths
    outputs: Paths


class Options(CommandOptions, total=False):
    stream: bool
    after: Iterable[Future[Any]]


def refuse_unknown(options: CommandOptions, known: type = Options) -> None:
    names = known.__annotations__
    if unknown := options.keys() - names.keys():
        raise TypeError(f"there is no option {min(unknown)!r}. There are: {', '.join(names)}")


def specify(base: JobSpec, options: CommandOptions, *, starts_mpi: bool = False) -> JobSpec:
    """Returns `base` with the options applied, or raises InputError."""
    timeout = options.get("timeout")
    timeout_s = None if timeout is None else _seconds("timeout", timeout)
    if timeout_s == 0:
        raise InputError("timeout must be more than 0. None means no limit.")
    return replace(
        base,
        demand=_demand(options, starts_mpi),
        timeout_s=timeout_s,
        grace_s=_seconds("grace", options.get("grace", base.grace_s)),
        retries=whole("retries", options.get("retries", 0), 0),
        restartable=bool(options.get("restartable")),
        priority=whole("priority", options.get("priority", 0), -_MOST),
        kind=checked_kind(options["kind"]) if "kind" in options else None,
        directory=os.path.join(base.directory, os.fsencode(options["cwd"]))
        if "cwd" in options
        else base.directory,
        env=dict(_variable(*setting) for setting in options.get("env", {}).items()),
        stdout=_destination("stdout", options.get("stdout")),
        stderr=_destination("stderr", options.get("stderr")),
        is_streamed=flag("stream", options.get("stream", False)),
        inputs=_globs("inputs", options.get("inputs", ())),
        outputs=_globs("outputs", options.get("outputs", ())),
    )


def whole(name: str, given: object, least: int = 1, most: int = _MOST) -> int:
    if (
        isinstance(given, bool)
        or not isinstance(given, Integral)
        or not least <= int(given) <= most
    ):
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {given!r}")
    return int(given)


def flag(name: str, given: object) -> bool:
    if not isinstance(given, bool):
        raise InputError(f"{name} must be True or False, not {given!r}")
    return given


def _seconds(name: str, given: object) -> float:
    if isinstance(given, str):
        return parse_duration(given)
    if isinstance(given, bool) or not isinstance(given, Real) or not 0 <= float(given) < math.inf:
        raise InputError(f"{name} must be seconds, or a duration such as '90s', not {given!r}")
    return float(given)


def _gpus(given: object) -> int | Fraction:
    """Read as it is printed, so that True is refused, and NumPy's float32(0.1) is a tenth."""
    try:
        return parse_gpu_amount(str(given))
    except InputError as error:
        raise InputError(f"gpus: {error}") from None


def _demand(options: CommandOptions, starts_mpi: bool) -> Demand:
    given: Mapping[str, object] = options
    ranks, each, nodes = (
        whole(name, given[name]) if name in given else None
        for name in ("ranks", "ranks_per_node", "nodes")
    )
    if nodes:
        ranks = ranks_on(nodes, ranks, each)
    if not ranks and (each or "launch" in options):
        raise InputError(f"{'ranks_per_node' if each else 'launch'} needs ranks or nodes")
    launch = options.get("launch", "once" if ranks and starts_mpi else "rank")
    if launch not in get_args(Launch):
        raise InputError(f"launch is one of {', '.join(get_args(Launch))}, not {launch!r}")
    is_memory_auto = is_auto(options.get("mem"))
    memory = 0 if is_memory_auto else options.get("mem", 0)
    counts = {str(name).lower(): n for name, n in options.get("resource", {}).items()}
    if reserved := counts.keys() & {CORES, MEMORY, GPUS}:
        raise InputError(f"{min(reserved)} has an option of its own: cpus, mem or gpus")
    typed = options.get("cpus", 1)
    cpus, max_cpus = parse_cpus(typed) if isinstance(typed, str) else (whole("cpus", typed), None)
    if max_cpus and ranks:
        raise InputError("a range of cpus is for one process, not for ranks or nodes")
    return Demand(
        cpus=cpus,
        max_cpus=max_cpus,
        memory_bytes=whole(
            "mem", parse_size(memory) if isinstance(memory, str) else memory, 0, 1 << 62
        ),
        per_node=Amount({name: int(n) for name, n in counts.items() if whole(name, n, 0)})
        + Amount.of_gpus(_gpus(options.get("gpus", 0))),
        ranks=ranks,
        ranks_per_node=each,
        whole_nodes=nodes,
        launch=launch,
        is_memory_auto=is_memory_auto,
    )


def _variable(name: object, value: object) -> tuple[bytes, Pattern]:
    if not (isinstance(name, str) and name.isidentifier() and isinstance(value, str)):
        raise InputError(f"env maps names to strings, not {name!r} to {value!r}")
    return os.fsencode(name), Pattern((os.fsencode(value),))


def _globs(name: str, given: Paths) -> tuple[Pattern, ...]:
    """A string may have wildcards. A path object never has."""
    paths = [given] if isinstance(given, str | os.PathLike) else list(given)
    if len(paths) > MAX_PATHS or not all(
        isinstance(one, str | os.PathLike) and one for one in paths
    ):
        raise InputError(f"{name} takes a path, or a list of up to {MAX_PATHS:,} paths")
    globs = (one if isinstance(one, str) else glob.escape(os.fspath(one)) for one in paths)
    return tuple(Pattern((os.fsencode(os.path.expanduser(one)),)) for one in globs)


def _destination(name: str, path: object) -> Destination:
    if path is None or path == "none":
        return "keep" if path is None else "none"
    if not isinstance(path, str | bytes | os.PathLike) or not path or b"\0" in os.fsencode(path):
        raise InputError(f"{name} takes a path or 'none', not {path!r}")
    first, *others = os.fsencode(path).split(b"{#}")
    fragments: list[bytes | Placeholder] = [first]
    for text in others:
        fragments += Placeholder(INDEX), text
    return Pattern(tuple(fragments))


def refuse_for_function(spec: JobSpec, options: Options) -> None:
    if {"inputs", "outputs"} & options.keys():
        raise ValueError("inputs and outputs are options for shell(), not for a function")
    if spec.demand.max_cpus:
        raise ValueError(
            "a range of cpus is an option for shell(). A function's worker lives on, and "
            "keeps its number of threads."
        )
    if spec.demand.is_memory_auto:
        raise ValueError(
            "mem='auto' is an option for shell(). A function's worker lives on, so the memory of "
            "one call is not measured. Give a size, as in mem='4G'."
        )


def function_spec(spec: JobSpec, options: Options) -> JobSpec:
    """What `specify` has returned, for a function. Raises ValueError."""
    refuse_for_function(spec, options)
    if not spec.demand.ranks:
        return spec
    from matrix.futures.ranks.launch import with_launch

    return with_launch(spec, is_chosen="launch" in options)


def map_chunksize(spec: JobSpec, chunksize: int | None, items: int) -> int | None:
    """How many items of a `map` make a task. None: as many as are quick. Raises InputError."""
    files = [to for to in spec.emptied if isinstance(to, Pattern)]
    max_calls = spec.python and spec.python.max_calls
    if chunksize is not None:
        chunksize = whole("chunksize", chunksize)
    elif spec.timeout_s is not None or spec.retries or files or max_calls:
        chunksize = 1  # These apply to a task, and are meant for an item.
    if spec.demand.ranks:
        chunksize = 1  # A slice would give a list by rank of slices.
    for path in (file.fill(0, ()) for file in files if not file.placeholders()):
        path = os.path.join(spec.directory, path)
        if items > (chunksize or 1) and (os.path.isfile(path) or not os.path.exists(path)):
            name = os.fsdecode(path)
            raise InputError(f"each task of this map would empty {name!r}. Put {{#}} in the name.")
    return chunksize
