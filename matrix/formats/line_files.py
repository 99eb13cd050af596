"""Files with a task on each line: lists of values, and lists of commands."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from matrix.formats.invisible import unseen_in
from matrix.formats.lines import TextFile, ends_in_escape
from matrix.formats.wording import abridged

_LAUNCHERS = {
    "LAUNCHER_[A-Z_]+": "TACC's launcher",
    "DISBATCH_[A-Z_]+": "disBatch",
    "PARALLEL_(?:SEQ|JOBSLOT)": "GNU parallel",
    "HQ_(?:TASK_ID|JOB_ID|ENTRY)": "HyperQueue",
    "SLURM_ARRAY_[A-Z_]+": "a Slurm array",
    "PBS_ARRAY(?:ID|_INDEX)": "a PBS array",
    "SGE_TASK_ID": "a Grid Engine array",
    "LSB_JOBINDEX": "an LSF array",
}
_VARIABLE = re.compile(rf"\$(?:\{{|\(\( ?)?(?=[A-Z])({'|'.join(_LAUNCHERS)})\b".encode())
_SETTER = rb"""(?:
      (?:cd|pushd|popd|export|unset|source|\.|set|shopt|ulimit|umask|alias|ml
        | module\ +(?:load|add|unload|purge|swap|switch|use|restore|reset)
        | (?:conda|mamba|micromamba)\ +(?:de)?activate | spack\ +load
      )(?:[ \t][^;&|]*+)?
    | [A-Za-z_]\w*+=(?:"[^"]*+"|'[^']*+'|\$\([^)]*+\)|[^\s;&|])*+[ \t]*+
)"""
_ONLY_SETS_UP = re.compile(rb"(?:%b(?:(?:;|&&)[ \t]*+|\Z))++" % _SETTER, re.VERBOSE)


def read_values(file: TextFile) -> Iterator[bytes]:
    """The lines that are not blank, as written. Between NULs, even an empty value counts."""
    return file.lines() if file.null else chain.from_iterable(_batches_of_values(file))


def _batches_of_values(file: TextFile) -> Iterator[list[bytes]]:
    is_noted = False
    for first, lines in file.batches():
        values = list(filter(bytes.strip, lines))
        if not is_noted and list(map(bytes.strip, values)) != values:
            padded = next(one for one in values if one.strip() != one)
            is_noted, value = True, os.fsdecode(padded)
            remark = f"{abridged(value, 60)!r} {unseen_in(value)}. Values are passed as written."
            file.note(first + lines.index(padded), remark)
        yield values


def read_commands(file: TextFile) -> Iterator[bytes]:
    """The lines that are neither blank nor comments."""
    return chain.from_iterable(_batches_of_commands(file))


def _batches_of_commands(file: TextFile) -> Iterator[Iterable[bytes]]:
    notes = _CommandNotes(file)
    for first, lines in file.batches():
        commands = list(map(bytes.strip, lines))
        text = b"\n".join(commands)
        needs_notes = notes.may_concern(commands, text)
        if all(commands) and not (needs_notes or b"#" in text or b"\\" in text):
            yield lines
        else:
            yield _commands(file, enumerate(lines, first), notes if needs_notes else None)


def _commands(
    file: TextFile, lines: Iterable[tuple[int, bytes]], notes: "_CommandNotes | None"
) -> Iterator[bytes]:
    for number, line in lines:
        command = line.strip()
        if command.startswith(b"#DISBATCH"):
            raise file.error(
                number,
                "#DISBATCH directives change what other lines mean, and MATRIX does not follow "
                "them. Write out each command; for REPEAT use --array, for BARRIER two runs.",
            )
        if not command or (command.startswith(b"#") and b"\n" not in command):
            continue
        if command.endswith(b"\\") and ends_in_escape(line):
            raise file.error(
                number, "it ends in a backslash, but each line is a task. Join it with the next."
            )
        if notes:
            notes.look_at(number, command)
        yield line


class _CommandNotes:
    """Notes, once each, what would work under another launcher or in a script, and not here."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._variables: set[bytes] = set()
        self._setup: tuple[int, bytes] | None = None
        self._is_setup_noted = False

    def may_concern(self, commands: list[bytes], text: bytes) -> bool:
        """Whether `look_at` must see any of these commands. `text` is all of them."""
        if not self._variables.issuperset(_VARIABLE.findall(text)):
            return True
        return not self._is_setup_noted and any(
            chain([self._setup], map(_ONLY_SETS_UP.fullmatch, commands))
        )

    def look_at(self, number: int, command: bytes) -> None:
        for name in _VARIABLE.findall(command):
            if not (name in self._variables or name in os.environb or name + b"=" in command):
                self._variables.add(name)
                self._note_variable(number, name.decode())
        if self._is_setup_noted:
            return
        if _ONLY_SETS_UP.fullmatch(command):
            self._setup = self._setup or (number, command)
        elif self._setup:
            self._is_setup_noted = True
            self._note_setup(*self._setup)

    def _note_variable(self, number: int, name: str) -> None:
        owner = next(owner for names, owner in _LAUNCHERS.items() if re.fullmatch(names, name))
        self._file.note(
            number,
            f"${name} is set by {owner}. Here it is empty in every task. "
            "$MATRIX_TASK is each task's own number, from 1.",
        )

    def _note_setup(self, number: int, command: bytes) -> None:
        self._file.note(
            number,
            f"{abridged(os.fsdecode(command), 60)!r} has no effect on the lines below, since each "
            "line is a task with a shell of its own. Run it before `matrix`, or join it to each "
            "command with &&.",
        )
