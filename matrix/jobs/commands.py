"""The job that the arguments of `Client.submit` describe."""

import os
import shlex
from collections.abc import Iterable, Sequence
from typing import get_args

from matrix.client.submit import submitter
from matrix.client.submit.description import EarlierWork, JobDescription
from matrix.client.submit.start_order import OrderingOptions
from matrix.formats.chunking import chunk_rows, read_ahead
from matrix.formats.collisions import distinct_outputs
from matrix.formats.commands import values_as_commands
from matrix.formats.placeholders import Columns
from matrix.formats.words import starts_mpi
from matrix.futures.options import CommandOptions, flag, specify, whole
from matrix.jobs.job import Job, as_typed
from matrix.model.errors import InputError
from matrix.model.job import CHUNK_BYTES, JobSpec, Order, unfit_as_name

Commands = str | Iterable[str | Sequence[str | os.PathLike[str]]]
Jobs = Job | int | str | Iterable[Job | int | str]


class SubmitOptions(CommandOptions, total=False):
    name: str
    queue: bool
    jobs: int
    max_fails: int
    order: Order
    append: bool
    resume: bool
    after: Jobs
    after_any: Jobs
    after_each: Jobs


def describe(commands: Commands, options: SubmitOptions) -> JobDescription:
    """Reads the first chunk at once, so most mistakes are raised before a cluster is needed."""
    listed = [commands] if isinstance(commands, str) else commands
    lines: Iterable[bytes] = (_line(one, index) for index, one in enumerate(listed, 1))
    is_mpi = False
    if options.keys() & {"ranks", "nodes"} and "launch" not in options:
        lines = list(lines)
        is_mpi = _all_start_mpi(lines)
    spec = _spec(options, is_mpi=is_mpi)
    rows = chunk_rows([line] for line in lines)
    chunks = distinct_outputs(rows, *spec.emptied, *spec.outputs, directory=spec.directory)
    if (read := read_ahead(chunks)) is None:
        raise InputError("there are no commands to submit")
    return JobDescription(spec, read, OrderingOptions([spec], options.get("order"), {}))


def earlier_work(options: SubmitOptions) -> EarlierWork:
    def jobs(given: Jobs) -> list[str]:
        some = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        return [as_typed(one.id if isinstance(one, Job) else one) for one in some]

    return EarlierWork(
        jobs(options.get("after", ())),
        jobs(options.get("after_any", ())),
        jobs(options.get("after_each", ())),
        flag("resume", options.get("resume", False)),
    )


def _line(command: str | Sequence[str | os.PathLike[str]], index: int) -> bytes:
    if not isinstance(command, str | list | tuple):
        raise TypeError(f"command {index} is neither a string nor a list of words: {command!r:.80}")
    line = os.fsencode(command if isinstance(command, str) else shlex.join(map(os.fspath, command)))
    if not line.strip() or b"\0" in line or len(line) > CHUNK_BYTES:
        raise InputError(f"command {index} must be 1 to {CHUNK_BYTES} bytes, none of them null")
    return line


def _all_start_mpi(lines: list[bytes]) -> bool:
    if len(found := set(map(starts_mpi, lines))) > 1:
        raise InputError(
            "some of these commands start their own ranks, as with mpirun, and some do not. "
            "Submit them as two jobs, or give launch."
        )
    return True in found


def _spec(options: SubmitOptions, *, is_mpi: bool) -> JobSpec:
    name, order = options.get("name"), options.get("order", "given")
    if not isinstance(name, str | None):
        raise InputError(f"a job's name is a string, not {name!r:.80}")
    if name is not None and (problem := unfit_as_name(name)):
        raise InputError(problem)
    if order not in get_args(Order):
        raise InputError(f"order is one of {', '.join(get_args(Order))}, not {order!r}")
    base = JobSpec(
        command=values_as_commands(Columns(1), pipefail=True).command,
        directory=os.getcwdb(),
        environment=submitter.environment(),
        process=submitter.process_state(),
        name=name,
        max_running=whole("jobs", options["jobs"]) if "jobs" in options else None,
        max_fails=whole("max_fails", options["max_fails"]) if "max_fails" in options else None,
        append=flag("append", options.get("append", False)),
        order=order,
    )
    return specify(base, options, starts_mpi=is_mpi)
