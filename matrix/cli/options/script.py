"""`--script`: the job that a Slurm batch script and the command line describe."""

import getpass
import os
import random
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import click
from msgspec.structs import replace

from matrix.cli.options import common as o
from matrix.cli.options.job_spec import JobOptions, variable
from matrix.cli.options.script_resources import read_request
from matrix.cli.render.terminal import say, standard_input
from matrix.client.submit.description import JobDescription
from matrix.client.submit.start_order import OrderingOptions
from matrix.formats.arrays import parse_array
from matrix.formats.chunking import chunk_indexes, chunk_rows
from matrix.formats.collisions import distinct_outputs
from matrix.formats.directives import Directives, Script, read_script
from matrix.formats.lines import TextFile
from matrix.formats.lists import SEPARATORS
from matrix.formats.placeholders import Columns, compile_pattern
from matrix.formats.slurm_values import file_pattern, job_fields, parse_time
from matrix.formats.sources import Sources
from matrix.formats.wording import printable
from matrix.model.command import Command
from matrix.model.errors import InputError
from matrix.model.job import MAX_TASKS, Chunk, Destination, JobSpec, unfit_as_name
from matrix.model.pattern import INDEX, Pattern, Placeholder
from matrix.model.quoting import quote, quote_always
from matrix.model.script import COPY, HOST, MADE_UP_IDS, BatchScript

_STEP = re.compile(r":([0-9]+)")
"""Slurm takes the first step that is written for the whole array's."""
_NO_LIMIT = re.compile(r"%0+$")
_EXPORTED = re.compile(r"""(?:"[^"]*"|'[^']*'|[^,])+""")
_UNEXPANDED = re.compile(r"^~|\$")


class _Elements(NamedTuple):
    chunks: Iterator[Chunk]
    max_running: int | None = None
    largest: int | None = None
    """The largest index. None if the script is no array."""
    variables: Mapping[str, object] = {}


def describe_script(given: JobOptions, path: str) -> JobDescription:
    _refuse_conflicts(given)
    given.directory()
    script = read_script(TextFile(path, standard_input()), os.environ)
    directives = script.directives
    typed = {
        "array": given.array,
        "chdir": given.cwd,
        "output": given.stdout,
        "error": given.stderr,
    }
    directives.drop(name for name, value in typed.items() if value is not None)
    in_script = directives.take("array", _array) or _Elements(chunk_rows([[]]))
    elements = in_script if given.array is None else _array(given.array)
    is_array = elements.largest is not None
    options, variables, gpus_per_rank = read_request(directives, given, o.typed())
    name = directives.take("job-name", str) or os.path.basename(path)
    timeout, append = directives.take("time", parse_time), directives.take("open-mode", _appends)
    options = replace(
        options,
        name=name if given.name is None and not unfit_as_name(name) else given.name,
        timeout=given.timeout or timeout,
        append=given.append or bool(append),
    )
    variables |= {**elements.variables, **_of_submission(directives, given.name or name)}
    batch_script = BatchScript(
        text=script.text,
        # At random, as the jobs of other directories may share a scratch file system.
        job_id=random.choice(MADE_UP_IDS[: -2 - (elements.largest or 0)]),
        is_array=is_array,
        variables={
            b"SLURM_" + key.encode(): os.fsencode(str(value))
            for key, value in variables.items()
            if value is not None
        },
        gpus_per_rank=gpus_per_rank,
    )

    def pattern(text: str) -> Pattern:
        return compile_pattern(os.fsencode(text), Columns(int(is_array)))

    command = _command(script, path, given.words, is_array=is_array)
    limit = None if given.jobs else elements.max_running
    spec = options.spec(command, pattern, is_mpi=True, max_running=limit)
    chdir = directives.take("chdir", lambda text: Pattern((os.fsencode(_directory(text)),)))
    exported = directives.take("export", partial(_exported, directives.ignore)) or {}
    spec = replace(spec, script=batch_script, cwd=spec.cwd or chdir, env=exported | spec.env)
    spec = _with_files(spec, batch_script, script)
    flags = {flag for one in click.get_current_context().command.params for flag in one.opts}
    if misplaced := [word for word in given.words[1:] if word[:2] == "--" and word in flags]:
        script.notes.append(f"{misplaced[0]} goes to the script. Options come before its arguments")
    if ignored := directives.unused():
        script.notes.append(f"ignored: {', '.join(ignored)}")
    for note in script.notes:
        say(printable(f"note: {path}: {note}."))
    return JobDescription(
        spec,
        distinct_outputs(elements.chunks, *spec.emptied, *map(pattern, given.outputs)),
        OrderingOptions([spec], given.order, given.features(pattern)),
    )


def _refuse_conflicts(given: JobOptions) -> None:
    allowed = Sources(array=given.array, allow_empty=given.allow_empty)
    if given.sources() != allowed or not set(SEPARATORS).isdisjoint(given.words):
        raise InputError("--script takes no other source of tasks than --array.")
    if given.by_row or given.cpus[1]:
        raise InputError("a script's elements are alike, so no resource can be a range or a {}.")
    if given.launch not in (None, "once"):
        raise InputError("a script runs once, and starts its ranks with srun. Leave --launch out.")


def _array(text: str) -> _Elements:
    array = parse_array(_NO_LIMIT.sub("", text))
    spans = list(array.spans)
    if (largest := spans[-1][-1]) > MAX_TASKS:
        raise InputError(f"the index of a script's element is at most {MAX_TASKS:,}.")
    stepped = _STEP.search(text)
    variables: dict[str, object] = {
        "ARRAY_TASK_COUNT": sum(map(len, spans)),
        "ARRAY_TASK_MIN": spans[0][0],
        "ARRAY_TASK_MAX": largest,
        "ARRAY_TASK_STEP": int(stepped[1]) if stepped else 1,
    }
    return _Elements(chunk_indexes(spans), array.max_running, largest, variables)


def _appends(mode: str) -> bool:
    if mode[:1].lower() not in ("a", "t"):
        raise InputError(f"{mode!r} is neither append nor truncate.")
    return mode[0].lower() == "a"


def _directory(path: str) -> str:
    """Slurm fails where we would make a directory named ~ or $HOME, which is risky to remove."""
    if _UNEXPANDED.search(path) and not os.path.isdir(path):
        raise InputError(
            f"there is no directory {path!r}, as nothing expands ~ or a variable in a directive. "
            "Write it out; in a file's name, %u is the user."
        )
    return path


def _exported(ignore: Callable[[str], None], text: str) -> dict[bytes, Pattern]:
    """As under Slurm, a comma between quotes is part of a value, and so are the quotes."""
    items = _EXPORTED.findall(text)
    if "ALL" not in map(str.upper, items):
        ignore("the part of --export that holds back your other variables")
    settings = (variable(item) for item in items if "=" in item)
    return {name.encode(): Pattern((os.fsencode(value),)) for name, value in settings}


def _of_submission(directives: Directives, name: str) -> dict[str, object]:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # As in a container that does not know the user.
        user = str(os.getuid())
    return {
        "JOB_NAME": name,
        "SUBMIT_DIR": os.getcwd(),
        "SUBMIT_HOST": socket.gethostname(),
        "JOB_USER": user,
        "JOB_UID": os.getuid(),
        "JOB_GID": os.getgid(),
        **{f"JOB_{one.upper()}": directives.peek(one) for one in ("partition", "account", "qos")},
    }


def _command(script: Script, path: str, words: tuple[str, ...], *, is_array: bool) -> Command:
    """Runs the launcher's copy through its interpreter, as /tmp may forbid execution."""
    interpreter = b" ".join(map(quote, script.interpreter))
    arguments = b"".join(b" " + quote(os.fsencode(word)) for word in words)
    run = b'SLURM_TASK_PID=$$ exec %b "$%b"%b' % (interpreter, COPY, arguments)
    # With its quotes, the line that is shown is never plain enough to be executed in its place.
    shown = b"%b %b%b" % (interpreter, quote_always(os.fsencode(os.path.normpath(path))), arguments)
    index = (b"SLURM_ARRAY_TASK_ID=", Placeholder(INDEX), b" ") if is_array else ()
    return Command(script=Pattern((run,)), shown=Pattern((*index, shown)), pipefail=False)


def _with_files(spec: JobSpec, batch_script: BatchScript, script: Script) -> JobSpec:
    """Gives Slurm's files to the streams for which the command line has no destination."""
    job, is_array = batch_script.job_id, batch_script.is_array
    name, user = (batch_script.variables[key] for key in (b"SLURM_JOB_NAME", b"SLURM_JOB_USER"))
    element = Placeholder(INDEX, plus=batch_script.element_id(0)) if is_array else job
    fields = job_fields(job, element, Placeholder(INDEX) if is_array else None, name, user)
    fields = {**fields, b"s": b"batch", b"t": 0, b"n": 0, b"N": HOST}

    def destination(text: str) -> Destination:
        if not text:
            raise InputError("it takes a file's name.")
        if text.lower() == "none" or text == os.devnull:
            return "none"
        _directory(os.path.dirname(text))
        start = () if spec.cwd is None or os.path.isabs(text) else (*spec.cwd.fragments, b"/")
        return Pattern((*start, *file_pattern(os.fsencode(text), fields).fragments))

    output, error = (script.directives.take(one, destination) for one in ("output", "error"))
    output = output or destination("slurm-%A_%a.out" if is_array else "slurm-%j.out")
    stdout = output if spec.stdout == "keep" else spec.stdout
    stderr = (error or stdout) if spec.stderr == "keep" else spec.stderr
    is_shared = any(
        isinstance(to, Pattern) and to in (output, error) and not to.placeholders()
        for to in (stdout, stderr)
    )
    has_several = batch_script.variables.get(b"SLURM_ARRAY_TASK_COUNT", b"1") != b"1"
    if has_several and is_shared and not spec.append:
        script.notes.append(
            "its elements share an output file, so they append to their files. For a file each, "
            "put %a in the name"
        )
        spec = replace(spec, append=True)
    return replace(spec, stdout=stdout, stderr=stderr)
