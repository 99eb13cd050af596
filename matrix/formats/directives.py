"""Reads a Slurm batch script: its interpreter, and the #SBATCH directives at its head."""

import codecs
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from matrix.formats.lines import TextFile
from matrix.formats.sbatch import Option, read_options
from matrix.formats.wording import first_few, shortened
from matrix.model.errors import InputError

T = TypeVar("T")

MAX_SCRIPT_BYTES = 4 << 20
"""Slurm's own default."""
_MAX_DIRECTIVE_BYTES = 64 << 10
_DIRECTIVE = re.compile(rb"^#(?:SBATCH|SLURM(?=[ \t]+-))(.*)\n?", re.MULTILINE)
"""#SLURM is the old spelling, which sbatch still obeys."""
_COMMAND = re.compile(rb"^[^\S\n]*[^#\s]", re.MULTILINE)
_ALIASES = {"tasks-per-node": "ntasks-per-node"}
_VARIABLES = {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_MEM_PER_NODE": "mem",
    **{
        "SBATCH_" + name.upper().replace("-", "_"): name
        for name in (
            *("job-name", "output", "error", "open-mode", "export", "mem-per-cpu", "gres"),
            *("gpus", "gpus-per-node", "gpus-per-task"),
        )
    },
}
"""With these, as under sbatch, the submitter's environment overrides the script."""


class DirectiveValue(NamedTuple):
    value: str
    origin: str
    """How a message names it."""


class Directives:
    """A script's options, by their long names. It knows which of them nobody has taken."""

    def __init__(self, settings: Mapping[str, DirectiveValue]) -> None:
        self._settings = dict(settings)
        self._unused = {name: f"--{name}" for name in settings}

    def peek(self, name: str) -> str | None:
        return self._settings[name].value if name in self._settings else None

    def take(self, name: str, parse: Callable[[str], T]) -> T | None:
        if (setting := self._settings.get(name)) is None:
            return None
        del self._unused[name]
        try:
            return parse(setting.value)
        except InputError as error:
            raise InputError(f"{setting.origin}: {error}") from None

    def drop(self, names: Iterable[str]) -> None:
        """Forget options that are overridden, so that even --array=1-$N is no error."""
        for name in self._settings.keys() & names:
            del self._settings[name], self._unused[name]

    def ignore(self, what: str) -> None:
        """Add a part of an option to those that are not used."""
        self._unused[what] = what

    def unused(self) -> list[str]:
        return list(self._unused.values())


class Script(NamedTuple):
    text: bytes
    interpreter: list[bytes]
    directives: Directives
    notes: list[str]
    """What was guessed, and what looks like a directive and is none."""


def read_script(file: TextFile, environment: Mapping[str, str]) -> Script:
    text, notes = file.read(MAX_SCRIPT_BYTES).removeprefix(codecs.BOM_UTF8), []
    if b"\0" in text or not text.strip():
        what = "holds NUL bytes. If it is UTF-16, save it as UTF-8" if text.strip() else "is empty"
        raise InputError(f"{file.name} is no batch script: it {what}.")
    if text.partition(b"\n")[0].count(b"\r"):
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        notes.append("its lines end in CR, which sbatch refuses. It runs without those")
    # As for Linux, all that follows the interpreter is one argument.
    line = text.partition(b"\n")[0]
    interpreter = line[2:].strip().split(None, 1) if line.startswith(b"#!") else []
    if not interpreter:
        notes.append("it does not begin with #!, which sbatch requires. It runs with bash")
    head = _head(text)
    settings = dict(_settings(file, head))
    for variable, name in _VARIABLES.items():
        if value := environment.get(variable):
            if name.startswith("mem"):
                settings = {k: v for k, v in settings.items() if k not in ("mem", "mem-per-cpu")}
            settings[name] = DirectiveValue(value, f"${variable}")
    directives = Directives(settings)
    if foreign := re.search(rb"^#(PBS|BSUB|\$) +-", head, re.MULTILINE):
        if not _DIRECTIVE.search(head):
            raise InputError(
                f"{file.name} has #{foreign[1].decode()} lines, and --script reads only Slurm's.\n"
                "Give the options on the command line, and the index by --env, as in\n"
                f"  matrix run --array 1-9 --env PBS_ARRAY_INDEX={{}} bash {shlex.quote(file.name)}"
            )
        directives.ignore(f"the #{foreign[1].decode()} lines")
    if misplaced := list(_misplaced(text, head)):
        notes.append(
            "like sbatch, MATRIX reads no #SBATCH that is indented or follows a command: "
            f"line {first_few(misplaced)}"
        )
    return Script(text, interpreter or [b"bash"], directives, notes)


def without_directives(text: bytes) -> bytes:
    head = _head(text)
    return _DIRECTIVE.sub(b"", head) + text[len(head) :]


def _head(text: bytes) -> bytes:
    """The comments and blank lines before the first command."""
    return text[: command.start()] if (command := _COMMAND.search(text)) else text


def _misplaced(text: bytes, head: bytes) -> Iterator[str]:
    last = head.count(b"\n") + (head == text)
    for number, line in enumerate(text.split(b"\n"), 1):
        if line.lstrip().startswith(b"#SBATCH") and (number > last or line[:1].isspace()):
            yield str(number)


def _settings(file: TextFile, head: bytes) -> Iterator[tuple[str, DirectiveValue]]:
    for number, line in enumerate(head.split(b"\n"), 1):
        if directive := _DIRECTIVE.match(line):
            try:
                for name, option in map(_named, read_options(_words(directive[1]))):
                    origin = f"{file.name}, line {number}: {option.typed}"
                    yield _ALIASES.get(name, name), DirectiveValue(option.value or "", origin)
            except InputError as error:
                raise file.error(number, str(error)) from None


def _words(directive: bytes) -> list[str]:
    """Quotes group words, a # outside them starts a comment, and nothing is expanded."""
    if len(directive) > _MAX_DIRECTIVE_BYTES:
        raise InputError(f"a directive is at most {_MAX_DIRECTIVE_BYTES >> 10} KiB long.")
    try:
        return shlex.split(os.fsdecode(directive), comments=True)
    except ValueError:
        raise InputError("a quote is not closed, or the line ends in a backslash.") from None


def _named(option: Option | str) -> tuple[str, Option]:
    if option in ("hetjob", "packjob", ":"):
        raise InputError("a heterogeneous job cannot be a task. Give each part its own script.")
    if isinstance(option, str) or not option.name:
        typed = shortened(option if isinstance(option, str) else option.typed, 60)
        raise InputError(f"{typed!r} is no option of sbatch. A comment begins with #.")
    if len(meanings := sorted(option.meanings)) > 1:
        choices = first_few([f"--{name}" for name in meanings])
        raise InputError(f"{option.typed} is ambiguous. It may be {choices}.")
    return meanings[0] if meanings else option.name, option
